"""The shift that gives multi-token prediction its targets."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.base.checks import check_integer
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.fetch import fetch_rows, where_tokens
from jaxdsa._src.parallel.layouts import check_token_array, take_rows
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.documents import coordinates_of

Tree = TypeVar("Tree")


def mtp_roll(
    tree: Tree,
    *,
    shift: int = 1,
    segment_ids: jax.Array | None = None,
    fill: Any = 0,
    cp: ContextParallel | None = None,
    document_offsets: jax.Array | None = None,
) -> Tree:
    """Gives token t the value of token t + shift, or `fill` if that is not in its document.

    Nothing wraps around, and padding receives `fill`. The gradient is the opposite shift.
    Under `cp` the segment ids are gathered, and only the values that change rank are sent.

    Args:
      tree: Arrays [B, T, ...] of any type.
      shift: Any integer. Megatron's `shifts=-1` is 1 here.
      segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
      fill: A scalar, cast to each array's type.
      cp: With it, all token arrays are stored in its layout.
      document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
    """
    shift = check_integer("shift", shift, minimum=None)
    leaves = jax.tree.leaves(tree)
    for leaf in leaves:
        check_token_array("tree", leaf)
    if len(shapes := {leaf.shape[:2] for leaf in leaves}) > 1:
        raise ValueError(f"All arrays in tree must share [B, T], got {sorted(shapes)}.")
    if np.ndim(fill):
        raise ValueError(f"fill must be a scalar, got shape {np.shape(fill)}.")
    if not leaves:
        return tree
    fills = jax.tree.map(lambda leaf: jnp.asarray(fill, jnp.result_type(leaf)), tree)
    arguments = tree, checked_segment_ids(segment_ids, leaves[0]), fills
    patterns = "B T", "B T", ""
    return run_sharded(_roll, cp, arguments, patterns, "B T", document_offsets, shift=shift)


def _roll(shards: Shards, tree: Any, segment_ids: jax.Array, fills: Any, *, shift: int) -> Any:
    length = shards.layout.length
    shift = max(-length, min(shift, length))
    document = coordinates_of(shards.all_gather(segment_ids)).document

    def wanted_by(rank: jax.Array) -> jax.Array:
        rows = shards.layout.rows(rank)
        source, own = rows + shift, take_rows(document, rows)
        inside = (source >= 0) & (source < length) & (own >= 0)
        return jnp.where(inside & (take_rows(document, source) == own), source, -1)

    fetched = fetch_rows(tree, shards, wanted_by, abs(shift))
    return jax.tree.map(
        functools.partial(where_tokens, wanted_by(shards.rank) >= 0), fetched, fills
    )
