"""From documents, or from Megatron's `cu_seqlens`, to segment ids and document offsets."""

from collections.abc import Iterable
from typing import Any, NamedTuple, get_args

import numpy as np

from jaxdsa._src.base.arrays import numpy_for
from jaxdsa._src.base.checks import Shapes, check_choice, check_integer, check_values
from jaxdsa._src.parallel.layouts import (
    Array,
    LayoutName,
    check_offsets,
    count_below,
    length_multiple,
    make_layout,
    take_rows,
)


class PackedDocuments(NamedTuple):
    """Rows of documents in original order, as NumPy arrays.

    Attributes:
      tokens: [B, T, ...], with the fill value on padding.
      segment_ids: int32 [B, T]. Counts a row's documents from 1; 0 on padding.
      document_offsets: int32 [B, capacity + 1]. Where each document starts, then where the last
        one's padding ends, repeated.
    """

    tokens: np.ndarray
    segment_ids: np.ndarray
    document_offsets: np.ndarray


def pack_documents(
    documents: Iterable[Any],
    length: int,
    *,
    num_shards: int = 1,
    layout: LayoutName = "zigzag",
    capacity: int | None = None,
    fill: Any = 0,
) -> PackedDocuments:
    """Packs documents into rows on the host, in the order given, padded as the layout needs.

    A document that does not fit in the rest of a row starts the next. One longer than a row is cut
    into several documents, and an empty one is skipped. Pass the result to `to_layout`.

    Args:
      documents: Arrays or lists [tokens, ...].
      length: Tokens in a row.
      num_shards: The size of the context axis.
      layout: As in `ContextParallel`.
      capacity: The most documents in a row. Fix it, so that `document_offsets` keeps its shape
        from call to call and nothing compiles again. By default, the most that any row gets.
      fill: The value of padding tokens.
    """
    check_choice("layout", layout, get_args(LayoutName))
    length = check_integer("length", length)
    make_layout(layout, num_shards, length, np.zeros((1, 1), np.int32))
    limit = length if capacity is None else check_integer("capacity", capacity)
    multiple = length_multiple(layout, num_shards) if layout == "zigzag_per_document" else 1

    ends: list[list[int]] = []
    placed = []
    for number, document in enumerate(map(np.asarray, documents)):
        if document.ndim == 0:
            raise ValueError(f"Document {number} must be an array of tokens, got {document!r}.")
        for start in range(0, len(document), length):
            piece = document[start : start + length]
            size = len(piece) + -len(piece) % multiple
            if not ends or ends[-1][-1] + size > length or len(ends[-1]) > limit:
                ends.append([0])
            placed.append((piece, len(ends) - 1, ends[-1][-1], len(ends[-1])))
            ends[-1].append(ends[-1][-1] + size)
    if not placed:
        raise ValueError("documents holds no tokens.")
    if len(shapes := {piece.shape[1:] for piece, *_ in placed}) > 1:
        raise ValueError(f"All documents must have tokens of one shape, got {sorted(shapes)}.")

    dtype = np.result_type(*{piece.dtype for piece, *_ in placed})
    tokens = np.full((len(ends), length, *shapes.pop()), fill, dtype)
    segment_ids = np.zeros((len(ends), length), np.int32)
    for piece, row, start, segment in placed:
        tokens[row, start : start + len(piece)] = piece
        segment_ids[row, start : start + len(piece)] = segment
    width = capacity + 1 if capacity else max(map(len, ends))
    offsets = np.array([row + row[-1:] * (width - len(row)) for row in ends], np.int32)
    return PackedDocuments(tokens, segment_ids, offsets)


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
