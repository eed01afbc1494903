"""`LossBackend` on Hopper: padding, scaling for 16 bits, and launches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.kernels.common.generation import beyond_limits
from jaxdsa._src.kernels.common.launch import fold_and_pad, launches_kernels, round_up, unfold
from jaxdsa._src.kernels.sm90.indexer.loss_gradients import accumulate_index_gradients
from jaxdsa._src.kernels.sm90.indexer.loss_terms import MOST_BLOCK_HEADS, reduce_over_heads
from jaxdsa._src.kernels.sm90.indexer.topk_backend import WIDEST_INDEX_KEY
from jaxdsa._src.kernels.sm90.kv_tiles import tile_selection
from jaxdsa._src.kernels.sm90.scatter import Scatter, scatter_add_rows
from jaxdsa._src.kernels.sm90.sparse.backend import WIDEST_KEY
from jaxdsa._src.kernels.sm90.tiles import LOG2_E, LOWEST, TILE, across_columns
from jaxdsa._src.sequence.selection import Selection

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
