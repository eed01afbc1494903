"""Selections of blocks: runs of rows, counted from each document's start."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.sequence.selection import Ranges, Selection, first_rows, sort_rows


def rows_of_blocks(
    indices: jax.Array, rows: Ranges, blocks: Ranges, size: int, tail: bool
) -> Selection:
    """For lists [B, T, L, K] of blocks, given the `rows` and the `blocks` that each query sees.

    Blocks of several rows become ranges [B, T, L, K + tail], ascending, with empty ones last.
    """
    first_row, stop, first_block, stop_block = (x[..., None, None] for x in (*rows, *blocks))
    visible = (indices >= first_block) & (indices < stop_block)
    if size == 1:
        return Selection(jnp.where(visible, indices, -1))
    starts = jnp.where(visible, first_row + (indices - first_block) * size, -1)
    if tail:
        unfinished = first_row + (stop_block - first_block) * size
        starts = jnp.concatenate([starts, jnp.broadcast_to(unfinished, starts[..., :1].shape)], 3)
    starts = sort_rows(starts)
    ranges = jnp.maximum(starts, 0), jnp.where(starts < 0, 0, jnp.minimum(starts + size, stop))
    return Selection(ranges=(ranges,), longest_ranges=(size,))


def listed_rows(selection: Selection) -> jax.Array:
    """What `rows_of_blocks` gave, row by row, with -1 for none."""
    if selection.indices is not None:
        return selection.indices
    ((start, stop),), (size,) = selection.ranges, selection.longest_ranges
    rows = start[..., None] + lax.broadcasted_iota(jnp.int32, (*start.shape, size), start.ndim)
    return lax.collapse(jnp.where(rows < stop[..., None], rows, -1), start.ndim - 1)


class HeadLists(NamedTuple):
    """A selection for N queries, among keys whose batch, rows and heads share one axis."""

    selection: Selection  # [N, 1 or Hk, K]
    offset: Any  # [N]: the rows of earlier batch rows.

    @classmethod
    def of(cls, selection: Selection, key: jax.Array) -> "HeadLists":
        (batch, rows, heads, _), tokens = key.shape, jax.tree.leaves(selection)[0].shape[1]
        offset = (first_rows(batch, rows * heads) // heads).repeat(tokens)
        return cls(jax.tree.map(fold_batch, selection), offset)

    @property
    def slots(self) -> int:
        return jax.eval_shape(listed_rows, self.selection).shape[2]

    def rows(self, key_heads: int) -> jax.Array:
        return self.folded(listed_rows(self.selection), key_heads)

    def folded(self, rows: jax.Array, key_heads: int) -> jax.Array:
        """[N, Hk, K], with -1 for none."""
        heads = jnp.arange(key_heads, dtype=jnp.int32)[None, :, None]
        return jnp.where(rows < 0, -1, (rows + self.offset[:, None, None]) * key_heads + heads)
