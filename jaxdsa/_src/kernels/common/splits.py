"""What the kernels of a decoding step share. One query cannot fill the GPU, so its keys are split.

The number of splits is fixed, and their bounds follow the keys that the query sees.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.tiles import LOWEST, TILE, sm_count
from jaxdsa._src.sequence.selection import Ranges


def split_count(queries: int, keys: int, blocks_per_sm: int) -> int:
    """No split is shorter than two tiles, if the query sees all `keys`."""
    return max(1, min(blocks_per_sm * sm_count() // queries, keys // (2 * TILE)))


def split_range(ranges: Ranges, splits: int, shortest: int = 0) -> Ranges:
    """[B, 1] to [B, splits], which meet at whole tiles.

    A split has fewer than `shortest` keys only if the later ones have none.
    """
    start, stop = ranges
    origin = start & -TILE
    length = jnp.maximum(pl.cdiv(stop - origin, splits * TILE), pl.cdiv(shortest, TILE) + 1) * TILE
    bounds = jnp.clip(origin + length * jnp.arange(splits + 1)[None], start, stop)
    return bounds[:, :-1], bounds[:, 1:]


def merge_splits(out: jax.Array, lse: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[B, splits, H, Dv] and [B, splits, H] to one split. Only the output counts `sinks` [B, H]."""
    top = lse.max(axis=1, keepdims=True, initial=LOWEST)
    weights = jnp.exp(lse - top)
    total = weights.sum(axis=1, keepdims=True)
    factor = jnp.where(total == 0, 0, 1 / (total + jnp.exp(sinks[:, None] - top)))
    merged = (out * weights[..., None]).sum(axis=1, keepdims=True) * factor[..., None]
    return merged.astype(out.dtype), top + jnp.log(total)
