"""`CausalAttentionBackend` on Hopper: padding to blocks and 64 channels, and choosing kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.contracts.elementwise import ElementwiseBackend
from jaxdsa._src.kernels.common.dense.folding import (
    Operands,
    fold,
    fold_ranges,
    group_splits,
    pad_mask,
    unfold,
)
from jaxdsa._src.kernels.common.dense.schedule import transposed_ranges
from jaxdsa._src.kernels.common.elementwise import backend as elementwise_kernels
from jaxdsa._src.kernels.common.family import beyond_limits
from jaxdsa._src.kernels.common.launch import launches_kernels, pad_to, round_up
from jaxdsa._src.kernels.common.splits import merge_splits, split_count, split_range
from jaxdsa._src.kernels.common.tiles import BLOCK, LOG2_E, TILE
from jaxdsa._src.kernels.sm90.dense.backward_dkv import MOST_CHANNELS, WIDEST_WITH_DQ, key_gradients
from jaxdsa._src.kernels.sm90.dense.backward_dq import query_gradients
from jaxdsa._src.kernels.sm90.dense.forward import attend_ranges
from jaxdsa._src.kernels.sm90.dense.step import attend_splits
from jaxdsa._src.sequence import bits
from jaxdsa._src.sequence.selection import Ranges

WIDEST_HEAD = 256
_STEP_BLOCKS_PER_SM = 2
elementwise: ElementwiseBackend = elementwise_kernels


def declines(dtype: Any, *, key_dim: int, value_dim: int) -> str | None:
    return beyond_limits(dtype, key=(key_dim, WIDEST_HEAD), value=(value_dim, WIDEST_HEAD))


@launches_kernels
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
    if query.shape[1] == 1 and query.shape[2] <= TILE * key.shape[2] and mask is None:
        return _step(query, key, value, ranges, sinks.astype(jnp.float32), scale)
    folded = fold(query), fold(key), fold(value), fold_ranges(ranges, key.shape[1])
    out, lse = attend_ranges(*folded, sinks.astype(jnp.float32), pad_mask(mask), scale)
    return unfold(out, (*query.shape[:3], value.shape[3])), unfold(lse.T, query.shape[:3])


def _step(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    ranges: Ranges,
    sinks: jax.Array,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    (batch, keys, key_heads, dim), heads, value_dim = key.shape, query.shape[2], value.shape[3]
    group, splits = heads // key_heads, split_count(batch * key_heads, keys, _STEP_BLOCKS_PER_SM)
    key, value = (
        fold(x, TILE).reshape(batch, -1, key_heads, round_up(x.shape[3], TILE))
        for x in (key, value)
    )
    query = query.reshape(batch, key_heads, group, dim)
    query = pad_to(query, batch, key_heads, round_up(group, 8), key.shape[3])
    out, lse = attend_splits(query, key, value, split_range(ranges, splits), scale)
    out, lse = (lax.collapse(x[:, :, :, :group], 2, 4) for x in (out[..., :value_dim], lse))
    return merge_splits(out, lse, sinks)


@launches_kernels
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
    lse = jnp.where(lse == -jnp.inf, jnp.inf, lse * LOG2_E)
    operands = Operands(
        fold(query), fold(key), fold(value), fold(d_out), fold(lse).T, fold(delta).T
    )
    (rows, key_heads, dim), value_dim = operands.key.shape, operands.value.shape[2]
    ranges = fold_ranges(ranges, key.shape[1])
    splits = group_splits(query.shape[2] // key_heads, key_heads * rows // BLOCK)
    mask = pad_mask(mask)
    given = operands, transposed_ranges(ranges, rows), jax.tree.map(bits.transpose, mask), scale

    if max(dim, value_dim) <= WIDEST_WITH_DQ and not repeatable:
        sums = jax.new_ref(jnp.zeros(operands.query.shape, jnp.float32))
        d_key, d_value = key_gradients(*given, "kv", splits, sums)
        d_query = jax.freeze(sums) * scale
    else:
        d_query = query_gradients(operands, ranges, mask, scale)
        if dim + value_dim <= MOST_CHANNELS:
            d_key, d_value = key_gradients(*given, "kv", splits)
        else:
            d_key, d_value = (
                *key_gradients(*given, "k", splits),
                *key_gradients(*given, "v", splits),
            )

    def summed(terms: jax.Array, like: jax.Array) -> jax.Array:
        total = terms if splits == 1 else terms.reshape(rows, key_heads, splits, -1).sum(axis=2)
        return unfold(total, like.shape)

    return unfold(d_query, query.shape), summed(d_key, key), summed(d_value, value)
