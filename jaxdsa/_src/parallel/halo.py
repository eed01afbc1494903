"""A rank's tokens together with those just before them."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxdsa._src.parallel.fetch import fetch_rows, parcels, where_tokens
from jaxdsa._src.parallel.layouts import count_below, take_rows
from jaxdsa._src.parallel.shards import Shards

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Halo:
    """Extends a shard so that the `reach` rows before each token stand directly before it."""

    shards: Shards
    reach: int

    @property
    def moves_less_than_a_ring(self) -> bool:
        layout = self.shards.layout
        distances, capacity = parcels(layout, self.reach)
        return len(distances) * capacity < layout.length - layout.shard_length

    def extend(self, tree: Tree) -> Tree:
        if self.shards.axis is None:
            return tree
        return fetch_rows(tree, self.shards, self._rows, self.reach)

    def extend_pieces(self, tree: Tree) -> Tree:
        """For whole pieces: [B * pieces, reach + piece, ...], with zeros before a row's start."""
        shards = self.shards
        if shards.axis is None or not self.reach:
            before = (0, 0), (self.reach, 0)
            return jax.tree.map(
                lambda x: jnp.pad(shards.split_pieces(x), before + ((0, 0),) * (x.ndim - 2)), tree
            )

        def wanted_by(rank: jax.Array) -> jax.Array:
            starts = shards.split_pieces(shards.layout.rows(rank))[:, :1]
            rows = starts + jnp.arange(-self.reach, 0, dtype=jnp.int32)
            return shards.join_pieces(jnp.maximum(rows, -1))

        def join(before: jax.Array, own: jax.Array) -> jax.Array:
            before = where_tokens(wanted_by(shards.rank) >= 0, before, 0)
            return jnp.concatenate([shards.split_pieces(x) for x in (before, own)], axis=1)

        return jax.tree.map(join, fetch_rows(tree, shards, wanted_by, self.reach), tree)

    def places(self, rank: Any = None) -> jax.Array:
        """Where the rank's own tokens stand in the extended shard: [B or 1, T]."""
        rows = self.shards.layout.rows(self.shards.rank if rank is None else rank)
        if self.shards.axis is None:
            return rows
        new_rows = jnp.minimum(jnp.diff(rows, axis=1, prepend=-1), self.reach + 1)
        return jnp.cumsum(new_rows, axis=1, dtype=jnp.int32) - 1

    def _rows(self, rank: jax.Array) -> jax.Array:
        """The row in each place of a rank's extended shard; -1 after the last."""
        layout, own = self.shards.layout, self.places(rank)
        capacity = min(layout.length, layout.shard_length + layout.most_pieces * self.reach)
        place = jnp.arange(capacity, dtype=jnp.int32)[None]
        rows = place + take_rows(layout.rows(rank) - own, count_below(own, place))
        return jnp.where(place <= own[:, -1:], rows, -1)
