"""A query's selected rows as KV tiles of 64 slots: first its list, then its ranges."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.launch import pad_to, round_up
from jaxdsa._src.kernels.common.tiles import TILE, load_small, sm_count
from jaxdsa._src.sequence.selection import Selection, used_span


class TiledSelection(NamedTuple):
    """For N queries, with the batch folded into both queries and rows."""

    ids: Any  # [N, tiles, 64] rows, -1 for none; None without a list.
    # [N, 2 + 2 * ranges]: the list's first used tile and how many follow, then the ranges' bounds.
    span: Any


def tile_selection(selection: Selection, num_rows: int) -> TiledSelection:
    selection = selection.folded(num_rows)
    bounds = jax.tree.leaves(selection.ranges)
    if (ids := selection.indices) is None:
        used = (jnp.zeros_like(bounds[0]),) * 2
    else:
        ids = pad_to(ids, len(ids), round_up(ids.shape[1], TILE), fill=-1).reshape(
            len(ids), -1, TILE
        )
        used = used_span((ids >= 0).any(axis=2))
    return TiledSelection(ids, jnp.stack([*used, *bounds], axis=1))


def most_steps(selection: Selection) -> int:
    listed = 0 if selection.indices is None else selection.indices.shape[-1]
    return sum(pl.cdiv(size, TILE) for size in (listed, *selection.longest_ranges))


@dataclasses.dataclass(frozen=True)
class KvTiles:
    """Inside a kernel, the KV tiles of one query. Its mainloop takes `steps` steps."""

    ids: Ref | None
    first: jax.Array
    ranges: list[tuple[jax.Array, jax.Array, jax.Array]]  # First step, start and stop.
    steps: jax.Array
    backwards: jax.Array | None = None

    @classmethod
    def of(cls, selection: TiledSelection, token: jax.Array) -> "KvTiles":
        ids, span = selection
        first, steps, *bounds = (span[token, column] for column in range(span.shape[1]))
        ranges = []
        for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
            ranges.append((steps, start, stop))
            steps += lax.div(stop - start + TILE - 1, TILE)
        return cls(None if ids is None else ids.at[token], first, ranges, steps)

    def at_least_one(self) -> "KvTiles":
        """A query with no keys then takes one step, over a tile that is all masked."""
        return dataclasses.replace(self, steps=jnp.maximum(self.steps, 1))

    def serpentine(self, earlier_blocks: jax.Array) -> "KvTiles":
        """Every other wave of blocks runs backwards, and so begins with the rows still in L2."""
        return dataclasses.replace(self, backwards=lax.div(earlier_blocks, sm_count()) & 1)

    def tile(self, step: Any) -> Any:
        if self.backwards is None:
            return step
        return jnp.where(self.backwards == 1, jnp.maximum(self.steps - 1 - step, 0), step)

    def load(self, step: Any, layout: Any) -> jax.Array:
        """The ids of a step. Past the last step they are valid but arbitrary, for prefetching."""
        ids, step = None, self.tile(step)
        if self.ids is not None:
            tile = jnp.minimum(self.first + step, self.ids.shape[0] - 1)
            ids = load_small(self.ids.at[tile], layout)
        for first_step, start, stop in self.ranges:
            rows = plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=layout)
            rows += start + (step - first_step) * TILE
            rows = jnp.where(rows < stop, rows, -1)
            earlier = jnp.where(step < first_step, -1, 0)  # Pallas cannot select by a scalar.
            ids = rows if ids is None else (ids & earlier) | (rows & ~earlier)
        return jnp.asarray(ids)

    def masked(self, step: Any, ids: jax.Array) -> jax.Array:
        """All -1 past the last step, so that a gather needs no branch around it."""
        return ids | jnp.where(step < self.steps, 0, -1)

    def to_gather(self, step: Any, layout: Any) -> jax.Array:
        return self.masked(step, self.load(step, layout))


def mask_bias(ids: jax.Array) -> jax.Array:
    """What S starts from: -inf where a slot holds no row."""
    return jnp.where(ids >= 0, jnp.float32(0), jnp.float32(-jnp.inf))
