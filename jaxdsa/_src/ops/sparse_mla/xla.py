"""`SparseMlaBackend` in plain XLA, a block of queries at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import d_out_dot_out, fold_batch, wide_type
from jaxdsa._src.ops.blocks import Window, fold_windows, product, scan_queries, window_width
from jaxdsa._src.ops.sparse_mla.merge import Partial
from jaxdsa._src.sequence.rope import rotate_last
from jaxdsa._src.sequence.selection import Selection


def declines(dtype: DTypeLike, *, key_dim: int, value_dim: int, rotates: bool) -> None:
    """The XLA path takes every type and size."""


def forward(
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    sinks: jax.Array,
    inverse_angles: jax.Array | None,
    *,
    scale: float,
    value_dim: int,
) -> tuple[jax.Array, jax.Array]:
    rows = fold_batch(kv)

    def block(_: None, inputs: Any) -> tuple[None, tuple[jax.Array, jax.Array]]:
        query, selection, sinks, angles = inputs

        def visit(so_far: Partial, window: Window) -> Partial:
            keys = window.gather(rows)
            logits = masked_logits(query, keys, window, scale)
            return so_far.merge(Partial.of(logits, keys[..., :value_dim], "nhk,nkd->nhd"))

        whole = fold_windows(visit, Partial.empty(query, value_dim), selection)
        return None, (rotate_last(whole.with_sinks(sinks), angles).astype(query.dtype), whole.lse)

    sinks = jnp.repeat(sinks, query.shape[1], axis=0)
    angles = None if inverse_angles is None else -fold_batch(inverse_angles)
    inputs = fold_batch(query), selection.folded(kv.shape[1]), sinks, angles
    _, (out, lse) = scan_queries(block, None, inputs, query_bytes(query, selection))
    return out.reshape(*query.shape[:3], value_dim), lse.reshape(query.shape[:3])


def forward_with_targets(
    query: jax.Array, kv: jax.Array, indices: jax.Array, *, scale: float, value_dim: int
) -> tuple[jax.Array, jax.Array, None]:
    no_sinks = jnp.full_like(query[:, 0, :, 0], -jnp.inf, wide_type(query.dtype))
    given = query, kv, Selection(indices), no_sinks, None
    return *forward(*given, scale=scale, value_dim=value_dim), None


def backward(
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    d_out: jax.Array,
    out: jax.Array | None,
    lse: jax.Array,
    delta: jax.Array,
    inverse_angles: jax.Array | None,
    *,
    scale: float,
    repeatable: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    from_out = jnp.zeros_like(delta) if out is None else d_out_dot_out(d_out, out)
    rows, wide, value_dim = fold_batch(kv), wide_type(kv.dtype), d_out.shape[-1]

    def block(d_rows: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        selection, (query, d_out, lse, delta, angles) = inputs
        d_out = rotate_last(d_out, angles)
        # One product gives a row's gradient as a key and as a value.
        as_wide_as_keys = jnp.pad(d_out, ((0, 0), (0, 0), (0, query.shape[-1] - value_dim)))
        both_roles = jnp.concatenate([query, as_wide_as_keys], axis=1)

        def visit(sums: tuple[jax.Array, jax.Array], window: Window) -> tuple[jax.Array, jax.Array]:
            keys = window.gather(rows)
            weights = jnp.exp(masked_logits(query, keys, window, scale) - lse[..., None])
            centred = product("nhd,nkd->nhk", d_out, keys[..., :value_dim]) - delta[..., None]
            d_logits = jnp.where(window.valid[:, None], scale * weights * centred, 0)
            d_keys = product("nhk,nhd->nkd", jnp.concatenate([d_logits, weights], 1), both_roles)
            d_query = product("nhk,nkd->nhd", d_logits, keys)
            return window.add_to(sums[0], d_keys, repeatable), sums[1] + d_query

        d_rows, d_query = fold_windows(visit, (d_rows, jnp.zeros_like(query, wide)), selection)
        return d_rows, d_query.astype(query.dtype)

    per_token = jax.tree.map(fold_batch, (query, d_out, lse, delta + from_out, inverse_angles))
    inputs = selection.folded(kv.shape[1]), per_token
    d_rows, d_query = scan_queries(
        block, jnp.zeros_like(rows, wide), inputs, query_bytes(query, selection)
    )
    return d_query.reshape(query.shape), d_rows.reshape(kv.shape), from_out


def masked_logits(query: jax.Array, keys: jax.Array, window: Window, scale: float) -> jax.Array:
    return jnp.where(window.valid[:, None], scale * product("nhd,nkd->nhk", query, keys), -jnp.inf)


def query_bytes(query: jax.Array, selection: Selection) -> int:
    """About what one query holds at once: its keys, their gradients, and a few sets of logits."""
    heads, dim = query.shape[2:]
    return window_width(selection) * (8 * dim + 16 * heads)
