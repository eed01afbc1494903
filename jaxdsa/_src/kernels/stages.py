"""The circular buffer through which one warpgroup feeds the others with tiles of 64 rows.

A block serves several tokens, so that one token's tiles arrive while the last is finished. `place`
counts the tiles that have passed through the block.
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

from jaxdsa._src.kernels import ptx
from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.launch import MULTIPROCESSORS, round_up
from jaxdsa._src.kernels.selection import TileWalk, mask_bias
from jaxdsa._src.kernels.tiles import PER_COLUMN, TILE, down_rows, load_small, operand_buffer

STAGES = 3
# Not all of them: a block that waits for a multiprocessor, behind a collective, delays the rest.
_MOST_TURNS = 16


def blocks_for(tokens: int, heads: int) -> int:
    turns = tokens * heads // TILE
    return min(turns, round_up(pl.cdiv(turns, _MOST_TURNS), MULTIPROCESSORS))


class Turn(NamedTuple):
    """64 heads of a token. One token's turns run side by side, and so share their keys in L2."""

    token: jax.Array
    heads: Any

    def of(self, ref: Ref) -> Ref:
        return ref.at[self.token, self.heads]


def take_turns(
    first: Any, tokens: Any, heads: int, blocks: int, serve: Callable[[Turn, Any], Any], start: Any
) -> Any:
    """Folds `serve(turn, state)` over this block's share."""
    block, groups = lax.axis_index("block"), heads // TILE

    def step(number: jax.Array, state: Any) -> Any:
        item = number * blocks + block
        group = pl.ds(lax.rem(item, groups) * TILE, TILE)
        return serve(Turn(first + lax.div(item, groups), group), state)

    count = lax.div(tokens * groups - block + blocks - 1, blocks)
    return lax.fori_loop(0, count, step, start)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stages:
    """A tile arrives and leaves in parts of its channels, so a fraction of a tile is of use."""

    values: Ref  # [slot, row, channel of a part]
    rest: Ref  # [stage, row, 64]: the channels past the value's.
    # [stage + 1, row]. It travels with the first part. The spare is the readers': every buffer
    # takes whole kilobytes, and the forward kernel has none left.
    bias: Ref
    landed: Ref
    free: Ref
    parts: range = dataclasses.field(metadata={"static": True})

    @classmethod
    def scratch(cls, value_dim: int, dtype: Any, *, missing: int, readers: int) -> "Stages":
        """Three tiles, less `missing` parts. Each part is released `readers` times."""
        width = 2 * TILE if value_dim % (8 * TILE) == 0 else TILE
        slots = STAGES * (value_dim // width) - missing
        return cls(
            values=operand_buffer((slots, TILE, width), dtype),
            rest=operand_buffer((STAGES, TILE, TILE), dtype),
            bias=plgpu.SMEM((STAGES + 1, TILE), jnp.float32),
            landed=ptx.landings(slots),
            free=plgpu.Barrier(num_arrivals=readers, num_barriers=slots),
            parts=range(value_dim // width),
        )

    @property
    def width(self) -> int:
        return self.values.shape[2]

    @property
    def part_with_rest(self) -> int:
        """The first whose slot is free only when the previous tile of its stage has all left."""
        return max(0, self.values.shape[0] - (STAGES - 1) * len(self.parts) - 1)

    def channels(self, part: Any) -> Any:
        return pl.ds(part * self.width, self.width)

    def part(self, place: jax.Array, part: Any) -> Ref:
        return self.values.at[self._slot(place, part)]

    def rest_of(self, place: jax.Array) -> Ref:
        return self.rest.at[stage_of(place)]

    def bias_of(self, place: jax.Array) -> jax.Array:
        """What the products with a tile of keys start from."""
        return down_rows(load_small(self.bias.at[stage_of(place)], PER_COLUMN), TILE)

    def wait(self, place: jax.Array, part: int) -> None:
        laps = lax.div(place * len(self.parts) + part, self.values.shape[0])
        ptx.wait_for_landing(self.landed, self._slot(place, part), laps)

    def release(self, place: jax.Array, part: Any) -> None:
        plgpu.barrier_arrive(self.free.at[self._slot(place, part)])

    def release_all(self) -> None:
        """Each reader's first act."""
        for slot in range(self.values.shape[0]):
            plgpu.barrier_arrive(self.free.at[slot])

    def feed_heads(self, place: jax.Array, heads: Ref, walk: TileWalk) -> None:
        """Zeros for a token with no keys, which may hold NaN."""
        rows = plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=ptx.GATHER_LAYOUT)
        self._feed(place, heads, walk.only_real(0, rows), are_keys=False)

    def feed_keys(self, place: jax.Array, kv: Ref, walk: TileWalk) -> None:
        layout = ptx.GATHER_LAYOUT

        def step(index: jax.Array, ids: jax.Array) -> jax.Array:
            following = walk.load(index + 1, layout)
            self._feed(place + index, kv, ids, are_keys=True)
            return following

        lax.fori_loop(0, walk.steps, step, walk.load(0, layout))

    def finish_feeding(self) -> None:
        pl.loop(0, self.values.shape[0])(lambda slot: plgpu.barrier_wait(self.free.at[slot]))

    def _feed(self, place: jax.Array, source: Ref, ids: jax.Array, are_keys: bool) -> None:
        value_dim = len(self.parts) * self.width
        gather = functools.partial(ptx.gather_rows, ids=ids, passing=not are_keys)
        for part in self.parts:
            plgpu.barrier_wait(self.free.at[self._slot(place, part)])
            if part == 0 and are_keys:
                store_small(self.bias.at[stage_of(place)], mask_bias(ids))
            gather(source.at[:, self.channels(part)], target=self.part(place, part))
            if part == self.part_with_rest and source.shape[1] > value_dim:
                gather(source.at[:, value_dim:], target=self.rest_of(place))
            ptx.signal_landing(self.landed, self._slot(place, part))

    def _slot(self, place: jax.Array, part: Any) -> jax.Array:
        return lax.rem(place * len(self.parts) + part, self.values.shape[0])


def stage_of(place: jax.Array) -> jax.Array:
    return lax.rem(place, STAGES)
