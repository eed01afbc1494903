"""Guesses from a few queries whether the rows that they select fit in L2.

A wrong guess costs time, and changes no result beyond the order of a sum.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.sequence.selection import Selection, sort_rows

_NEIGHBOURS = 64  # About as many queries as run at once.
_CACHED_ELEMENTS = 10_000 * 576  # Of keys, each with its float32 gradient.
_BINS = 2**16  # Rows are counted modulo this, which is far more than fit.


def plan_for_cache(
    selection: Selection, rows: int, dim: int, tokens: jax.Array
) -> tuple[Selection, jax.Array]:
    """Whether the rows of the queries around each of `tokens` fit. If some do not, shuffled lists
    are sorted, so that all blocks sweep the keys in step.
    """
    if rows * dim <= _CACHED_ELEMENTS:
        return selection, jnp.ones_like(tokens, bool)
    sample = jax.tree.map(lambda x: _around(x, tokens), selection.folded(rows))
    fit = _count_rows(sample) <= _CACHED_ELEMENTS // dim
    if (listed := sample.indices) is None or not selection.maybe_shuffled:
        return selection, fit
    descends = (listed[..., 1:] >= 0) & (listed[..., 1:] < listed[..., :-1])
    wanted = descends.any() & ~fit.all()
    indices = lax.cond(wanted, sort_rows, lambda x: x, selection.indices)
    return dataclasses.replace(selection, indices=indices), fit


def _around(x: jax.Array, tokens: jax.Array) -> jax.Array:
    size = min(_NEIGHBOURS, len(x))
    first = jnp.clip(tokens - size // 2, 0, len(x) - size)
    return x[first[:, None] + jnp.arange(size)[None]]


def _count_rows(sample: Selection) -> jax.Array:
    """Neighbours' ranges nearly coincide, so only the longest counts."""
    counts = [(stop - start).max(axis=1) for start, stop in sample.ranges]
    if sample.indices is not None:
        bins = jnp.where(sample.indices < 0, _BINS, sample.indices % _BINS)
        hit = jax.vmap(lambda x: jnp.zeros(_BINS, jnp.int32).at[x].set(1, mode="drop"))(bins)
        counts.append(hit.sum(axis=1))
    return jnp.stack(counts).sum(axis=0)
