"""Documents, positions and visibility, from segment ids in original order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.base.checks import Shapes

PADDING, CONTINUES, RESTARTS = 0, 1, 2


class Coordinates(NamedTuple):
    """Where tokens stand in their documents.

    Attributes:
      document: int32 [B, T]. Counts a batch row's documents from 0; -1 on padding.
      position: int32 [B, T]. Counts a document's tokens from 0; 0 on padding.
    """

    document: jax.Array
    position: jax.Array


def coordinates_of(segment_ids: jax.Array) -> Coordinates:
    real = segment_ids != 0
    row = lax.broadcasted_iota(jnp.int32, segment_ids.shape, 1)
    starts = real & (segment_ids != jnp.pad(segment_ids[:, :-1], ((0, 0), (1, 0))))
    document = jnp.cumsum(starts, axis=1, dtype=jnp.int32) - 1
    position = row - lax.cummax(jnp.where(starts, row, 0), axis=1)
    return Coordinates(jnp.where(real, document, -1), jnp.where(real, position, 0))


def roles_of(segment_ids: jax.Array) -> jax.Array:
    """What each token does to a recurrent state. The first document continues the entering one."""
    document, position = coordinates_of(segment_ids)
    roles = jnp.where((document > 0) & (position == 0), RESTARTS, CONTINUES)
    return jnp.where(document < 0, PADDING, roles).astype(jnp.int32)


def ends_group(segment_ids: jax.Array, ratio: int) -> jax.Array:
    """Whether a token completes a group of `ratio`, counted from its document's start."""
    document, position = coordinates_of(segment_ids)
    return (document >= 0) & ((position + 1) % ratio == 0)


def visible_rows(segment_ids: jax.Array, ratio: int | None = None) -> tuple[jax.Array, jax.Array]:
    """Each token sees the key rows `[start, stop)`; padding sees none.

    A row stands for a token, padding included. With a `ratio` it stands for a group, and is seen
    from the group's last token on.
    """
    document, position = coordinates_of(segment_ids)
    if ratio is None:
        stop = lax.broadcasted_iota(jnp.int32, segment_ids.shape, 1) + jnp.ones_like(position)
    else:
        stop = jnp.cumsum(ends_group(segment_ids, ratio), axis=1, dtype=jnp.int32)
    return stop - jnp.where(document >= 0, (position + 1) // (ratio or 1), 0), stop


def causal_mask(queries: Coordinates, keys: Coordinates) -> jax.Array:
    """Which keys each query sees: those of its document, at its own position or before.

    Args:
      queries: Coordinates [B, T], from `token_coordinates`.
      keys: Coordinates [B, S] of the same batch rows, in any order and any subset.

    Returns:
      bool [B, T, S]. Padding neither sees nor is seen.
    """
    shapes = Shapes()
    for name, coordinates, pattern in ("queries", queries, "B T"), ("keys", keys, "B S"):
        if not isinstance(coordinates, tuple) or len(coordinates) != 2:
            raise ValueError(f"{name} must be Coordinates, got {type(coordinates).__name__}.")
        for field, array in zip(Coordinates._fields, coordinates, strict=True):
            shapes.check(f"{name}.{field}", array, pattern, "integer")
    document, position = (jnp.asarray(x)[:, :, None] for x in queries)
    key_document, key_position = (jnp.asarray(x)[:, None, :] for x in keys)
    return (document >= 0) & (document == key_document) & (key_position <= position)
