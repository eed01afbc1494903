"""`causal_attention` in plain XLA: each block of queries over the tiles of keys that it sees."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.contracts.elementwise import ElementwiseBackend
from jaxdsa._src.ops.blocks import fold_tiles, product, scan_queries
from jaxdsa._src.ops.elementwise import xla as elementwise_xla
from jaxdsa._src.ops.sparse_mla.merge import Partial
from jaxdsa._src.sequence import bits
from jaxdsa._src.sequence.selection import Ranges, as_mask

_TILE = 1024
elementwise: ElementwiseBackend = elementwise_xla


def declines(dtype: DTypeLike, *, key_dim: int, value_dim: int) -> None:
    """The XLA path takes every type and size."""


def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    ranges: Ranges,
    sinks: jax.Array,
    mask: jax.Array | None = None,
    *,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    def over_tile(first: jax.Array, query: jax.Array, key: Any, value: Any, *seen: Any) -> Partial:
        keys, values = _tiles(first, key, value)
        logits = _masked_logits(query, keys, first, scale, *seen)
        return Partial.of(logits, values, "nkgs,skd->nkgd")

    def fold(part: Any, query: jax.Array, key: Any, value: Any, seen: Any, sinks: Any) -> Any:
        def visit(so_far: Partial, first: jax.Array, ranges: Ranges) -> Partial:
            return so_far.merge(part(first, query, key, value, ranges, seen[1]))

        nothing, keys = Partial.empty(query, value.shape[-1]), key.shape[-3]
        whole = fold_tiles(visit, nothing, seen[0], keys, min(_TILE, keys))
        return whole.with_sinks(sinks).astype(query.dtype), whole.lse

    def row(query: jax.Array, key: jax.Array, value: jax.Array, seen: Any, sinks: Any) -> Any:
        def block(_: None, inputs: Any) -> tuple[None, tuple[jax.Array, jax.Array]]:
            return None, fold(over_tile, inputs[0], key, value, inputs[1], sinks)

        return scan_queries(block, None, (query, seen), _query_bytes(query))[1]

    given = _by_group(query, key), key, value, (ranges, mask), _by_group(sinks[:, None], key)
    if query.shape[1] == 1:  # A decoding step: to go row by row would copy the whole cache.
        out, lse = fold(jax.vmap(over_tile, (None, 0, 0, 0, 0, 0)), *given)
    else:
        out, lse = _each_row(row, *given)
    return lax.collapse(out, 2, 4), lax.collapse(lse, 2, 4)


def backward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    ranges: Ranges,
    d_out: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    mask: jax.Array | None = None,
    *,
    scale: float,
    repeatable: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    wide = wide_type(query.dtype)

    def row(key: jax.Array, value: jax.Array, seen: Any, per_query: Any) -> Any:
        def block(d_rows: Any, inputs: Any) -> tuple[Any, jax.Array]:
            (ranges, mask), (query, d_out, lse, delta) = inputs

            def visit(sums: Any, first: jax.Array, ranges: Ranges) -> Any:
                keys, values = _tiles(first, key, value)
                p = jnp.exp(
                    _masked_logits(query, keys, first, scale, ranges, mask) - lse[..., None]
                )
                ds = scale * p * (product("nkgd,skd->nkgs", d_out, values) - delta[..., None])
                terms = product("nkgs,nkgd->skd", ds, query), product("nkgs,nkgd->skd", p, d_out)
                d_rows = tuple(
                    lax.dynamic_update_slice_in_dim(total, old + term, first, 0)
                    for total, old, term in zip(
                        sums[0], _tiles(first, *sums[0]), terms, strict=True
                    )
                )
                return d_rows, sums[1] + product("nkgs,skd->nkgd", ds, keys)

            start = d_rows, jnp.zeros_like(query, wide)
            d_rows, d_query = fold_tiles(visit, start, ranges, len(key), min(_TILE, len(key)))
            return d_rows, d_query.astype(query.dtype)

        zeros = jnp.zeros_like(key, wide), jnp.zeros_like(value, wide)
        return scan_queries(block, zeros, (seen, per_query), _query_bytes(per_query[0]))

    lse = jnp.where(lse == -jnp.inf, jnp.inf, lse)
    per_query = [_by_group(x, key) for x in (query, d_out, lse, delta)]
    (d_key, d_value), d_query = _each_row(row, key, value, (ranges, mask), per_query)
    return d_query.reshape(query.shape), d_key, d_value


def _each_row(function: Callable[..., Any], *arrays: Any) -> Any:
    """A loop over the batch. Under `vmap`, every row would take as many steps as the longest."""
    return lax.map(lambda row: function(*row), arrays)


def _by_group(x: jax.Array, key: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:2], key.shape[2], -1, *x.shape[3:])


def _tiles(first: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    return [lax.dynamic_slice_in_dim(x, first, min(_TILE, len(x))) for x in arrays]


def _masked_logits(
    query: jax.Array, keys: jax.Array, first: jax.Array, scale: float, ranges: Ranges, mask: Any
) -> jax.Array:
    seen = as_mask(ranges, len(keys))
    if mask is not None:
        seen &= bits.unpack(mask, first + jnp.arange(len(keys)))
    return jnp.where(seen[:, None, None], scale * product("nkgd,skd->nkgs", query, keys), -jnp.inf)


def _query_bytes(query: jax.Array) -> int:
    """About the bytes that one query needs at once, which are a few sets of logits."""
    return 16 * _TILE * query.shape[1] * query.shape[2]
