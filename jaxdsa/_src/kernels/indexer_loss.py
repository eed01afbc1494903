"""The three steps of the indexer's loss on the kernels, for listed keys.

Results per slot are [B, T, K], and arbitrary where a slot holds no key.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdsa._src.kernels.index_gradients import accumulate_index_gradients
from jaxdsa._src.kernels.launch import fold_and_pad, launches_kernels, round_up, unfold
from jaxdsa._src.kernels.row_sums import Sink, sum_into_rows
from jaxdsa._src.kernels.selection import tile_selection
from jaxdsa._src.kernels.slot_reduction import MOST_BLOCK_HEADS, reduce_over_heads
from jaxdsa._src.kernels.tiles import LOG2_E, LOWEST, TILE, across_columns
from jaxdsa._src.sequence.selection import Selection, fold_batch

_UPDATE_BYTES = 600_000_000  # What may wait at a time to be summed in order.
_NEGLIGIBLE = 1e-30


@launches_kernels
def log_targets(
    query: jax.Array, kv: jax.Array, selection: Selection, lse: jax.Array, *, scale: float
) -> jax.Array:
    """The log of each key's attention weights, summed over the heads."""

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
    """The gradients of `index_scores` for query, key and weights, in float32."""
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
    is_felt = sizes > _NEGLIGIBLE
    # Updates that wait to be summed are in 16 bits too.
    unit = jnp.where(is_felt, sizes, _NEGLIGIBLE).max() if repeatable else 1
    all_query, all_keys = fold_and_pad(query, heads, dim), fold_and_pad(key, dim)
    per_token = (
        all_weights / jnp.where(is_felt, sizes, 1)[:, None],
        d_scores.reshape(tiled.ids.shape),
        jnp.where(is_felt, sizes / unit, 1),
    )

    def launch(number: jax.Array, d_key: Sink) -> tuple[jax.Array, jax.Array]:
        inputs = all_query, all_keys, tiled, *per_token, number * at_once
        return accumulate_index_gradients(*inputs, d_key, num_tokens=at_once)

    d_key, own = sum_into_rows(all_keys, launch, -(-tokens // at_once), at_once * tiles, repeatable)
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
