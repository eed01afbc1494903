"""The public function of the indexer's selection."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.base.checks import Shapes, check_integer, check_same_dtype, check_values
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.indexer_topk.core import TopkOptions, select_rows, topk_options
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.groups import Groups
from jaxdsa._src.parallel.layouts import take_rows
from jaxdsa._src.parallel.shards import Shards


def indexer_topk(
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    *,
    topk: int,
    segment_ids: jax.Array | None = None,
    compress_ratio: int = 1,
    first_query: Any = None,
    fp8: bool = False,
    cp: ContextParallel | None = None,
    document_offsets: jax.Array | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The exact `topk` highest-scoring keys that each token sees.

        score[t, s] = sum over g of weights[t, g] * relu(query[t, g] . key[s])

    A token sees the keys of its own document up to its own. Of equal scores the lower row wins,
    and -0.0 equals 0.0. NaN ranks last, with -inf. No gradient passes through a selection.
    Under `cp` the keys travel, and each rank keeps a running top-k for its own queries.

    Args:
      query: [B, T, G, E].
      key: [B, S, E], of the query's type. S is at least T // compress_ratio. With `cp` it is T,
        and a key stands where the last of its tokens does.
      weights: [B, T, G], already scaled.
      topk: At most 65,536.
      segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
      compress_ratio: A key stands for this many tokens of one document, and is seen from the last
        of them on. The documents' keys are numbered end to end.
      first_query: [B], or one integer: the queries are the tokens from this one on, and
        `segment_ids` covers all tokens that the keys stand for. Without compression, the queries
        are by default the last T of S. Not with `cp`.
      fp8: Score in FP8, after a Hadamard rotation and with a scale for each vector. This changes
        some choices near the `topk`-th score.
      cp: With it, all token arrays are stored in its layout.
      document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
      implementation: As in `sparse_mla`.

    Returns:
      int32 [B, T, topk]: rows of the original order, ascending, then -1 where a token sees fewer.
    """
    ratio = check_integer("compress_ratio", compress_ratio)
    shapes = Shapes()
    shapes.check("query", query, "B T G E")
    shapes.check("key", key, "B S E" if cp is None else "B T E")
    shapes.check("weights", weights, "B T G")
    check_same_dtype(query=query, key=key)
    if key.shape[1] < query.shape[1] // ratio:
        raise ValueError(
            f"key needs T // compress_ratio = {query.shape[1] // ratio} rows, got {key.shape[1]}. "
            "Pad it with rows of zeros."
        )
    (batch, count), tokens = query.shape[:2], query.shape[1]
    if first_query is None and ratio == 1 and key.shape[1] > count:
        first_query = key.shape[1] - count
    if first_query is not None:
        if cp is not None:
            raise ValueError("first_query does not go with cp.")
        tokens = (
            (key.shape[1] + 1) * ratio - 1 if segment_ids is None else np.shape(segment_ids)[-1]
        )
        if tokens // ratio > key.shape[1]:
            raise ValueError(f"segment_ids has {tokens} tokens, and key only {key.shape[1]} rows.")
        first_query = (
            jnp.full(batch, first_query) if np.ndim(first_query) == 0 else jnp.asarray(first_query)
        )
        shapes.check("first_query", first_query, "B", "integer")
        within = ((first_query >= 0) & (first_query <= tokens - count)).all()
        check_values(within, f"first_query must be from 0 to {tokens - count}.", first_query)
    segment_ids = checked_segment_ids(segment_ids, jax.ShapeDtypeStruct((batch, tokens), "int32"))
    return run_sharded(
        _select,
        cp,
        (query, key, weights, segment_ids, first_query),
        ("B T",) * 4 + ("B",),
        "B T",
        document_offsets,
        ratio=ratio,
        by_token=cp is not None,
        options=topk_options(query.dtype, query.shape[-1], topk, fp8, implementation),
    )


def _select(
    shards: Shards,
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    segment_ids: jax.Array,
    first_query: jax.Array | None,
    *,
    ratio: int,
    by_token: bool,
    options: TopkOptions,
) -> jax.Array:
    visible = shards.visible_rows(segment_ids, ratio if ratio > 1 else None)
    if first_query is not None:
        own = first_query[:, None] + jnp.arange(query.shape[1])[None]
        visible = jax.tree.map(lambda bound: take_rows(bound, own), visible)
    if by_token and ratio > 1:
        groups = Groups.of(shards, segment_ids, ratio)
        shards, key = groups.shards, take_rows(key, groups.last_slots)
    return select_rows(shards, query, key, weights, visible, options=options)[0]
