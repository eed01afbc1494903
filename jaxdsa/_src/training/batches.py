"""From pieces of text to packed batches of bytes, stored in a layout."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdsa._src.parallel.layouts import LayoutName, to_layout
from jaxdsa._src.parallel.packing import pack_documents
from jaxdsa._src.training.corpus import Corpus

START = 256  # Opens each piece, so that its first byte is predicted too.
VOCABULARY = START + 1

_PIECES_AT_ONCE = 1024  # A saved cursor depends on it.


class Batch(NamedTuple):
    tokens: Any
    segment_ids: Any
    document_offsets: Any


class Cursor(NamedTuple):
    """How far training has read: whole groups of pieces, then rows of the next group."""

    groups: int = 0
    rows: int = 0


@dataclasses.dataclass(frozen=True)
class Batcher:
    """What a row holds depends on `padded_to` and not on the devices, so those can change."""

    rows: int
    length: int
    padded_to: int  # Each piece takes a multiple of this many tokens: 1, or an even number.
    num_shards: int
    layout: LayoutName

    def training(self, corpus: Corpus, seed: int, start: Cursor) -> Iterator[tuple[Batch, Cursor]]:
        """Endless batches, each with the cursor after it."""
        pieces = corpus.shuffled_forever(seed, skip=start.groups * _PIECES_AT_ONCE)
        rows = self._packed_rows(pieces, start.groups)
        return self._batches(itertools.islice(rows, start.rows, None))

    def once(self, pieces: Iterable[bytes]) -> Iterator[Batch]:
        """The last batch is filled with rows of padding."""
        return (batch for batch, _ in self._batches(self._packed_rows(iter(pieces), 0)))

    def _batches(self, rows: Iterator[tuple[Any, Cursor]]) -> Iterator[tuple[Batch, Cursor]]:
        while taken := list(itertools.islice(rows, self.rows)):
            arrays, cursors = zip(*taken, strict=True)
            tokens, segment_ids, offsets = (
                np.pad(np.stack(part), ((0, self.rows - len(taken)), (0, 0)))
                for part in zip(*arrays, strict=True)
            )
            stored = to_layout(
                (tokens, segment_ids), self.num_shards, layout=self.layout, document_offsets=offsets
            )
            per_document = self.layout == "zigzag_per_document"
            yield Batch(*stored, offsets if per_document else None), cursors[-1]

    def _packed_rows(self, pieces: Iterator[bytes], groups: int) -> Iterator[tuple[Any, Cursor]]:
        while group := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            packed = pack_documents(
                (np.r_[np.int32(START), np.frombuffer(piece, np.uint8)] for piece in group),
                self.length,
                num_shards=max(self.padded_to // 2, 1),
                layout="zigzag_per_document" if self.padded_to > 1 else "contiguous",
                capacity=max(self.length // 8, 1),
            )
            for taken, row in enumerate(zip(*packed, strict=True), start=1):
                yield row, Cursor(groups, taken)
            groups += 1
