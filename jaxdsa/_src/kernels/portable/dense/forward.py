"""Dense attention's forward pass, as in FlashAttention-2.

A warpgroup owns 128 queries of one head, or 64 where heads are wide. A block of one or two walks
over the tiles of keys that they see. V arrives while S = Q Kᵀ is computed, and the next K during
the softmax and O += P V, so each needs only one buffer. The matrix units bound it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.dense.schedule import Masker, Schedule, Walk
from jaxdsa._src.kernels.common.softmax import Softmax
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
    LOG2_E,
    TILE,
    across_columns,
    block_coordinates,
    full,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.toolkit import (
    copy_together,
    launch,
    mma_sum,
    own_part,
    transposed,
    warpgroup_count,
)
from jaxdsa._src.sequence.selection import Ranges


class Tiles(NamedTuple):
    """A block's SMEM."""

    own: Ref  # Q, and in the end O, which may be wider.
    key: Ref
    value: Ref

    @classmethod
    def scratch(cls, queries: int, dim: int, value_dim: int, dtype: Any) -> "Tiles":
        shapes = (queries, max(dim, value_dim)), (TILE, dim), (TILE, value_dim)
        return cls(*(swizzled_smem(shape, dtype) for shape in shapes))

    @property
    def query(self) -> Ref:
        return self.own.at[:, : self.key.shape[1]]

    def attend(
        self,
        key: Ref,
        value: Ref,
        steps: jax.Array,
        tile_at: Callable[[Any], jax.Array],
        masker: Callable[[jax.Array], Masker],
        scale: float,
    ) -> tuple[jax.Array, Softmax]:
        """O before it is normalised. The copy of Q must have been started."""
        queries, value_dim = self.own.shape[0], self.value.shape[1]

        def start_key(step: Any) -> None:
            pl.when(step < steps)(lambda: copy_together(key, tile_at(step) * TILE, self.key))

        def one_step(step: jax.Array, carry: tuple[jax.Array, Softmax]) -> Any:
            (o, softmax), tile = carry, tile_at(step)
            masked = masker(tile)
            ptx.wait_for_copies()
            ptx.sync_block()  # K is here, and nobody reads the last V any more.
            copy_together(value, tile * TILE, self.value)
            s = masked(mma_sum([(self.query, transposed(self.key))]))

            ptx.wait_for_copies()
            ptx.sync_block()  # V is here, and nobody reads K any more.
            start_key(step + 1)
            softmax, p, rescale = softmax.step(s, scale)
            o *= across_columns(rescale, value_dim)
            return mma_sum([(p.astype(value.dtype), self.value)], o), softmax

        start_key(0)
        nothing = full((queries, value_dim), 0, ACC_LAYOUT), Softmax.empty(queries)
        return lax.fori_loop(0, steps, one_step, nothing)

    def store(self, o: jax.Array, factor: jax.Array, target: Ref, first: Any) -> None:
        """Stores O times each row's factor. It passes through SMEM, to be stored in whole lines."""
        staged = self.own.at[:, : o.shape[1]]
        staged[...] = (o * across_columns(factor, o.shape[1])).astype(staged.dtype)
        ptx.sync_block()
        ptx.store_rows(staged, target, first)


def attend_ranges(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    ranges: Ranges,
    sinks: jax.Array,
    mask: jax.Array | None,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """O [N, H, Dv], and the LSE without the sink [H, N]. `sinks` is [B, H]."""
    (tokens, heads, dim), (_, key_heads, value_dim) = query.shape, value.shape
    queries = BLOCK if dim <= 192 and value_dim <= 128 else TILE  # By SMEM, and by registers.

    def scratch_for(warpgroups: int) -> list[Tiles]:
        return [Tiles.scratch(warpgroups * queries, dim, value_dim, query.dtype)]

    warpgroups = warpgroup_count(scratch_for) if queries == TILE else 1
    group, blocks = heads // key_heads, tokens // (warpgroups * queries)

    def dense_attention_forward(
        inputs: list[Ref], schedule: Schedule, sinks: Ref, out: Ref, lse: Ref, tiles: Tiles
    ) -> None:
        query, key, value = inputs
        key_head, place, member = block_coordinates(key_heads, blocks, group)
        head = key_head * group + member
        # An SM holds two warpgroups, so a wave has twice as many as there are SMs.
        earlier = lax.div(place * group + member, 2 // warpgroups)
        walk = Walk.of(schedule, place, earlier, from_end=False)
        warpgroup = lax.axis_index("warpgroup") if warpgroups > 1 else 0
        rows = walk.rows(warpgroup, queries)
        tiles = tiles._replace(own=tiles.own.at[own_part(warpgroups * queries)])

        ptx.copy_rows(query.at[:, head], rows.start, tiles.query)
        o, (top, total) = tiles.attend(
            key.at[:, key_head],
            value.at[:, key_head],
            walk.steps,
            walk.tile,
            lambda tile: walk.masker(tile, TILE, warpgroup, queries),
            scale,
        )
        store_small(lse.at[head, rows], top / LOG2_E + jnp.log(total))
        sink = sinks[lax.div(walk.block, blocks // sinks.shape[0]), head] * LOG2_E
        factor = jnp.where(total == 0, 0.0, 1 / (total + jnp.exp2(sink - top)))
        tiles.store(o, factor, out.at[:, head], rows.start)

    out_type = (
        jax.ShapeDtypeStruct((tokens, heads, value_dim), query.dtype),
        jax.ShapeDtypeStruct((heads, tokens), jnp.float32),
    )
    scratch = scratch_for(warpgroups)
    run = launch(dense_attention_forward, heads * blocks, out_type, scratch, warpgroups)
    return run([query, key, value], Schedule.of(ranges, TILE, mask, warpgroups * queries), sinks)
