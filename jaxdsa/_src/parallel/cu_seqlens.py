"""From Megatron's `cu_seqlens` to segment ids and document offsets."""

from typing import Any

import numpy as np

from jaxdsa._src.base.arrays import numpy_for
from jaxdsa._src.base.checks import Shapes, check_integer, check_values
from jaxdsa._src.parallel.layouts import (
    Array,
    check_offsets,
    count_below,
    take_rows,
)


def segments_from_cu_seqlens(
    cu_seqlens: Any,
    length: int,
    *,
    cu_seqlens_padded: Any = None,
    capacity: int | None = None,
) -> tuple[Array, Array]:
    """Converts Megatron's description of a packed row. Works on the host and under `jax.jit`.

    Args:
      cu_seqlens: [documents + 1] or [B, documents + 1]: running totals of real tokens, from 0.
        Empty documents are allowed.
      length: Tokens in a row. Those after the last document are padding.
      cu_seqlens_padded: Where the documents are stored, if there are gaps between them.
      capacity: Pads `document_offsets` to this many documents.

    Returns:
      `segment_ids` [B, length] in original order, and `document_offsets` [B, capacity + 1].
      B is 1 for one-dimensional input.
    """
    xp, shapes = numpy_for(cu_seqlens, cu_seqlens_padded), Shapes()
    length = check_integer("length", length)

    def checked(name: str, offsets: Any) -> Array:
        offsets = xp.atleast_2d(xp.asarray(offsets))
        shapes.check(name, offsets, "B documents+1", "integer")
        check_offsets(name, offsets, length)
        return offsets.astype(np.int32)

    real = checked("cu_seqlens", cu_seqlens)
    stored = real if cu_seqlens_padded is None else checked("cu_seqlens_padded", cu_seqlens_padded)
    sizes = xp.diff(real, axis=1)
    check_values(
        (sizes <= xp.diff(stored, axis=1)).all(),
        "cu_seqlens_padded must leave each document room for its tokens in cu_seqlens.",
        stored,
    )
    row = xp.arange(length, dtype=np.int32)[None]
    segment = count_below(stored, row + 1)
    stops = stored + xp.pad(sizes, ((0, 0), (0, 1)))
    segment_ids = xp.where(row < take_rows(stops, segment - 1), segment, 0)

    count = sizes.shape[1]
    spare = 0 if capacity is None else check_integer("capacity", capacity, minimum=count) - count
    return segment_ids, xp.pad(stored, ((0, 0), (0, spare)), mode="edge")
