"""The key rows that each query attends to: a list, ranges, or both."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.base.checks import check_values

Ranges = tuple[jax.Array, jax.Array]  # Each query sees the rows from the first up to the second.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection:
    """A range costs two numbers however many rows it holds, so dense attention stays linear in T.

    Attributes:
      indices: [B, T, K]. Entries outside the keys are ignored.
      ranges: Pairs `(start, stop)`, each [B, T] and within the keys.
      longest_ranges: The most rows that each range can hold.
      usual_count: How many rows a query usually lists, where that is far below K.
      maybe_shuffled: Whether the lists may be worth sorting. It affects only the speed.
    """

    indices: jax.Array | None = None
    ranges: tuple[Ranges, ...] = ()
    longest_ranges: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    usual_count: int | None = dataclasses.field(default=None, metadata={"static": True})
    maybe_shuffled: bool = dataclasses.field(default=False, metadata={"static": True})

    def folded(self, num_rows: int) -> "Selection":
        """With the batch folded into both queries and rows, and -1 for every ignored entry."""
        first_row, indices = first_rows(len(jax.tree.leaves(self)[0]), num_rows), self.indices
        if indices is not None:
            valid = (indices >= 0) & (indices < num_rows)
            indices = jnp.where(valid, indices + first_row[..., None], -1)
        ranges = jax.tree.map(lambda bound: bound + first_row, self.ranges)
        return jax.tree.map(fold_batch, dataclasses.replace(self, indices=indices, ranges=ranges))


def first_rows(batch: int, num_rows: int) -> jax.Array:
    """[B, 1]: where each batch row's keys begin, once the batch is folded into them."""
    if batch * num_rows >= 2**31:
        raise ValueError(
            f"A device's batch may hold fewer than 2^31 keys, got {batch} x {num_rows}. "
            "Split the batch."
        )
    return num_rows * jnp.arange(batch, dtype=jnp.int32)[:, None]


def as_mask(ranges: Ranges, rows: int) -> jax.Array:
    """bool [..., rows]."""
    start, stop = (bound[..., None] for bound in ranges)
    row = jax.lax.broadcasted_iota(jnp.int32, (*start.shape[:-1], rows), start.ndim - 1)
    return (start <= row) & (row < stop)


def only_visible(rows: jax.Array, start: jax.Array, stop: jax.Array) -> jax.Array:
    """-1 for the rows [B, T, K] outside each token's range. `checking_mode` reports those."""
    visible = (rows >= start[..., None]) & (rows < stop[..., None])
    stray = jnp.where(visible, -1, rows).max(axis=-1).ravel()
    token = jnp.argmax(stray >= 0)
    check_values(
        stray[token] < 0,
        "indices name a row outside the query's document or after the query. To move a recorded "
        "selection, use jaxdsa.rows_to_positions and positions_to_rows. The figures are that row, "
        "and the start and stop of those that the query sees.",
        jnp.stack([stray[token], start.ravel()[token], stop.ravel()[token]]),
    )
    return jnp.where(visible, rows, -1)


def sort_rows(rows: jax.Array) -> jax.Array:
    """Each list ascending, with negative entries last: as unsigned numbers they are the largest."""
    return jnp.sort(rows.astype(jnp.uint32), axis=-1, stable=False).astype(jnp.int32)


def used_span(used: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Along the last axis: the first True, and how many entries reach from it to the last True."""
    place = jax.lax.broadcasted_iota(jnp.int32, used.shape, used.ndim - 1)
    stop = jnp.where(used, place + 1, 0).max(axis=-1)
    first = jnp.minimum(jnp.where(used, place, used.shape[-1]).min(axis=-1), stop)
    return first, stop - first
