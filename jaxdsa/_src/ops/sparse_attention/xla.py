"""`SparseAttentionBackend` in plain XLA, a block of queries at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import fold_batch, wide_type
from jaxdsa._src.ops.blocks import Window, product, scan_queries
from jaxdsa._src.ops.sparse_mla.merge import Partial
from jaxdsa._src.ops.sparse_mla.xla import masked_logits
from jaxdsa._src.sequence.blocks import HeadLists
from jaxdsa._src.sequence.selection import Selection


def declines(dtype: DTypeLike, *, key_dim: int, value_dim: int, group: int) -> None:
    """The XLA path takes every type and size."""


def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    selection: Selection,
    sinks: jax.Array,
    *,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    def block(_: None, inputs: Any) -> tuple[None, Partial]:
        window, (keys, values), (queries,) = _by_key_head(key, value, *inputs)
        found = Partial.of(masked_logits(queries, keys, window, scale), values, "nhk,nkd->nhd")
        return None, jax.tree.map(lambda x: x.reshape(-1, query.shape[2], *x.shape[2:]), found)

    _, found = _scan(block, None, key, value, selection, query)
    found = jax.tree.map(lambda x: x.reshape(*query.shape[:2], *x.shape[1:]), found)
    return found.with_sinks(sinks[:, None]).astype(query.dtype), found.lse


def backward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    selection: Selection,
    d_out: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    *,
    scale: float,
    repeatable: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def block(sums: Any, inputs: Any) -> tuple[Any, jax.Array]:
        window, (keys, values), (queries, d_out, lse, delta) = _by_key_head(key, value, *inputs)
        p = jnp.exp(masked_logits(queries, keys, window, scale) - lse[..., None])
        ds = scale * p * (product("nhd,nkd->nhk", d_out, values) - delta[..., None])
        terms = product("nhk,nhd->nkd", ds, queries), product("nhk,nhd->nkd", p, d_out)
        sums = [window.add_to(*pair, repeatable) for pair in zip(sums, terms, strict=True)]
        return sums, product("nhk,nkd->nhd", ds, keys).astype(query.dtype).reshape(inputs[1].shape)

    zeros = [jnp.zeros_like(lax.collapse(x, 0, 3), wide_type(x.dtype)) for x in (key, value)]
    given = query, d_out, jnp.where(lse == -jnp.inf, jnp.inf, lse), delta
    (d_key, d_value), d_query = _scan(block, zeros, key, value, selection, *given)
    return d_query.reshape(query.shape), d_key.reshape(key.shape), d_value.reshape(value.shape)


def _scan(block: Any, state: Any, key: Any, value: Any, selection: Selection, *arrays: Any) -> Any:
    lists, (key_heads, dim) = HeadLists.of(selection, key), key.shape[2:]
    size = lists.slots * (8 * key_heads * (dim + value.shape[3]) + 16 * arrays[0].shape[2])
    return scan_queries(block, state, (lists, *map(fold_batch, arrays)), size)


def _by_key_head(key: jax.Array, value: jax.Array, lists: HeadLists, *arrays: Any) -> Any:
    """Each key head of each query becomes a query, with its group for heads."""
    window = Window(fold_batch(lists.rows(key.shape[2])), None)
    gathered = [window.gather(lax.collapse(x, 0, 3)) for x in (key, value)]
    return window, gathered, [x.reshape(len(window.ids), -1, *x.shape[2:]) for x in arrays]
