"""The public function of sparse attention for grouped heads."""

from typing import Any

import jax

from jaxdsa._src.base.checks import Shapes, as_indices, check_integer
from jaxdsa._src.ops.causal_attention.api import checked_scale
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.sparse_attention.core import (
    LARGEST_BLOCK,
    SparseAttentionOptions,
    attend_to_blocks,
    sparse_attention_options,
)
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.exchange import Keys
from jaxdsa._src.parallel.fetch import where_tokens
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.blocks import rows_of_blocks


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
    repeatable: bool = False,
    cp: ContextParallel | None = None,
    document_offsets: jax.Array | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """`causal_attention` over the rows, or blocks of rows, that `indices` name.

    A block counts once for each slot that names it. One of another document, or one that has not
    ended at the query, is ignored. A query with no rows outputs 0. The other arguments, the results
    and the gradients are as in `causal_attention`.

    Args:
      query: [B, T, H, D].
      key: [B, T, Hk, D].
      value: [B, T, Hk, Dv].
      indices: [B, T, K], or [B, T, Hk, K] with a list for each key head. They count as those of
        `indexer_topk` do, with `compress_ratio=block_size`.
      block_size: At most 128. Blocks restart with each document.
      tail: Also attend to the rows since the last block that ended, the query's own included.
      repeatable: Sum the gradients of `key` and `value` in a fixed order, so that every run gives
        the same bits. Nothing else varies in either mode.
    """
    shapes = Shapes()
    scale = checked_scale(shapes, query, key, value, sinks, scale)
    is_shared = getattr(indices, "ndim", 3) != 4
    shapes.check("indices", indices, "B T K" if is_shared else "B T Hk K", "integer")
    if (size := check_integer("block_size", block_size)) > LARGEST_BLOCK:
        raise ValueError(f"block_size must be at most {LARGEST_BLOCK}, got {size}.")
    sizes = query.shape[3], value.shape[3], query.shape[2] // key.shape[2]
    out, lse = run_sharded(
        _attend,
        cp,
        (query, (key, value), as_indices(indices), checked_segment_ids(segment_ids, query), sinks),
        ("B T H", "B T H", "B T" if is_shared else "B T H", "B T", "H"),
        "B T H",
        document_offsets,
        size=size,
        tail=bool(tail),
        options=sparse_attention_options(query.dtype, *sizes, scale, implementation, repeatable),
    )
    return (out, lse) if return_lse else out


def _attend(
    shards: Shards, *arrays: Any, size: int, tail: bool, options: SparseAttentionOptions
) -> tuple[jax.Array, jax.Array]:
    query, rows, indices, segment_ids, sinks = arrays
    visible = shards.visible_rows(segment_ids)
    blocks = visible if size == 1 else shards.visible_rows(segment_ids, size)
    lists = indices.reshape(*query.shape[:2], -1, indices.shape[-1])
    rows = jax.tree.map(lambda x: where_tokens(segment_ids != 0, x, 0), rows)
    keys = Keys(rows, rows_of_blocks(lists, visible, blocks, size, tail))
    return attend_to_blocks(shards, query, keys, sinks, options=options, clear_padding=True)
