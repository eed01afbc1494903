"""Dense and sparse attention and the indexer as their formulas, with ordinary autodiff.

These hold whole `[T, K, D]` and `[T, S]` arrays, so they suit small inputs. They compute in
float32, or in float64 if given it, and share no code with the fast paths.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

_einsum = functools.partial(jnp.einsum, precision="highest")


def causal_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    scale: float | None = None,
    segment_ids: jax.Array | None = None,
    window: int | None = None,
    sinks: jax.Array | None = None,
    return_lse: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The reference for `jaxdsa.causal_attention`."""
    batch, tokens = query.shape[:2]
    sees = _visible(segment_ids, (batch, tokens), tokens, 1)
    if window is not None:
        sees &= ~jnp.tri(tokens, k=-min(window, tokens), dtype=bool)[None]
    out, lse = _attend(query, key, value, sees[:, :, None], scale, sinks)
    return (out, lse) if return_lse else out


def sparse_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    indices: jax.Array,
    *,
    block_size: int = 1,
    tail: bool = False,
    scale: float | None = None,
    segment_ids: jax.Array | None = None,
    sinks: jax.Array | None = None,
    return_lse: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The reference for `jaxdsa.sparse_attention`."""
    batch, tokens = query.shape[:2]
    sees = _visible(segment_ids, (batch, tokens), tokens, 1)
    count = sees.sum(axis=-1)  # One more than a token's position.
    block = jnp.arange(tokens)[None]
    if block_size > 1:
        ends = (count > 0) & (count % block_size == 0)
        block = jnp.cumsum(ends, axis=1) - ends
    ended = count[:, None] <= (count - count % block_size)[..., None]
    lists = indices.reshape(batch, tokens, -1, indices.shape[-1])
    named = (lists[..., None] == block[:, None, None, None]).sum(axis=3)
    counts = sees[:, :, None] * jnp.where(ended[:, :, None], named, int(tail))
    out, lse = _attend(query, key, value, counts, scale, sinks)
    return (out, lse) if return_lse else out


def _attend(
    query: jax.Array, key: jax.Array, value: jax.Array, counts: jax.Array, scale: Any, sinks: Any
) -> tuple[jax.Array, jax.Array]:
    """`counts` [B, T, 1 or Hk, S]: how often a query attends to a row."""
    (heads, dim), dtype = query.shape[2:], query.dtype
    key, value, counts = (x.repeat(heads // x.shape[2], axis=2) for x in (key, value, counts))
    has_keys, is_seen = counts.any(axis=3)[..., None], counts.any(axis=1).mT[..., None]
    key, value = (jnp.where(is_seen, _widen(x), 0) for x in (key, value))
    logits = _einsum("bthd,bshd->bths", jnp.where(has_keys, _widen(query), 0), key)
    logits = (scale or dim**-0.5) * logits + jnp.log(counts.astype(logits.dtype))
    weights, lse = _softmax_with_sinks(jnp.where(counts > 0, logits, -jnp.inf), sinks)
    return jnp.where(has_keys, _einsum("bths,bshd->bthd", weights, value), 0).astype(dtype), lse


def sparse_mla(
    query: jax.Array,
    kv: jax.Array,
    indices: jax.Array,
    *,
    scale: float,
    value_dim: int | None = None,
    sinks: jax.Array | None = None,
    inverse_rope: tuple[jax.Array, jax.Array] | None = None,
    return_lse: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The reference for `jaxdsa.sparse_mla`."""
    keys, valid = _gather(_widen(kv), indices)
    has_keys = valid.any(axis=-1)[..., None, None]
    logits = scale * _einsum("bthd,btkd->bthk", jnp.where(has_keys, _widen(query), 0), keys)
    weights, lse = _softmax_with_sinks(jnp.where(valid[:, :, None], logits, -jnp.inf), sinks)
    out = _einsum("bthk,btkd->bthd", weights, keys[..., :value_dim])
    if inverse_rope is not None:
        out = _turn_back(out, *inverse_rope)
    out = jnp.where(has_keys, out, 0).astype(query.dtype)
    return (out, lse) if return_lse else out


def indexer_topk(
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    *,
    topk: int,
    segment_ids: jax.Array | None = None,
    compress_ratio: int = 1,
) -> jax.Array:
    """The reference for `jaxdsa.indexer_topk`."""
    rows = key.shape[1]
    visible = _visible(segment_ids, query.shape[:2], rows, compress_ratio)
    scores = _index_scores(query, _widen(key)[:, None], weights)
    best_first = jnp.lexsort((0.0 - scores, ~visible), axis=-1)[..., :topk]  # A stable sort.
    chosen = jnp.where(jnp.take_along_axis(visible, best_first, axis=-1), best_first, rows)
    chosen = jnp.sort(chosen, axis=-1)
    padding = (0, 0), (0, 0), (0, max(topk - rows, 0))
    return jnp.pad(jnp.where(chosen < rows, chosen, -1), padding, constant_values=-1).astype(
        "int32"
    )


def indexer_loss(
    index_query: jax.Array,
    index_key: jax.Array,
    index_weights: jax.Array,
    query: jax.Array,
    kv: jax.Array,
    indices: jax.Array | None = None,
    *,
    scale: float,
    dense: bool = False,
    lse: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
) -> jax.Array:
    """The reference for `jaxdsa.indexer_loss`."""
    if dense or indices is None:
        visible = _visible(segment_ids, query.shape[:2], kv.shape[1], 1)
        indices = jnp.where(visible, jnp.arange(kv.shape[1])[None, None], -1)
    if segment_ids is not None:
        indices = jnp.where(segment_ids[..., None] != 0, indices, -1)
    keys, valid = _gather(_widen(kv).reshape(*kv.shape[:2], -1), indices)
    keys = keys.reshape(*indices.shape, -1, query.shape[3])
    groups = _widen(query).reshape(*query.shape[:2], keys.shape[3], -1, query.shape[3])
    logits = scale * jax.lax.collapse(_einsum("btjgd,btkjd->btjgk", groups, keys), 2, 4)
    logits = jnp.where(valid[:, :, None], logits, -jnp.inf)
    per_head = _log_softmax(logits)[0] if lse is None else logits - _from_lowest(lse)[..., None]
    summed = jnp.where(valid, jax.nn.logsumexp(per_head, axis=2), -jnp.inf)
    log_target = jax.lax.stop_gradient(_log_softmax(summed)[0])

    real = valid.any(axis=-1, keepdims=True)
    scores = _index_scores(
        jnp.where(real[..., None], index_query, 0),
        _gather(_widen(index_key), indices)[0],
        jnp.where(real, index_weights, 0),
    )
    log_guess = _log_softmax(jnp.where(valid, scores, -jnp.inf))[0]
    return (jnp.exp(log_target) * jnp.where(log_target > -jnp.inf, log_target - log_guess, 0)).sum(
        -1
    )


def _softmax_with_sinks(logits: jax.Array, sinks: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The keys' weights [B, T, H, K], and the LSE."""
    sink = -jnp.inf if sinks is None else _widen(sinks)[None, None, :, None]
    logits = jnp.concatenate([logits, sink + jnp.zeros_like(logits[..., :1])], axis=-1)
    log_weights, lse = _log_softmax(logits)
    return jnp.exp(log_weights[..., :-1]), lse


def _from_lowest(lse: jax.Array) -> jax.Array:
    """Only the heads' differences count, and a large LSE would round the logits away."""
    lowest = lse.min(axis=-1, keepdims=True)
    return lse - jnp.where(jnp.isfinite(lowest), lowest, 0)


def _turn_back(out: jax.Array, positions: jax.Array, frequencies: jax.Array) -> jax.Array:
    """Each pair as a complex number. The angles are float32 products in any precision."""
    angles = positions.astype("float32")[..., None, None] * frequencies.astype("float32").reshape(
        1, 1, 1, -1
    )
    first = out.shape[-1] - 2 * len(frequencies)
    turn = jnp.exp(-1j * jax.lax.stop_gradient(angles).astype(out.dtype))
    pairs = jax.lax.complex(out[..., first::2], out[..., first + 1 :: 2]) * turn
    return out.at[..., first::2].set(pairs.real).at[..., first + 1 :: 2].set(pairs.imag)


def _widen(x: jax.Array) -> jax.Array:
    return jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float32))


def _gather(rows: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
    valid = (indices >= 0) & (indices < rows.shape[1])
    taken = jax.vmap(lambda rows, indices: rows[indices])(rows, jnp.where(valid, indices, 0))
    return jnp.where(valid[..., None], taken, 0), jnp.asarray(valid)


def _log_softmax(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """And the log of the sum. Rows of -inf, and an entry of +inf, give no NaN."""
    top = logits.max(axis=-1, keepdims=True)
    finite = jnp.isfinite(top)
    centred = jnp.where(finite, logits - jax.lax.stop_gradient(top), 0)
    log_sum = jax.nn.logsumexp(centred, -1, keepdims=True)
    lse = jnp.where(finite, jax.lax.stop_gradient(top) + log_sum, top)
    return jnp.where(finite, centred - log_sum, -jnp.inf), lse[..., 0]


def _index_scores(query: jax.Array, keys: jax.Array, weights: jax.Array) -> jax.Array:
    products = jnp.matmul(_widen(query), keys.mT, precision="highest")
    return _einsum("btg,btgs->bts", _widen(weights), jax.nn.relu(products))


def _visible(
    segment_ids: jax.Array | None, shape: tuple[int, ...], rows: int, ratio: int
) -> jax.Array:
    """[B, T, rows], by comparing every pair of tokens."""
    ids = jnp.ones(shape, int) if segment_ids is None else segment_ids
    run = jnp.cumsum(jnp.pad(ids[:, 1:] != ids[:, :-1], ((0, 0), (1, 0))), axis=1)
    sees = (run[:, :, None] == run[:, None]) & jnp.tri(shape[1], dtype=bool)[None]
    sees &= ids[:, :, None] != 0
    if ratio == 1:
        return sees
    ends_group = (ids != 0) & (sees.sum(axis=-1) % ratio == 0)
    row_ending_here = jnp.where(ends_group, jnp.cumsum(ends_group, axis=1) - 1, -1)
    return (
        _einsum("btu,bus->bts", sees.astype("float32"), jax.nn.one_hot(row_ending_here, rows)) > 0
    )
