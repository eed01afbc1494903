"""Dense attention's three gradients in one launch, for heads of up to 128 channels.

Two warpgroups own 64 keys each. As in `backward.py`, each recomputes Pᵀ and dSᵀ for its keys, and
sums their dV. They then pool dSᵀ in SMEM, and each takes 64 channels for all 128 keys: it sums dK,
and adds to dQ with atomics. That is five products, where separate launches take seven. SMEM's
bandwidth bounds it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.dense.folding import Operands
from jaxdsa._src.kernels.common.dense.schedule import Schedule, Walk
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
    TILE,
    block_coordinates,
    by_column,
    full,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.dense.backward import key_results, logit_gradients, probabilities
from jaxdsa._src.kernels.portable.toolkit import launch, mma_sum, transposed
from jaxdsa._src.sequence.selection import Ranges


class _Smem(NamedTuple):
    keys: Ref  # V is in registers.
    queries: Ref  # Two stages, since Q is needed until a step's end.
    d_out: Ref
    ds: Ref  # [key, query]
    lse: Ref
    delta: Ref


def all_gradients(
    operands: Operands, ranges: Ranges, mask: jax.Array | None, scale: float, splits: int
) -> list[jax.Array]:
    """dQ, dK and dV. The arguments are those of `key_gradients`."""
    (queries, heads, dim), (tokens, key_heads, value_dim) = (
        operands.query.shape,
        operands.value.shape,
    )
    group, blocks, dtype = heads // key_heads // splits, tokens // BLOCK, operands.query.dtype

    def dense_attention_backward(
        given: Operands, schedule: Schedule, d_query: Ref, d_key: Ref, d_value: Ref, smem: _Smem
    ) -> None:
        part, place = block_coordinates(key_heads * splits, blocks)
        warpgroup, key_head = lax.axis_index("warpgroup"), lax.div(part, splits)
        walk = Walk.of(schedule, place, place, from_end=True)
        steps, rows, own = walk.steps * group, walk.rows(warpgroup), pl.ds(warpgroup * TILE, TILE)
        half = pl.ds(warpgroup * (TILE // 2), TILE // 2)  # Each copies half of a tile's queries.
        # With only 64 channels to share out, each warpgroup keeps to its own keys instead.
        keys, line = (pl.ds(0, BLOCK), warpgroup) if dim > TILE else (own, 0)
        channels = pl.ds(line * TILE, TILE)

        def tile_and_head(step: Any) -> tuple[jax.Array, jax.Array]:
            return walk.tile(lax.div(step, group)), part * group + lax.rem(step, group)

        def start_copies(step: Any) -> None:
            tile, head = tile_and_head(step)
            source = pl.ds(tile * TILE + half.start, half.size)
            ptx.copy_rows(given.query.at[:, head], source.start, smem.queries.at[step & 1, half])
            ptx.copy_rows(given.d_out.at[:, head], source.start, smem.d_out.at[half])
            ptx.copy_vector(given.lse.at[head, source], smem.lse.at[half])
            ptx.copy_vector(given.delta.at[head, source], smem.delta.at[half])

        def one_step(step: jax.Array, sums: tuple[jax.Array, jax.Array]) -> Any:
            (dk, dv), (tile, head), query = sums, tile_and_head(step), smem.queries.at[step & 1]
            masked = walk.masker(tile, TILE, warpgroup)
            ptx.wait_for_copies()
            ptx.sync_block()  # This step's queries are here, and nobody reads the last dS any more.
            s = masked(mma_sum([(smem.keys.at[own], transposed(query))]))
            p = probabilities(s, by_column(smem.lse), scale, dtype)
            dv = mma_sum([(p, smem.d_out)], dv)
            dp = mma_sum([(value, transposed(smem.d_out))])
            smem.ds[own] = logit_gradients(p, dp, by_column(smem.delta))

            ptx.sync_block()  # All of dS is here, and nobody reads dO any more.
            pl.when(step + 1 < steps)(lambda: start_copies(step + 1))
            dq = mma_sum([(transposed(smem.ds.at[keys]), smem.keys.at[keys, channels])])
            ptx.add_tile(d_query, (tile * heads + head) * (dim // TILE) + line, dq)
            return mma_sum([(smem.ds.at[keys], query.at[:, channels])], dk), dv

        ptx.copy_rows(given.key.at[:, key_head], rows.start, smem.keys.at[own])
        start_copies(jnp.int32(0))
        value = load_small(given.value.at[rows, key_head], ACC_LAYOUT)
        zeros = full((keys.size, TILE), 0, ACC_LAYOUT), full((TILE, value_dim), 0, ACC_LAYOUT)
        dk, dv = lax.fori_loop(0, steps, one_step, zeros)
        pooled_rows = pl.ds(walk.block * BLOCK + keys.start, keys.size)
        store_small(d_key.at[pooled_rows, part, channels], (dk * scale).astype(d_key.dtype))
        store_small(d_value.at[rows, part], dv.astype(d_value.dtype))

    tiles = (BLOCK, dim), (2, TILE, dim), (TILE, value_dim), (BLOCK, TILE)
    vector = plgpu.SMEM((TILE,), jnp.float32)
    scratch = [_Smem._make([*(swizzled_smem(shape, dtype) for shape in tiles), vector, vector])]
    out_type = list(key_results(operands, splits).values())
    run = launch(dense_attention_backward, key_heads * splits * blocks, out_type, scratch, 2)
    sums = jax.new_ref(ptx.new_sums(queries, heads * dim))
    d_key, d_value = run(operands, Schedule.of(ranges, TILE, mask), sums)
    return [ptx.read_tiles(jax.freeze(sums)).reshape(queries, heads, dim) * scale, d_key, d_value]
