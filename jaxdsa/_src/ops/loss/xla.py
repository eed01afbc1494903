"""`LossBackend` in plain XLA, a block of queries at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import fold_batch, wide_type
from jaxdsa._src.ops.attention.xla import query_bytes
from jaxdsa._src.ops.blocks import Window, fold_windows, product, scan_queries
from jaxdsa._src.sequence.selection import Selection


def declines(dtype: Any, *, key_dim: int, index_dim: int) -> None:
    """It takes every type and size."""


def log_targets(
    query: jax.Array, kv: jax.Array, selection: Selection, lse: jax.Array, *, scale: float
) -> jax.Array:
    def over_heads(products: jax.Array, lse: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(scale * products - lse, axis=1)

    return _per_slot(over_heads, query, kv, selection, lse)


def index_scores(
    query: jax.Array, key: jax.Array, selection: Selection, weights: jax.Array
) -> jax.Array:
    def over_heads(products: jax.Array, weights: jax.Array) -> jax.Array:
        return (jax.nn.relu(products) * weights).sum(axis=1)

    return _per_slot(over_heads, query, key, selection, weights)


def index_gradients(
    query: jax.Array,
    key: jax.Array,
    selection: Selection,
    weights: jax.Array,
    d_scores: jax.Array,
    *,
    repeatable: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    rows, wide = fold_batch(key), wide_type(key.dtype)

    def block(d_rows: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        selection, (query, weights, d_scores) = inputs

        def visit(sums: Any, window: Window) -> Any:
            keys = window.gather(rows)
            products = product("nge,nke->ngk", query, keys)
            active, d_score = window.valid[:, None] & (products > 0), window.read(d_scores)[:, None]
            d_products = jnp.where(active, d_score * weights[..., None], 0)
            # A mean over many tokens makes these too small for float16.
            size = jnp.abs(d_products).max(axis=(1, 2), keepdims=True)
            d_products /= jnp.where(size > 0, size, 1)
            return (
                window.add_to(
                    sums[0], size * product("ngk,nge->nke", d_products, query), repeatable
                ),
                sums[1] + size * product("ngk,nke->nge", d_products, keys),
                sums[2] + jnp.where(active, d_score * products, 0).sum(axis=2),
            )

        start = d_rows, jnp.zeros_like(query, wide), jnp.zeros_like(weights)
        d_rows, *own = fold_windows(visit, start, selection)
        return d_rows, own

    per_token = jax.tree.map(fold_batch, (query, weights.astype(wide), d_scores))
    d_rows, (d_query, d_weights) = scan_queries(
        block,
        jnp.zeros_like(rows, wide),
        (selection.folded(key.shape[1]), per_token),
        query_bytes(query, selection),
    )
    return d_query.reshape(query.shape), d_rows.reshape(key.shape), d_weights.reshape(weights.shape)


def _per_slot(
    over_heads: Callable[[jax.Array, jax.Array], jax.Array],
    query: jax.Array,
    key: jax.Array,
    selection: Selection,
    per_head: jax.Array,
) -> jax.Array:
    rows, wide = fold_batch(key), wide_type(key.dtype)

    def block(_: None, inputs: Any) -> tuple[None, jax.Array]:
        selection, query, per_head = inputs

        def visit(result: jax.Array, window: Window) -> jax.Array:
            products = product("nhd,nkd->nhk", query, window.gather(rows))
            return window.write(result, over_heads(products, per_head.astype(wide)[..., None]))

        return None, fold_windows(visit, jnp.zeros_like(selection.indices, wide), selection)

    inputs = selection.folded(key.shape[1]), fold_batch(query), fold_batch(per_head)
    _, result = scan_queries(block, None, inputs, query_bytes(query, selection))
    return result.reshape(*query.shape[:2], -1)
