"""`indexer_loss` in plain XLA: lists a block of queries at a time, and patches head by head."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import fold_batch, wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.ops.blocks import Window, fold_windows, product, scan_queries
from jaxdsa._src.ops.sparse_mla.xla import query_bytes
from jaxdsa._src.sequence.selection import Ranges, Selection


def declines(dtype: DTypeLike, *, key_dim: int, index_dim: int) -> None:
    """The XLA path takes every type and size."""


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


def patch_log_targets(
    query: jax.Array,
    key: jax.Array,
    ranges: Ranges,
    lse: jax.Array,
    mask: jax.Array | None = None,
    *,
    scale: float,
) -> jax.Array:
    def add(total: jax.Array, products: jax.Array, lse: jax.Array) -> jax.Array:
        return jnp.logaddexp(total, scale * products - lse)

    return _over_heads(add, -jnp.inf, query, key, lse)


def patch_scores(query: jax.Array, key: jax.Array, ranges: Ranges, weights: jax.Array) -> jax.Array:
    def add(total: jax.Array, products: jax.Array, weights: jax.Array) -> jax.Array:
        return total + jax.nn.relu(products) * weights

    return _over_heads(add, 0, query, key[:, :, None], weights)


def patch_gradients(
    query: jax.Array, key: jax.Array, ranges: Ranges, weights: jax.Array, d_scores: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def head(d_key: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        query, weights = inputs
        products = product("bte,bse->bts", query, key)
        active = jnp.where(products > 0, d_scores, 0)
        d_products = active * weights[..., None]
        # A mean over many tokens makes these too small for float16.
        by_query, by_key = (jnp.abs(d_products).max(axis, keepdims=True) for axis in (2, 1))
        by_query, by_key = (jnp.where(size > 0, size, 1) for size in (by_query, by_key))
        d_key += by_key.mT * product("bts,bte->bse", d_products / by_key, query)
        d_query = by_query * product("bts,bse->bte", d_products / by_query, key)
        return d_key, (d_query, (active * products).sum(axis=2))

    by_head = jnp.moveaxis(query, 2, 0), jnp.moveaxis(weights.astype(d_scores.dtype), 2, 0)
    d_key, own = lax.scan(
        head, varying_like(jnp.zeros_like(key, d_scores.dtype), d_scores), by_head
    )
    d_query, d_weights = (jnp.moveaxis(x, 0, 2) for x in own)
    return d_query, d_key, d_weights


def _over_heads(
    add: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    nothing: float,
    query: jax.Array,
    key: jax.Array,
    per_head: jax.Array,
) -> jax.Array:
    (batch, tokens, heads, _), wide = query.shape, wide_type(key.dtype)

    def step(head: jax.Array, total: jax.Array) -> jax.Array:
        products = product("btd,bsd->bts", query[:, :, head], key[:, :, head // group])
        return add(total, products, per_head[:, :, head, None].astype(wide))

    group, start = heads // key.shape[2], jnp.full((batch, tokens, key.shape[1]), nothing, wide)
    return lax.fori_loop(0, heads, step, varying_like(start, query, key, per_head))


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
