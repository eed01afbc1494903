"""Masks [B, rows, columns] as int32 words, in which bit b of word w stands for column 32 w + b."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.sequence.selection import Ranges

WORD = 32


def pack(mask: jax.Array) -> jax.Array:
    mask = jnp.pad(mask, ((0, 0), (0, 0), (0, -mask.shape[2] % WORD)))
    flags = mask.reshape(*mask.shape[:2], -1, WORD).astype(jnp.int32)
    return (flags << lax.broadcasted_iota(jnp.int32, flags.shape, 3)).sum(3, jnp.int32)


def unpack(bits: jax.Array, columns: jax.Array) -> jax.Array:
    shifts = lax.broadcast_to_rank((columns % WORD).astype(jnp.int32), bits.ndim)
    return bits[..., columns // WORD] >> shifts & 1 == 1


def transpose(bits: jax.Array) -> jax.Array:
    """The rows must be a multiple of 32."""
    batch, rows, words = bits.shape
    shifts = lax.broadcasted_iota(jnp.int32, (1, 1, 1, WORD), 3)
    # As a reduction over the 32 rows of a word, this takes XLA several times as long.
    of_word = enumerate(jnp.unstack(bits.reshape(batch, -1, WORD, words, 1), axis=2))
    turned = functools.reduce(jnp.bitwise_or, ((row >> shifts & 1) << n for n, row in of_word))
    return turned.reshape(batch, rows // WORD, -1).mT


def of_lists(lists: jax.Array, ranges: Ranges, columns: int) -> jax.Array:
    """Each list [B, rows, K] has distinct columns of its range, and then negative entries.

    One that names its whole range, as near a document's start, needs no scatter.
    """
    start, stop = (bound[..., None] for bound in ranges)
    is_whole = jnp.take_along_axis(lists, stop - start - 1, 2, "fill", -1) >= 0
    firsts = jnp.arange(0, columns, WORD, dtype=jnp.int32)[None, None]
    bits = jnp.where(is_whole, _from(start - firsts) & ~_from(stop - firsts), 0)
    batch, row = (lax.broadcasted_iota(jnp.int32, (*lists.shape[:2], 1), axis) for axis in (0, 1))
    words = jnp.where(is_whole | (lists < 0), bits.shape[2], lists // WORD)
    return bits.at[batch, row, words].add(jnp.int32(1) << lists % WORD, mode="drop")


def _from(first: jax.Array) -> jax.Array:
    """A word whose bits are set from the `first` on."""
    return jnp.where(first < WORD, jnp.int32(-1) << jnp.clip(first, 0, WORD - 1), 0)
