"""Sparse MLA's decoding step: each split of a query's keys becomes a token of the forward pass."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.launch import pad_to, round_up
from jaxdsa._src.kernels.common.splits import merge_splits, split_range
from jaxdsa._src.kernels.common.tiles import TILE
from jaxdsa._src.sequence.selection import Selection


def attend_in_splits(
    forward: Callable[..., tuple[jax.Array, jax.Array]],
    splits: int,
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    sinks: jax.Array,
    inverse_angles: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    query, angles = jax.tree.map(lambda x: x.repeat(splits, axis=1), (query, inverse_angles))
    given = query, kv, _split(selection, splits), jnp.full_like(sinks, -jnp.inf), angles
    return merge_splits(*forward(*given), sinks)


def _split(selection: Selection, splits: int) -> Selection:
    if (indices := selection.indices) is not None:
        slots = round_up(indices.shape[2], splits * TILE)
        indices = pad_to(indices, len(indices), 1, slots, fill=-1).reshape(len(indices), splits, -1)
    ranges = tuple(split_range(bounds, splits) for bounds in selection.ranges)
    # Splits meet at whole tiles, so they share the part of a tile before the range too.
    longest = [pl.cdiv(rows + TILE, splits * TILE) * TILE for rows in selection.longest_ranges]
    return Selection(indices, ranges, longest_ranges=tuple(longest))
