"""One rank's view of the others: every exchange along the context axis."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.parallel.layouts import Layout, Placement, count_below, take_rows
from jaxdsa._src.sequence.documents import Coordinates, coordinates_of, visible_rows
from jaxdsa._src.sequence.varying import varying_like

State = TypeVar("State")
Rows = TypeVar("Rows", bound=Placement)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shards(Generic[Rows]):
    """Used inside `shard_map`. With no `axis` there is one rank, and nothing is exchanged."""

    layout: Rows
    axis: str | None = dataclasses.field(metadata={"static": True})
    exchange: str = dataclasses.field(metadata={"static": True})
    head_axes: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> int:
        return self.layout.num_shards

    @property
    def rank(self) -> jax.Array:
        return jnp.int32(0) if self.axis is None else lax.axis_index(self.axis)

    @property
    def streams(self) -> bool:
        return self.axis is not None and self.exchange == "streaming"

    @property
    def pieces(self: "Shards[Layout]") -> int:
        return 1 if self.axis is None else self.layout.most_pieces

    def split_pieces(self: "Shards[Layout]", x: jax.Array) -> jax.Array:
        """Makes a batch of a rank's pieces, in a layout where they have one length."""
        return x.reshape(len(x) * self.pieces, -1, *x.shape[2:])

    def join_pieces(self: "Shards[Layout]", x: jax.Array) -> jax.Array:
        return x.reshape(len(x) // self.pieces, -1, *x.shape[2:])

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

    def slots_of(self, rows: tuple[jax.Array, jax.Array], rank: jax.Array) -> tuple[jax.Array, ...]:
        """The range of slots in which a rank holds its part of a range of rows."""
        held = self.layout.rows(rank)
        return tuple(count_below(held, bound) for bound in rows)

    def collect(self, shard: jax.Array) -> jax.Array:
        """The whole array in original order, by the chosen exchange."""
        if self.axis is None or self.exchange == "all_gather":
            return self.all_gather(shard)

        def keep(hop: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            stored, shard = carry[0], self.pass_on(carry[1])
            return stored.at[:, self._owner(hop)].set(shard), shard

        shard = varying_like(shard, self.rank)
        stored = jnp.broadcast_to(shard[:, None], (len(shard), self.count, *shard.shape[1:]))
        stored, _ = lax.fori_loop(1, self.count, keep, (stored, shard))
        return take_rows(lax.collapse(stored, 1, 3), self.layout.storage_places())

    def return_sums(self, whole: jax.Array) -> jax.Array:
        """The transpose of `collect`: this rank's shard of the sum over all ranks."""
        if self.axis is None:
            return whole
        if self.exchange == "all_gather":
            stored = take_rows(whole, self.layout.stored_rows())
            return lax.psum_scatter(stored, self.axis, scatter_dimension=1, tiled=True)

        def part(hop: Any) -> jax.Array:
            return take_rows(whole, self.layout.rows(self._owner(hop + 1)))

        return lax.fori_loop(
            1, self.count, lambda hop, sums: self.pass_on(sums) + part(hop), part(0)
        )

    def circulate(
        self,
        visit: Callable[[State, Any, jax.Array], State],
        state: State,
        shard: Any,
        unroll: int = 1,
    ) -> State:
        """Folds `visit(state, shard, owner)` over all ranks' shards, holding two at a time."""
        return self.circulate_with_sums(
            lambda *arguments: (visit(*arguments), None), state, shard, None, unroll
        )[0]

    def circulate_with_sums(
        self,
        visit: Callable[[State, Any, jax.Array], tuple[State, Any]],
        state: State,
        shard: Any,
        zeros: Any,
        unroll: int = 1,
    ) -> tuple[State, Any]:
        """As `circulate`, where a visit also gives a term of a sum that belongs to the owner."""

        def hop(number: jax.Array, carry: tuple[State, Any, Any]) -> tuple[State, Any, Any]:
            state, shard, sums = carry
            # The visit needs neither transfer, so both can run beside it.
            following, sums = self.pass_on((shard, sums))
            state, term = visit(state, shard, self._owner(number))
            return state, following, jax.tree.map(jnp.add, sums, term)

        shard, zeros = varying_like(shard, self.rank), varying_like(zeros, self.rank)
        state, _, sums = lax.fori_loop(0, self.count, hop, (state, shard, zeros), unroll=unroll)
        return state, self.pass_on(sums)

    def pass_on(self, tree: Any, distance: int = 1) -> Any:
        """Sends to the rank `distance` further round the ring."""
        pairs = [(rank, (rank + distance) % self.count) for rank in range(self.count)]
        return jax.tree.map(lambda x: lax.ppermute(x, self.axis, pairs), tree)

    def _owner(self, hop: Any) -> jax.Array:
        return (self.rank - hop) % self.count
