"""Carries the delta rule's state through the pieces that the ranks hold, by their summaries."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.parallel.shards import Shards


class Transitions(NamedTuple):
    """How each of the row's pieces, in order, passes on the state that reaches it."""

    transition: jax.Array  # [piece, B, H, K, K]
    continues: jax.Array  # [piece, B, 1, 1, 1]. False if its first document is a new one.


@dataclasses.dataclass(frozen=True)
class Chain:
    """A rank's pieces are a batch: its arrays are [B * pieces, ...]."""

    shards: Shards

    def entering_states(
        self, summary: jax.Array, segment_ids: jax.Array, initial: jax.Array
    ) -> tuple[jax.Array, Transitions]:
        """The state that enters each of this rank's pieces, from all pieces' summaries `[h | M]`.

        A piece's first, last and largest segment ids travel in the same message. They go byte by
        byte, since a float cannot hold every id.
        """
        ends = jnp.stack([segment_ids[:, 0], segment_ids[:, -1], segment_ids.max(axis=1)], axis=1)
        ends = lax.bitcast_convert_type(ends, jnp.uint8).astype(summary.dtype)
        parcel = jnp.concatenate([lax.collapse(x, 1) for x in (ends, summary)], axis=1)
        ends, summaries = jnp.split(self._gather(parcel), [ends[0].size], axis=-1)
        summaries = summaries.reshape(*ends.shape[:2], *summary.shape[1:])
        written, transition = jnp.split(summaries, [initial.shape[-1]], axis=-1)
        links = Transitions(
            transition, _continues(*jnp.split(ends, 3, axis=-1))[..., None, None, None]
        )

        def cross(
            state: jax.Array, piece: tuple[Transitions, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            link, written = piece
            state = jnp.where(link.continues, state, 0)
            return jnp.matmul(link.transition, state, precision="highest") + written, state

        return self._mine(lax.scan(cross, initial, (links, written))[1]), links

    def leaving_gradients(self, own: jax.Array, links: Transitions) -> tuple[jax.Array, jax.Array]:
        """The gradient that later pieces give to the last state of each of this rank's pieces.

        `own` is the gradient that each piece alone gives to the state that enters it. This also
        gives the initial state's gradient, on the first rank, and zero on the others.
        """

        def cross(
            later: jax.Array, piece: tuple[Transitions, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            link, own = piece
            total = jnp.matmul(link.transition.mT, later, precision="highest") + own
            return jnp.where(link.continues, total, 0), later

        own = self._gather(own)
        first, later = lax.scan(cross, jnp.zeros_like(own[0]), (links, own), reverse=True)
        return self._mine(later), jnp.where(self.shards.rank == 0, first, 0)

    def last(self, states: jax.Array) -> jax.Array:
        """The state of the row's last piece, on every rank."""
        if self.shards.axis is None:
            return states
        owner, _ = self.shards.layout.locate(jnp.array([[self.shards.layout.length - 1]]))
        mine = states[self.shards.pieces - 1 :: self.shards.pieces]
        return lax.psum(jnp.where(self.shards.rank == owner, mine, 0), self.shards.axis)

    def _gather(self, x: jax.Array) -> jax.Array:
        """[piece, B, ...], in the row's order."""
        held = lax.all_gather(x.reshape(-1, self.shards.pieces, *x.shape[1:]), self.shards.axis)
        if self.shards.pieces == 1:
            return held[:, :, 0]
        # In the zigzag layout, the ranks' second pieces follow in the opposite order.
        return jnp.concatenate([held[:, :, 0], held[::-1, :, -1]])

    def _mine(self, x: jax.Array) -> jax.Array:
        numbers = jnp.stack([self.shards.rank, len(x) - 1 - self.shards.rank])[: self.shards.pieces]
        return lax.collapse(x[numbers].swapaxes(0, 1), 0, 2)


def _continues(first: jax.Array, last: jax.Array, largest: jax.Array) -> jax.Array:
    """From the bytes of ids [piece, B, byte]. Padding lets a state pass until a document starts."""
    has_tokens = largest.any(axis=-1)
    same_document = first.any(axis=-1) & (first == jnp.roll(last, 1, axis=0)).all(axis=-1)
    return same_document | ~has_tokens | (jnp.cumsum(has_tokens, axis=0) == 1)
