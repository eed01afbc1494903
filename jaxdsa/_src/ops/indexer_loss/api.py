"""The public function of the indexer's loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.base.checks import (
    Shapes,
    as_indices,
    check_groups,
    check_positive,
    check_same_dtype,
)
from jaxdsa._src.ops.causal_attention.core import DenseOptions, attend_densely, dense_options
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.indexer_loss import xla
from jaxdsa._src.ops.indexer_loss.core import (
    IndexVectors,
    LossOptions,
    Teacher,
    by_key_head,
    divergence,
    loss_options,
)
from jaxdsa._src.ops.sparse_mla.core import SparseMlaOptions, attend, sparse_mla_options
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Selection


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
    repeatable: bool = False,
    cp: ContextParallel | None = None,
    document_offsets: jax.Array | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """How far the indexer is from the main attention, for each token: KL(target || guess).

    Over a token's keys, the target is each head's softmax, summed over the heads and normalised.
    The guess is the softmax of the scores of `indexer_topk`. Only the first three arguments get
    gradients. For the usual objective, divide the sum by the batch's number of real tokens.

    Args:
      index_query: [B, T, G, E].
      index_key: [B, S, E].
      index_weights: [B, T, G], already scaled.
      query: The main attention's, [B, T, H, D].
      kv: The main attention's, [B, S, D], or its keys with heads, [B, S, Hk, D].
      indices: [B, T, K]: the keys of the sparse loss, as in `sparse_mla`.
      scale: The main attention's.
      dense: Use all keys that a token sees instead of `indices`. S is then T.
      lse: [B, T, H], from the main attention over the same keys. It saves a pass. If it includes
        sinks or more keys, each head counts by the weight that it gives to these keys.
      segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
      repeatable: As in `sparse_mla`, for the gradient of `index_key`.
      cp: With it, S is T, and all token arrays are stored in its layout.
      document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
      implementation: As in `sparse_mla`.

    Returns:
      float32 [B, T]; 0 on padding and for a token with no keys.
    """
    if bool(dense) == (indices is not None):
        seen = "both" if dense else "neither"
        raise ValueError(f"indexer_loss needs either indices or dense=True, and got {seen}.")
    shapes, rows = Shapes(), "T" if dense or cp is not None else "S"
    shapes.check("index_query", index_query, "B T G E")
    shapes.check("index_key", index_key, f"B {rows} E")
    shapes.check("index_weights", index_weights, "B T G")
    shapes.check("query", query, "B T H D")
    has_heads = getattr(kv, "ndim", 3) == 4
    shapes.check("kv", kv, f"B {rows} Hk D" if has_heads else f"B {rows} D")
    if has_heads:
        check_groups(query.shape[2], kv.shape[2], "The heads of kv")
    if indices is not None:
        shapes.check("indices", indices, "B T K", "integer")
        indices = as_indices(indices)
    if lse is not None:
        shapes.check("lse", lse, "B T H")
    check_same_dtype(index_query=index_query, index_key=index_key)
    check_same_dtype(query=query, kv=kv)
    widths, dtypes = (query.shape[-1], index_query.shape[-1]), (query.dtype, index_query.dtype)
    scale = check_positive("scale", scale)
    options = loss_options(dtypes, *widths, scale, implementation, repeatable)
    attention: SparseMlaOptions | DenseOptions | None = None
    if lse is None:  # Only the attention's LSE is wanted, so one channel of value is enough.
        same = "xla" if options.backend is xla else implementation
        sizes = query.dtype, query.shape[-1], 1
        on_ranges = dense and has_heads
        attention = (dense_options if on_ranges else sparse_mla_options)(*sizes, scale, same, False)
    indexer = IndexVectors(index_query, index_key, index_weights)
    return run_sharded(
        _loss,
        cp,
        (indexer, query, kv, lse, indices, checked_segment_ids(segment_ids, query)),
        ("B T", "B T H", "B T H" if has_heads else "B T", "B T H", "B T", "B T"),
        "B T",
        document_offsets,
        options=options,
        attention=attention,
    )


def _loss(
    shards: Shards,
    indexer: IndexVectors,
    query: jax.Array,
    kv: jax.Array,
    lse: Any,
    indices: jax.Array | None,
    segment_ids: jax.Array,
    *,
    options: LossOptions,
    attention: SparseMlaOptions | DenseOptions | None,
) -> jax.Array:
    if indices is None:
        visible = shards.visible_rows(segment_ids)
        selection = Selection(ranges=(visible,), longest_ranges=(shards.layout.length,))
    else:
        selection = Selection(jnp.where(segment_ids[..., None] != 0, indices, -1))
    query, kv = lax.stop_gradient((query, kv))
    if isinstance(attention, DenseOptions):
        _, lse = attend_densely(shards, query, (kv, kv[..., :1]), segment_ids, options=attention)
    elif attention is not None:
        lse_of = functools.partial(attend, shards, selection=selection, options=attention)
        if kv.ndim == 3:
            _, lse = lse_of(query, kv)
        else:
            groups = by_key_head(query, kv.shape[2]), jnp.moveaxis(kv, 2, 0)
            lse = jnp.moveaxis(lax.map(lambda group: lse_of(*group)[1], groups), 0, 2)
            lse = lax.collapse(lse, 2)
    return divergence(shards, indexer, Teacher(query, kv, lse), selection, options)
