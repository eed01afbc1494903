"""One rank's view of the others: its place along the context axis, and the plain collectives."""

import dataclasses
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.parallel.layouts import Layout, Placement, take_rows
from jaxdsa._src.sequence.documents import Coordinates, coordinates_of, visible_rows

Rows = TypeVar("Rows", bound=Placement)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shards(Generic[Rows]):
    """Used inside `shard_map`. With no `axis` there is one rank, and nothing is exchanged."""

    layout: Rows
    axis: str | None = dataclasses.field(metadata={"static": True})
    exchange: str = dataclasses.field(metadata={"static": True})
    head_axes: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    ranks_per_machine: int = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> int:
        return self.layout.num_shards

    @property
    def rank(self) -> jax.Array:
        return jnp.int32(0) if self.axis is None else lax.axis_index(self.axis)

    @property
    def pieces(self: "Shards[Layout]") -> int:
        return 1 if self.axis is None else self.layout.most_pieces

    def split_pieces(self: "Shards[Layout]", x: jax.Array) -> jax.Array:
        """Makes a batch of a rank's pieces, in a layout where they have one length."""
        return x.reshape(len(x) * self.pieces, -1, *x.shape[2:])

    def join_pieces(self: "Shards[Layout]", x: jax.Array) -> jax.Array:
        return x.reshape(len(x) // self.pieces, -1, *x.shape[2:])

    def alone(self) -> "Shards[Rows]":
        """For work on rows that this rank has already."""
        return dataclasses.replace(self, axis=None)

    def mine(self, whole: jax.Array) -> jax.Array:
        """This rank's shard of an array in original order."""
        return whole if self.axis is None else take_rows(whole, self.layout.rows(self.rank))

    def all_gather(self, shard: jax.Array) -> jax.Array:
        """The whole array in original order, by one collective."""
        if self.axis is None:
            return shard
        stored = lax.all_gather(shard, self.axis, axis=1, tiled=True)
        return take_rows(stored, self.layout.storage_places())

    def coordinates(self, segment_ids: jax.Array) -> Coordinates:
        return jax.tree.map(self.mine, coordinates_of(self.all_gather(segment_ids)))

    def visible_rows(
        self, segment_ids: jax.Array, ratio: int | None = None
    ) -> tuple[jax.Array, jax.Array]:
        return jax.tree.map(self.mine, visible_rows(self.all_gather(segment_ids), ratio))

    def pass_on(self, tree: Any, distance: int = 1) -> Any:
        """Sends to the rank `distance` further round the ring."""
        pairs = [(rank, (rank + distance) % self.count) for rank in range(self.count)]
        return jax.tree.map(lambda x: lax.ppermute(x, self.axis, pairs), tree)
