"""A query's selected rows, as the kernels walk them: in tiles of 64 slots."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.kernels.compat import Ref
from jaxdsa._src.kernels.tiles import TILE, load_small


class Selection(NamedTuple):
    """For N queries, with the batch folded into both queries and rows."""

    ids: jax.Array  # [N, tiles, 64] rows, -1 for none.
    span: jax.Array  # [N, 2]: the first tile that holds a row, and the tiles up to the last.


def tile_selection(indices: jax.Array, num_rows: int) -> Selection:
    """From `indices` [B, T, K] into `num_rows` rows per batch entry."""
    batch, tokens, slots = indices.shape
    first_row = num_rows * jnp.arange(batch, dtype=jnp.int32)[:, None, None]
    ids = jnp.where((indices >= 0) & (indices < num_rows), indices + first_row, -1)
    ids = jnp.pad(ids, ((0, 0), (0, 0), (0, -slots % TILE)), constant_values=-1)
    ids = ids.reshape(batch * tokens, -1, TILE)
    used, tile = (ids >= 0).any(axis=2), jnp.arange(ids.shape[1], dtype=jnp.int32)[None]
    stop = jnp.where(used, tile + 1, 0).max(axis=1)
    first = jnp.where(used, tile, stop[:, None]).min(axis=1)
    return Selection(ids, jnp.stack([first, stop - first], axis=1))


@dataclasses.dataclass(frozen=True)
class TileWalk:
    """Inside a kernel, the tiles of one query. Steps count from 0 up to `steps`."""

    ids: Ref
    first: jax.Array
    steps: jax.Array

    @classmethod
    def of(cls, ids: Ref, span: Ref, token: jax.Array) -> "TileWalk":
        return cls(ids.at[token], span[token, 0], span[token, 1])

    def load(self, step: Any, layout: Any, slots: Any = slice(None)) -> jax.Array:
        """The ids of a step. Past the last step they are valid but arbitrary, for prefetching."""
        tile = jnp.minimum(self.first + step, self.ids.shape[0] - 1)
        return load_small(self.ids.at[tile, slots], layout)

    def only_real(self, step: Any, ids: jax.Array) -> jax.Array:
        """All -1 past the last step, so that a gather needs no branch around it."""
        return ids | jnp.where(step < self.steps, 0, -1)


def mask_bias(ids: jax.Array) -> jax.Array:
    """What a logit starts from: -inf where a slot holds no row."""
    return jnp.where(ids >= 0, jnp.float32(0), jnp.float32(-jnp.inf))
