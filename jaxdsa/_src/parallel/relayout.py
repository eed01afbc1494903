"""From the per-document layout to the contiguous one and back, for work that runs along a row."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.parallel.layouts import Layout, take_rows
from jaxdsa._src.parallel.shards import Shards

Move = Callable[[jax.Array], jax.Array]


class _Route(NamedTuple):
    """Each list [B, n] says which entry of the stage before it comes to stand in each place."""

    dealt: jax.Array
    sorted: jax.Array
    placed: jax.Array


def in_whole_pieces(shards: Shards[Layout]) -> tuple[Shards[Layout], Move, Move]:
    """Shards of one or two pieces each, with the moves of a token array there and back.

    Two ranks may have to exchange anything from nothing to half a shard, and XLA's all-to-all has
    one size. So each rank first deals its tokens to all ranks in turn. What it has for one receiver
    is a run of slots, so every rank then holds an even share for every receiver, give or take one
    token from each dealer.
    """
    layout, axis, ranks = shards.layout, shards.axis, shards.count
    if axis is None or layout.offsets is None:
        return shards, lambda x: x, lambda x: x
    length, batch = layout.shard_length, len(layout.offsets)
    hand = -(-length // ranks)
    capacity = hand + ranks
    rank, turn = jnp.divmod(jnp.arange(ranks * hand, dtype=jnp.int32)[None], hand)
    dealt = jnp.broadcast_to(turn * ranks + rank, (batch, ranks * hand))

    slot = turn * ranks + shards.rank
    row = jnp.where(slot < length, layout.rows(rank, slot), layout.length)
    receiver = row // length
    before = jnp.cumsum(receiver[..., None] == jnp.arange(ranks), axis=1, dtype=jnp.int32)
    in_parcel = jnp.take_along_axis(before, receiver[..., None], axis=2, mode="clip")[..., 0] - 1
    unsorted = jnp.where(receiver < ranks, receiver * capacity + in_parcel, ranks * capacity)
    ordered = _inverse(unsorted, ranks * capacity)

    slots = jnp.where(ordered < ranks * hand, take_rows(row, ordered) % length, length)
    arrived = _swap(slots, axis)
    there = _Route(dealt, ordered, _inverse(arrived, length))
    back = _Route(arrived, unsorted, _inverse(dealt, length))
    return (
        dataclasses.replace(shards, layout=Layout("contiguous", ranks, layout.length)),
        lambda x: _move(axis, there, back, varying_like(x, there)),
        lambda x: _move(axis, back, there, x),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _move(axis: str, route: _Route, reverse: _Route, x: jax.Array) -> jax.Array:
    x = _swap(take_rows(x, route.dealt), axis)
    return take_rows(_swap(take_rows(x, route.sorted), axis), route.placed)


def _move_forward(axis: str, route: _Route, reverse: _Route, x: jax.Array) -> tuple[jax.Array, Any]:
    return _move(axis, route, reverse, x), (reverse, route)


# A permutation's gradient is its inverse, which needs none of autodiff's scatters.
_move.defvjp(_move_forward, lambda axis, routes, d: (None, None, _move(axis, *routes, d)))


def _swap(x: jax.Array, axis: str) -> jax.Array:
    return lax.all_to_all(x, axis, 1, 1, tiled=True)


def _inverse(places: jax.Array, size: int) -> jax.Array:
    """[B, size]: the entry that names each place, or the number of entries if none does."""
    entries = jnp.arange(places.shape[1], dtype=jnp.int32)
    nobody = jnp.full(size, len(entries), jnp.int32)
    return jax.vmap(lambda row: nobody.at[row].set(entries, mode="drop"))(places)
