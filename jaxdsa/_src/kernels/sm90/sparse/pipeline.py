"""The producer-consumer pipeline of the sparse kernels: a circular SMEM buffer of 64-row tiles.

The producer gathers with `cp.async` and arrives on a slot's full barrier. Consumers release the
slot on its empty barrier. Blocks are persistent, so that one work tile's loads overlap the last
one's epilogue. `count` numbers the tiles that have passed through a block, and gives their stage
and phase.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.kv_tiles import KvTiles, mask_bias
from jaxdsa._src.kernels.common.launch import round_up
from jaxdsa._src.kernels.common.tiles import (
    PER_COLUMN,
    TILE,
    down_rows,
    load_small,
    sm_count,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90 import ptx

STAGES = 3
# For one block. Were there only one wave, a block queued behind a collective would delay the end.
_MOST_WORK_TILES = 16


def persistent_blocks(tokens: int, heads: int) -> int:
    work_tiles = tokens * heads // TILE
    return min(work_tiles, round_up(pl.cdiv(work_tiles, _MOST_WORK_TILES), sm_count()))


class WorkTile(NamedTuple):
    """64 heads of a token. A token's work tiles run side by side, and so share their keys in L2."""

    token: jax.Array
    heads: Any

    def of(self, ref: Ref) -> Ref:
        return ref.at[self.token, self.heads]


def persistent_loop(
    first: Any,
    tokens: Any,
    heads: int,
    blocks: int,
    serve: Callable[[WorkTile, Any], Any],
    start: Any,
) -> Any:
    """Folds `serve(work, state)` over this block's work tiles."""
    block, groups = lax.axis_index("block"), heads // TILE

    def step(number: jax.Array, state: Any) -> Any:
        item = number * blocks + block
        group = pl.ds(lax.rem(item, groups) * TILE, TILE)
        return serve(WorkTile(first + lax.div(item, groups), group), state)

    return lax.fori_loop(0, lax.div(tokens * groups - block + blocks - 1, blocks), step, start)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A slot holds one part of a tile's channels, since SMEM has no room for three whole tiles."""

    values: Ref  # [slot, row, channel of a part]
    rope: Ref  # [stage, row, 64]: a key's channels past the value's; in MLA, its RoPE part.
    # [stage + 1, row]: the mask of S, under the first part's barrier. The last row is scratch for
    # consumers: a buffer of its own would take a whole kilobyte, and the forward kernel has none.
    bias: Ref
    full_barriers: Ref
    empty_barriers: Ref
    parts: range = dataclasses.field(metadata={"static": True})

    @classmethod
    def scratch(cls, value_dim: int, dtype: Any, *, missing: int, consumers: int) -> "Pipeline":
        """Three tiles, less `missing` parts. Each part is released by all `consumers`."""
        width = 2 * TILE if value_dim % (8 * TILE) == 0 else TILE
        slots = STAGES * (value_dim // width) - missing
        return cls(
            values=swizzled_smem((slots, TILE, width), dtype),
            rope=swizzled_smem((STAGES, TILE, TILE), dtype),
            bias=plgpu.SMEM((STAGES + 1, TILE), jnp.float32),
            full_barriers=ptx.mbarriers(slots),
            empty_barriers=plgpu.Barrier(num_arrivals=consumers, num_barriers=slots),
            parts=range(value_dim // width),
        )

    @property
    def width(self) -> int:
        return self.values.shape[2]

    @property
    def part_with_rope(self) -> int:
        """The first part whose empty barrier proves that the stage's `rope` buffer is free too."""
        return max(0, self.values.shape[0] - (STAGES - 1) * len(self.parts) - 1)

    def channels(self, part: Any) -> Any:
        return pl.ds(part * self.width, self.width)

    def part(self, count: jax.Array, part: Any) -> Ref:
        return self.values.at[self._slot(count, part)]

    def rope_of(self, count: jax.Array) -> Ref:
        return self.rope.at[stage_of(count)]

    def bias_of(self, count: jax.Array) -> jax.Array:
        """The initial value of S's accumulator."""
        return down_rows(load_small(self.bias.at[stage_of(count)], PER_COLUMN), TILE)

    def consumer_wait(self, count: jax.Array, part: int) -> None:
        phase = lax.div(count * len(self.parts) + part, self.values.shape[0])
        ptx.mbarrier_wait(self.full_barriers, self._slot(count, part), phase)

    def consumer_release(self, count: jax.Array, part: Any) -> None:
        plgpu.barrier_arrive(self.empty_barriers.at[self._slot(count, part)])

    def consumer_start(self) -> None:
        """Marks every slot as empty."""
        for slot in range(self.values.shape[0]):
            plgpu.barrier_arrive(self.empty_barriers.at[slot])

    def produce_heads(self, count: jax.Array, heads: Ref, kv_tiles: KvTiles) -> None:
        """A tile of Q, O or dO. It is zeros for a token with no keys, whose own may hold NaN."""
        rows = plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=ptx.GATHER_LAYOUT)
        self._produce(count, heads, kv_tiles.masked(0, rows), are_keys=False)

    def produce_keys(self, count: jax.Array, kv: Ref, kv_tiles: KvTiles) -> None:
        layout = ptx.GATHER_LAYOUT

        def step(index: jax.Array, ids: jax.Array) -> jax.Array:
            following = kv_tiles.load(index + 1, layout)
            self._produce(count + index, kv, ids, are_keys=True)
            return following

        lax.fori_loop(0, kv_tiles.steps, step, kv_tiles.load(0, layout))

    def producer_tail(self) -> None:
        pl.loop(0, self.values.shape[0])(
            lambda slot: plgpu.barrier_wait(self.empty_barriers.at[slot])
        )

    def _produce(self, count: jax.Array, source: Ref, ids: jax.Array, are_keys: bool) -> None:
        value_dim = len(self.parts) * self.width
        gather = functools.partial(ptx.gather_rows, ids=ids, evict_first=not are_keys)
        for part in self.parts:
            plgpu.barrier_wait(self.empty_barriers.at[self._slot(count, part)])
            if part == 0 and are_keys:
                store_small(self.bias.at[stage_of(count)], mask_bias(ids))
            gather(source.at[:, self.channels(part)], target=self.part(count, part))
            if part == self.part_with_rope and source.shape[1] > value_dim:
                gather(source.at[:, value_dim:], target=self.rope_of(count))
            ptx.cp_async_arrive(self.full_barriers, self._slot(count, part))

    def _slot(self, count: jax.Array, part: Any) -> jax.Array:
        return lax.rem(count * len(self.parts) + part, self.values.shape[0])


def stage_of(count: jax.Array) -> jax.Array:
    return lax.rem(count, STAGES)
