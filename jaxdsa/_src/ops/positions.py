"""Selections as positions in their documents, which no packing changes."""

import jax
import jax.numpy as jnp

from jaxdsa._src.base.checks import Shapes, as_indices, check_integer
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import only_visible


def rows_to_positions(
    indices: jax.Array,
    segment_ids: jax.Array | None,
    *,
    compress_ratio: int = 1,
    cp: ContextParallel | None = None,
    document_offsets: jax.Array | None = None,
) -> jax.Array:
    """Counts each selected key from the start of its query's document.

    Args:
      indices: Integers [B, T, K]: rows, as `indexer_topk` and the layers give them.
      segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
      compress_ratio: The tokens that a key stands for, as in `indexer_topk`.
      cp: With it, all token arrays are stored in its layout.
      document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.

    Returns:
      int32 [B, T, K], with -1 for a key that the query does not see. `checking_mode` reports those.
    """
    return _convert(indices, segment_ids, compress_ratio, cp, document_offsets, to_rows=False)


def positions_to_rows(
    positions: jax.Array,
    segment_ids: jax.Array | None,
    *,
    compress_ratio: int = 1,
    cp: ContextParallel | None = None,
    document_offsets: jax.Array | None = None,
) -> jax.Array:
    """Undoes `rows_to_positions`, for this packing or any other. It takes the same options."""
    return _convert(positions, segment_ids, compress_ratio, cp, document_offsets, to_rows=True)


def _convert(
    keys: jax.Array,
    segment_ids: jax.Array | None,
    ratio: int,
    cp: ContextParallel | None,
    offsets: jax.Array | None,
    *,
    to_rows: bool,
) -> jax.Array:
    Shapes().check("positions" if to_rows else "indices", keys, "B T K", "integer")
    arguments = as_indices(keys), checked_segment_ids(segment_ids, keys)
    options = {"ratio": check_integer("compress_ratio", ratio), "to_rows": to_rows}
    return run_sharded(_on_one_rank, cp, arguments, ("B T", "B T"), "B T", offsets, **options)


def _on_one_rank(
    shards: Shards, keys: jax.Array, segment_ids: jax.Array, *, ratio: int, to_rows: bool
) -> jax.Array:
    start, stop = shards.visible_rows(segment_ids, ratio if ratio > 1 else None)
    old, new = (0 * start, start) if to_rows else (start, 0 * start)
    keys = only_visible(jnp.where(segment_ids[..., None] != 0, keys, -1), old, old + stop - start)
    return jnp.where(keys >= 0, keys + (new - old)[..., None], -1)
