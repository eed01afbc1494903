"""`IndexerTopkBackend` in plain XLA: a running top-k over blocks of keys."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import fold_batch, wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.ops.blocks import product, scan_queries
from jaxdsa._src.sequence.selection import Selection, sort_rows

_KEY_BLOCK = 2048

Best = tuple[jax.Array, jax.Array]  # Scores and rows [B, T, topk], best first; row -1 is none.


def declines(dtype: DTypeLike, *, index_dim: int) -> None:
    """The XLA path takes every type and size."""


def nothing_selected(query: jax.Array, topk: int) -> Best:
    shape = *query.shape[:2], topk
    wide = jnp.float64 if query.dtype == jnp.float64 else jnp.float32
    return jnp.full_like(query, -jnp.inf, wide, shape), jnp.full_like(query, -1, jnp.int32, shape)


def select(
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    key_scales: jax.Array | None,
    slots: tuple[jax.Array, jax.Array],
    key_rows: jax.Array,
    best: Best | None,
    *,
    topk: int,
    keeps_scores: bool = False,
) -> Best:
    if query.dtype.itemsize == 1:  # Not every device multiplies in FP8, and widening is exact.
        # On a GPU, XLA would skip a rounding to FP8 that is widened at once.
        query = lax.optimization_barrier(query).astype(jnp.bfloat16)
    keys, rows, wide = fold_batch(key), fold_batch(key_rows), wide_type(query.dtype)
    size = math.prod(key.shape[2:-1])
    width = min(key.shape[1], max(_KEY_BLOCK // size, topk))

    def block(_: None, inputs: Any) -> tuple[None, Best]:
        query, weights, (start, stop) = inputs
        last = jnp.where(start < stop, stop, 0).max()
        first = jnp.where(start < stop, start, last).min()

        def step(number: jax.Array, best: Best) -> Best:
            begin = first + number * width
            slot = begin + jnp.arange(width, dtype=jnp.int32)
            tile = keys.at[slot].get(mode="clip").astype(query.dtype)
            products = product("nge,s...e->ngs...", query, tile)
            if key.ndim == 4:
                scores = products.max(axis=(1, 3))
            else:
                scores = (jax.nn.relu(products) * weights.astype(wide)[..., None]).sum(axis=1)
            if key_scales is not None:
                scores *= fold_batch(key_scales).at[slot].get(mode="clip")[None]
            visible = (slot[None] >= start[:, None]) & (slot[None] < stop[:, None])
            scores = jnp.where(visible, _ordered(scores), -jnp.inf)
            ids = jnp.where(visible, rows.at[slot].get(mode="clip")[None], -1)
            # Of equal scores `top_k` takes the earlier, which is the lower row.
            scores, place = lax.top_k(jnp.concatenate([best[0], scores], axis=1), topk)
            return scores, jnp.take_along_axis(jnp.concatenate([best[1], ids], 1), place, axis=1)

        empty = jax.tree.map(fold_batch, nothing_selected(query[None], topk))
        return None, lax.fori_loop(0, -((first - last) // width), step, varying_like(empty, inputs))

    (ranges,) = Selection(ranges=(slots,)).folded(key.shape[1]).ranges
    inputs = fold_batch(query), fold_batch(weights), ranges
    # A block over several batch rows would score all keys that lie between its own.
    _, found = scan_queries(
        block, None, inputs, 8 * width * size * query.shape[2], min(query.shape[1], 256)
    )
    scores, ids = (x.reshape(*query.shape[:2], topk) for x in found)
    if best is None:
        return scores, ids
    both = -jnp.concatenate([best[0], scores], axis=-1), jnp.concatenate([best[1], ids], axis=-1)
    negated, ids = lax.sort(both, num_keys=2, is_stable=False)
    return -negated[..., :topk], ids[..., :topk]


def ascending_rows(best: Best, *, topk: int, merged: bool) -> jax.Array:
    del topk, merged
    return sort_rows(best[1])


def ascending_scores(best: Best) -> jax.Array:
    return lax.sort_key_val(best[1].astype(jnp.uint32), best[0], is_stable=False)[1]


def _ordered(scores: jax.Array) -> jax.Array:
    """Both zeros tie, and a visible NaN or -inf still beats an invisible key."""
    lowest = jnp.finfo(scores.dtype).min
    return jnp.where(scores == 0, 0, jnp.where(scores > lowest, scores, lowest))
