"""Fetching nearby rows from the ranks that hold them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.parallel.layouts import Layout, count_below, take_rows
from jaxdsa._src.parallel.shards import Shards


def fetch_rows(
    tree: Any, shards: Shards[Layout], wanted_by: Callable[[jax.Array], jax.Array], reach: int
) -> Any:
    """For each leaf [B, T, ...], the rows `wanted_by(rank)` [B, n]; any value where one is -1.

    A rank wants no more rows from another than that one holds, none more than `reach` rows from
    one of its own, and all on one side. Every rank knows what the others want, so only those rows
    travel, in one exchange for each distance between ranks, whatever the documents.
    """
    layout, rank = shards.layout, shards.rank

    def sources(asker: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = wanted_by(asker % shards.count)
        owner, slot = layout.locate(jnp.maximum(rows, 0))
        return jnp.where(rows >= 0, owner, -1), slot

    owner, slot = sources(rank)
    fetched = jax.tree.map(lambda x: take_rows(x, slot), tree)
    distances, capacity = parcels(layout, reach)

    for distance in distances:
        their_owner, their_slot = sources(rank + distance)
        running = jnp.cumsum(their_owner == rank, axis=1, dtype=jnp.int32)
        packed = take_rows(their_slot, count_below(running, jnp.arange(1, capacity + 1)[None]))
        parcel = shards.pass_on(jax.tree.map(lambda x, i=packed: take_rows(x, i), tree), distance)
        arrives = owner == (rank - distance) % shards.count
        place = jnp.cumsum(arrives, axis=1, dtype=jnp.int32) - 1
        fetched = jax.tree.map(
            lambda new, old, c=arrives, i=place: where_tokens(c, take_rows(new, i), old),
            parcel,
            fetched,
        )
    return fetched


def parcels(layout: Layout, reach: int) -> tuple[list[int], int]:
    """How far round the ring each parcel of a rank goes, and the rows that one holds."""
    shortest_piece = layout.shard_length // layout.most_pieces if layout.offsets is None else 1
    count = layout.num_shards
    farthest = min(-(-reach // shortest_piece), count - 1)
    distances = {sign * step % count for step in range(1, farthest + 1) for sign in (1, -1)}
    return sorted(distances), min(layout.shard_length, layout.most_pieces * reach)


def where_tokens(condition: jax.Array, x: jax.Array, otherwise: Any) -> jax.Array:
    """`jnp.where` with a condition [B, T] for arrays [B, T, ...]."""
    return jnp.where(jnp.expand_dims(condition, range(2, x.ndim)), x, otherwise)
