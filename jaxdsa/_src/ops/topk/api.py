"""The public function of the indexer's selection."""

import jax

from jaxdsa._src.base.checks import Shapes, check_integer, check_same_dtype
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.topk.core import TopkOptions, select_rows, topk_options
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.shards import Shards


def indexer_topk(
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    *,
    topk: int,
    segment_ids: jax.Array | None = None,
    compress_ratio: int = 1,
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
      key: [B, S, E], of the query's type. S is T, or at least T // compress_ratio.
      weights: [B, T, G], already scaled.
      topk: At most 65,536.
      segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
      compress_ratio: A key stands for this many tokens of one document, and is seen from the last
        of them on. The documents' keys lie end to end. Not with `cp`.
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
    shapes.check("key", key, "B T E" if ratio == 1 else "B S E")
    shapes.check("weights", weights, "B T G")
    check_same_dtype(query=query, key=key)
    if ratio > 1 and cp is not None:
        raise ValueError(f"With cp, compress_ratio must be 1; got {ratio}.")
    if key.shape[1] < query.shape[1] // ratio:
        raise ValueError(
            f"key needs T // compress_ratio = {query.shape[1] // ratio} rows, got {key.shape[1]}. "
            "Pad it with rows of zeros."
        )
    return run_sharded(
        _select,
        cp,
        (query, key, weights, checked_segment_ids(segment_ids, query)),
        ("B T",) * 4,
        "B T",
        document_offsets,
        ratio=ratio,
        options=topk_options(query.dtype, query.shape[-1], topk, fp8, implementation),
    )


def _select(
    shards: Shards,
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    segment_ids: jax.Array,
    *,
    ratio: int,
    options: TopkOptions,
) -> jax.Array:
    visible = shards.visible_rows(segment_ids, ratio if ratio > 1 else None)
    return select_rows(shards, query, key, weights, visible, options=options)
