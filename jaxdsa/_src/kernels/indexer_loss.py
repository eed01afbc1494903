"""The three steps of the indexer's loss on the kernels, for listed keys.

Results per slot are [B, T, K], and arbitrary where a slot holds no key.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdsa._src.kernels import ptx
from jaxdsa._src.kernels.index_gradients import accumulate_index_gradients
from jaxdsa._src.kernels.launch import fold_and_pad, launches_kernels, round_up, unfold
from jaxdsa._src.kernels.selection import tile_selection
from jaxdsa._src.kernels.slot_reduction import MOST_BLOCK_HEADS, reduce_over_heads
from jaxdsa._src.kernels.tiles import LOG2_E, LOWEST, TILE, across_columns
from jaxdsa._src.sequence.selection import Selection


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
    query: jax.Array, key: jax.Array, selection: Selection, weights: jax.Array, d_scores: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of `index_scores` for query, key and weights, in float32."""
    heads, dim = (round_up(size, TILE) for size in query.shape[2:])
    tiled = tile_selection(selection, key.shape[1])
    all_weights = fold_and_pad(weights.astype(jnp.float32), heads)
    d_scores = fold_and_pad(d_scores, tiled.ids[0].size)
    sizes = jnp.abs(d_scores).max(axis=1) * jnp.abs(all_weights).max(axis=1)
    sizes = jnp.where(sizes > 1e-30, sizes, 1)
    key_sums = jax.new_ref(ptx.new_row_sums(key.shape[0] * key.shape[1], dim))
    d_query, d_weights = accumulate_index_gradients(
        fold_and_pad(query, heads, dim),
        fold_and_pad(key, dim),
        tiled,
        all_weights / sizes[:, None],
        d_scores.reshape(tiled.ids.shape),
        sizes,
        key_sums,
    )
    d_key = unfold(ptx.read_row_sums(jax.freeze(key_sums)), key.shape)
    return unfold(d_query, query.shape), d_key, unfold(d_weights, weights.shape)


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
