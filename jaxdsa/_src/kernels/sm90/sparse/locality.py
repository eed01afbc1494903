"""Guesses from a few queries whether the rows that they select fit in L2, and paces blocks if not.

A wrong guess costs time, and changes no result beyond the order of a sum.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.tiles import sm_count
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.sequence.selection import Selection, sort_rows

_NEIGHBOURS = 64  # About as many queries as run at once.
_CACHED_ELEMENTS = 10_000 * 576  # Of keys, each with its float32 gradient.
_BINS = 2**16  # Rows are counted modulo this, which is far more than fit.
_LONGEST_WAIT = 60_000  # In cycles. A third of it does not bring blocks back into step.


class Pace(NamedTuple):
    """Keeps a launch's blocks in waves, so that they sweep their ascending lists together.

    Left alone they drift apart, and all rows compete for L2 at once.
    """

    crowding: Any  # [1], as `plan_for_cache` gives it. At 0 no block waits.
    finished: Ref  # [1]

    @classmethod
    def new(cls, crowding: jax.Array) -> "Pace":
        return cls(crowding[None], jax.new_ref(jnp.zeros(1, jnp.int32)))

    def await_earlier_waves(self, stragglers: int) -> None:
        """Waits for all their blocks but the `stragglers`."""
        block = lax.axis_index("block")
        count = block - lax.rem(block, sm_count()) - stragglers
        pl.when(self.crowding[0] > 0)(lambda: ptx.await_count(self.finished, count, _LONGEST_WAIT))

    def finish(self) -> None:
        """One warpgroup of every block calls this."""
        ptx.count_up(self.finished)


def plan_for_cache(
    selection: Selection, rows: int, dim: int, tokens: jax.Array
) -> tuple[Selection, jax.Array]:
    """How many times the rows of the queries around each of `tokens` fill L2, rounded down. If
    some do not fit, shuffled lists are sorted, so that all blocks sweep the keys in step.
    """
    if rows * dim <= _CACHED_ELEMENTS:
        return selection, jnp.zeros_like(tokens)
    sample = jax.tree.map(lambda x: _around(x, tokens), selection.folded(rows))
    crowding = _count_rows(sample) // (_CACHED_ELEMENTS // dim + 1)
    if (listed := sample.indices) is None or not selection.maybe_shuffled:
        return selection, crowding
    descends = (listed[..., 1:] >= 0) & (listed[..., 1:] < listed[..., :-1])
    wanted = descends.any() & crowding.any()
    indices = lax.cond(wanted, sort_rows, lambda x: x, selection.indices)
    return dataclasses.replace(selection, indices=indices), crowding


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
