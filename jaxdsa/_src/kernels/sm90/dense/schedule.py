"""Which tiles a block of 128 rows visits, which of them need a mask, and the order of the blocks.

Rows are queries and columns keys, or the other way round. Each row sees one range of columns.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.stages import BLOCK
from jaxdsa._src.kernels.sm90.tiles import PER_ROW, TILE, load_small, sm_count
from jaxdsa._src.sequence.selection import Ranges


def transposed_ranges(ranges: Ranges, columns: int) -> Ranges:
    """The rows that see each column. They are a range, since neither bound ever falls."""
    start, stop = (
        jnp.searchsorted(bound, jnp.arange(columns), side="right", method="scan_unrolled")
        for bound in reversed(ranges)
    )
    return start, stop


class Schedule(NamedTuple):
    start: Any  # [rows]
    stop: Any
    # [blocks, 5], longest first: the block, its tiles' range, and that of those with no mask.
    blocks: Any

    @classmethod
    def of(cls, ranges: Ranges, tile: int) -> "Schedule":
        starts, stops = (bound.reshape(-1, BLOCK) for bound in ranges)
        sees = starts < stops
        end = pl.cdiv(jnp.where(sees, stops, 1).max(axis=1), tile)
        # A block that sees nothing takes one step, over a tile that is all masked.
        first = jnp.minimum(jnp.where(sees, starts, 2**31 - 1).min(axis=1) // tile, end - 1)
        unmasked = pl.cdiv(starts.max(axis=1), tile), stops.min(axis=1) // tile
        blocks = jnp.stack([jnp.arange(len(starts)), first, end, *unmasked], axis=1)
        return cls(*ranges, blocks[jnp.argsort(first - end)])


class Walk(NamedTuple):
    """Inside a kernel, one block's way through its tiles."""

    schedule: Schedule
    block: jax.Array
    steps: jax.Array
    origin: jax.Array
    direction: jax.Array
    unmasked: tuple[jax.Array, jax.Array]

    @classmethod
    def of(cls, schedule: Schedule, place: Any, earlier_blocks: Any, from_end: bool) -> "Walk":
        """The blocks of a wave share their tiles in L2 only if they walk in step.

        The first wave starts together, from the end that its ranges share. Its blocks finish one
        after another, so the next wave starts from the other end, which is staggered alike.
        """
        block, first, end, low, high = (schedule.blocks[place, column] for column in range(5))
        backwards = (lax.div(earlier_blocks, sm_count()) + from_end) & 1
        origin = first + backwards * (end - 1 - first)
        return cls(schedule, block, end - first, origin, 1 - 2 * backwards, (low, high))

    def tile(self, step: Any) -> jax.Array:
        return self.origin + self.direction * step

    def rows(self, consumer: Any) -> Any:
        return pl.ds(self.block * BLOCK + consumer * TILE, TILE)

    def anew(self, index: jax.Array, step: Any) -> jax.Array:
        """The same index. Known to be constant, its WGMMAs' descriptors would fill registers."""
        return index + lax.shift_right_logical(self.block + step, 31)

    def masked(self, s: jax.Array, tile: jax.Array, consumer: Any) -> jax.Array:
        """S with -inf outside each row's range."""

        def mask() -> jax.Array:
            bounds = (load_small(x.at[self.rows(consumer)], PER_ROW) for x in self.schedule[:2])
            return ptx.mask_logits(s, *(bound - tile * s.shape[1] for bound in bounds))

        return lax.cond((tile < self.unmasked[0]) | (tile >= self.unmasked[1]), mask, lambda: s)
