"""Where compressed rows live: each on the rank that holds the last token of its group."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.parallel.layouts import count_below, take_rows
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.documents import ends_group


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupLayout:
    """A `Placement` by tables, since it depends on the documents. Shards end in unused slots."""

    table: jax.Array  # [B, ranks, slots]: the row in each slot, or `length` if it is unused.
    places: jax.Array  # [B, length]: where each row is stored. Arbitrary past the last row.

    @property
    def num_shards(self) -> int:
        return self.table.shape[1]

    @property
    def shard_length(self) -> int:
        return self.table.shape[2]

    @property
    def length(self) -> int:
        return self.places.shape[1]

    def rows(self, rank: jax.Array) -> jax.Array:
        return self.table[:, rank]

    def locate(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.divmod(take_rows(self.places, rows), self.shard_length)

    def stored_rows(self) -> jax.Array:
        return lax.collapse(self.table, 1)

    def storage_places(self) -> jax.Array:
        return self.places


@dataclasses.dataclass(frozen=True)
class Groups:
    """Groups of `ratio` tokens, counted from each document's start, and numbered end to end."""

    ratio: int
    shards: Shards[GroupLayout]
    last_slots: jax.Array  # [B, slots]: the token that ends each of this rank's groups.
    used: jax.Array  # [B, slots]

    @classmethod
    def of(cls, shards: Shards, segment_ids: jax.Array, ratio: int) -> "Groups":
        tokens, batch = shards.layout, len(segment_ids)
        length = max(tokens.length // ratio, 1)
        # Ends lie at least `ratio` apart, so each piece holds at most one more than its share.
        slots = min(length, tokens.shard_length // ratio + tokens.most_pieces, tokens.shard_length)
        ends = ends_group(shards.all_gather(segment_ids), ratio)
        numbers = jnp.where(ends, jnp.cumsum(ends, axis=1, dtype=jnp.int32) - 1, length)

        by_rank = take_rows(numbers, tokens.stored_rows()).reshape(-1, tokens.shard_length)
        ended = jnp.cumsum(by_rank < length, axis=1, dtype=jnp.int32)
        last_slots = count_below(ended, jnp.arange(1, slots + 1, dtype=jnp.int32)[None])
        table = jnp.where(last_slots < tokens.shard_length, take_rows(by_rank, last_slots), length)
        places = jax.vmap(_inverse, (0, None))(table.reshape(batch, -1), length)

        table, last_slots = (x.reshape(batch, shards.count, slots) for x in (table, last_slots))
        placed = dataclasses.replace(cast(Any, shards), layout=GroupLayout(table, places))
        mine = last_slots[:, shards.rank]
        return cls(ratio, placed, mine, mine < tokens.shard_length)


def _inverse(rows: jax.Array, length: int) -> jax.Array:
    places = jnp.arange(len(rows), dtype=jnp.int32)
    return jnp.zeros_like(rows, shape=length).at[rows].set(places, mode="drop")
