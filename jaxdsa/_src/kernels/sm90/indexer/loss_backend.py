"""`IndexerLossBackend` on Hopper: padding, scaling for 16 bits, and launches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.kernels.common.dense.schedule import transposed_ranges
from jaxdsa._src.kernels.common.family import beyond_limits
from jaxdsa._src.kernels.common.kv_tiles import tile_selection
from jaxdsa._src.kernels.common.launch import (
    fold_and_pad,
    launches_kernels,
    pad_to,
    round_up,
    unfold,
)
from jaxdsa._src.kernels.common.scatter import Scatter
from jaxdsa._src.kernels.common.sparse.limits import WIDEST_KEY
from jaxdsa._src.kernels.common.tiles import BLOCK, LOG2_E, LOWEST, TILE, across_columns
from jaxdsa._src.kernels.sm90.dense import backend as dense
from jaxdsa._src.kernels.sm90.dense.head_sums import PATCH_KEYS, sum_over_heads
from jaxdsa._src.kernels.sm90.dense.relu_gradients import through_relu
from jaxdsa._src.kernels.sm90.indexer.loss_gradients import accumulate_index_gradients
from jaxdsa._src.kernels.sm90.indexer.loss_terms import MOST_BLOCK_HEADS, reduce_over_heads
from jaxdsa._src.kernels.sm90.indexer.topk_backend import WIDEST_INDEX_KEY
from jaxdsa._src.kernels.sm90.scatter import scatter_add_rows
from jaxdsa._src.sequence.selection import Ranges, Selection, as_mask

_UPDATE_BYTES = 600_000_000  # Room for the dK tiles of one launch, with repeatable sums.
_NEGLIGIBLE = 1e-30


def declines(dtype: Any, *, key_dim: int, index_dim: int) -> str | None:
    return beyond_limits(dtype, key=(key_dim, WIDEST_KEY), index=(index_dim, WIDEST_INDEX_KEY))


@launches_kernels
def log_targets(
    query: jax.Array, kv: jax.Array, selection: Selection, lse: jax.Array, *, scale: float
) -> jax.Array:
    def over_heads(products: jax.Array, log2_sums: jax.Array) -> jax.Array:
        logs = products * (scale * LOG2_E) - log2_sums
        top = jnp.maximum(logs.max(axis=1), LOWEST)
        return top / LOG2_E + jnp.log(
            jnp.exp2(logs - across_columns(top, logs.shape[1])).sum(axis=1)
        )

    groups = _per_slot(over_heads, query, kv, selection, lse * LOG2_E, padded_head=jnp.inf)
    return groups[0] if len(groups) == 1 else jax.nn.logsumexp(groups, axis=0)


@launches_kernels
def index_scores(
    query: jax.Array, key: jax.Array, selection: Selection, weights: jax.Array
) -> jax.Array:
    def over_heads(products: jax.Array, weights: jax.Array) -> jax.Array:
        return (jnp.maximum(products, 0.0) * weights).sum(axis=1)

    return _per_slot(over_heads, query, key, selection, weights, padded_head=0).sum(axis=0)


@launches_kernels
def index_gradients(
    query: jax.Array,
    key: jax.Array,
    selection: Selection,
    weights: jax.Array,
    d_scores: jax.Array,
    *,
    repeatable: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    heads, dim = (round_up(size, TILE) for size in query.shape[2:])
    tokens, tiled = query.shape[0] * query.shape[1], tile_selection(selection, key.shape[1])
    tiles = heads // TILE * tiled.ids.shape[1]
    launches = (
        min(tokens, -(-tokens * tiles * TILE * 2 * dim // _UPDATE_BYTES)) if repeatable else 1
    )
    at_once = -(-tokens // launches)
    all_weights = fold_and_pad(weights.astype(jnp.float32), heads)
    d_scores = fold_and_pad(d_scores, tiled.ids[0].size)
    sizes = jnp.abs(d_scores).max(axis=1) * jnp.abs(all_weights).max(axis=1)
    matters = sizes > _NEGLIGIBLE
    # Repeatable sums store dK in 16 bits, so it is scaled into float16's range too.
    unit = jnp.where(matters, sizes, _NEGLIGIBLE).max() if repeatable else 1
    all_query, all_keys = fold_and_pad(query, heads, dim), fold_and_pad(key, dim)
    per_token = (
        all_weights / jnp.where(matters, sizes, 1)[:, None],
        d_scores.reshape(tiled.ids.shape),
        jnp.where(matters, sizes / unit, 1),
    )

    def launch(number: jax.Array, d_key: Scatter) -> tuple[jax.Array, jax.Array]:
        inputs = all_query, all_keys, tiled, *per_token, number * at_once
        return accumulate_index_gradients(*inputs, d_key, num_tokens=at_once)

    d_key, own = scatter_add_rows(
        all_keys, launch, -(-tokens // at_once), at_once * tiles, repeatable
    )
    d_query, d_weights = map(fold_batch, own)
    return (
        unfold(d_query, query.shape) * unit,
        unfold(d_key, key.shape) * unit,
        unfold(d_weights, weights.shape),
    )


@launches_kernels
def patch_log_targets(
    query: jax.Array,
    key: jax.Array,
    ranges: Ranges,
    lse: jax.Array,
    mask: jax.Array | None = None,
    *,
    scale: float,
) -> jax.Array:
    if key.shape[3] <= dense.WIDEST_HEAD:
        return _per_pair(query, key, ranges, lse * LOG2_E, scale, mask)
    rows = jnp.arange(key.shape[1])[None, None]
    listed = Selection(jnp.where(as_mask(ranges, key.shape[1]), rows, -1))
    queries, lses = (jnp.split(x, key.shape[2], axis=2) for x in (query, lse))
    groups = zip(queries, jnp.unstack(key, axis=2), lses, strict=True)
    terms = (log_targets(query, kv, listed, lse, scale=scale) for query, kv, lse in groups)
    return functools.reduce(jnp.logaddexp, terms)


@launches_kernels
def patch_scores(query: jax.Array, key: jax.Array, ranges: Ranges, weights: jax.Array) -> jax.Array:
    return _per_pair(query, key[:, :, None], ranges, weights, None, None)


@launches_kernels
def patch_gradients(
    query: jax.Array, key: jax.Array, ranges: Ranges, weights: jax.Array, d_scores: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    (batch, tokens, heads, dim), keys = query.shape, key.shape[1]
    # A mean over many tokens makes the gradients too small for float16, so they are scaled to 1.
    sizes = jnp.maximum(jnp.abs(d_scores).max(axis=2, keepdims=True), _NEGLIGIBLE)
    weights = weights.astype(jnp.float32) * sizes
    unit = jnp.maximum(jnp.abs(weights).max(axis=(1, 2), keepdims=True), _NEGLIGIBLE)
    padded = batch, round_up(tokens, BLOCK), round_up(keys, BLOCK)
    slopes = pad_to((d_scores / sizes).astype(query.dtype), *padded)
    queries, rows, ranges = (
        dense.fold(query),
        dense.fold(key[:, :, None]),
        dense.fold_ranges(ranges, keys),
    )

    unweighted = through_relu(queries, rows, None, fold_batch(slopes), ranges, heads)
    unweighted = dense.unfold(unweighted, query.shape)
    by_key = fold_batch(slopes.mT), transposed_ranges(ranges, len(rows))
    parts = dense.group_splits(heads, len(rows) // BLOCK)
    d_key = through_relu(rows, queries, dense.fold(weights / unit).T, *by_key, parts).sum(axis=1)
    return (
        unweighted * weights[..., None],
        dense.unfold(d_key, (batch, keys, dim)) * unit,
        (unweighted * query).sum(axis=3) * sizes,
    )


def _per_pair(
    query: jax.Array,
    key: jax.Array,
    ranges: Ranges,
    per_head: jax.Array,
    scale: float | None,
    mask: jax.Array | None,
) -> jax.Array:
    (batch, tokens), keys = query.shape[:2], key.shape[1]
    operands = dense.fold(query), dense.fold(key, PATCH_KEYS)
    ranges, per_head = dense.fold_ranges(ranges, keys, PATCH_KEYS), per_head.astype(jnp.float32)
    sums = sum_over_heads(
        *operands, ranges, dense.fold(per_head).T, batch, scale, dense.pad_mask(mask, PATCH_KEYS)
    )
    return dense.unfold(sums, (batch, tokens, keys))


def _per_slot(
    over_heads: Callable[[jax.Array, jax.Array], jax.Array],
    query: jax.Array,
    key: jax.Array,
    selection: Selection,
    per_head: jax.Array,
    *,
    padded_head: float,
) -> jax.Array:
    """[groups of heads, B, T, K]."""
    heads, dim = query.shape[2], round_up(query.shape[3], TILE)
    heads = round_up(heads, 32 if heads <= MOST_BLOCK_HEADS else MOST_BLOCK_HEADS)
    groups = reduce_over_heads(
        over_heads,
        fold_and_pad(query, heads, dim),
        fold_and_pad(key, dim),
        tile_selection(selection, key.shape[1]),
        fold_and_pad(per_head.astype(jnp.float32), heads, fill=padded_head),
    )
    slots = jnp.shape(selection.indices)[-1]  # type: ignore[arg-type]
    return groups.reshape(len(groups), *query.shape[:2], -1)[..., :slots]
