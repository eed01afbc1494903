"""From documents to packed batches of bytes, stored in a layout."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdsa._src.parallel.layouts import LayoutName, to_layout
from jaxdsa._src.parallel.packing import pack_documents

START = 256  # Opens each piece, so that its first byte is predicted too.
VOCABULARY = START + 1

_HOLD_OUT_EVERY = 20
_PIECES_AT_ONCE = 1024


class Batch(NamedTuple):
    tokens: Any
    segment_ids: Any
    document_offsets: Any


class Corpus(NamedTuple):
    """Pieces of documents, each short enough for a row."""

    training: list[bytes]
    held_out: list[bytes]

    @classmethod
    def of(cls, documents: Sequence[bytes], length: int) -> "Corpus":
        total = sum(map(len, documents))
        size = min(length - 1, max(total // _HOLD_OUT_EVERY, 1))
        pieces = [text[at : at + size] for text in documents for at in range(0, len(text), size)]
        if len(pieces) < 2:
            raise ValueError("One byte of text is too little to train on and hold some out.")
        training = [piece for number, piece in enumerate(pieces) if number % _HOLD_OUT_EVERY != 1]
        return cls(training, pieces[1::_HOLD_OUT_EVERY])

    def byte_entropy(self) -> float:
        """In nats: the loss of a model that knows only how often each byte occurs."""
        pieces = itertools.chain(self.training, self.held_out)
        counts = np.zeros(START)
        for piece in pieces:
            counts += np.bincount(np.frombuffer(piece, np.uint8), minlength=START)
        shares = counts[counts > 0] / counts.sum()
        return float((shares * np.log(1 / shares)).sum())


@dataclasses.dataclass(frozen=True)
class Batcher:
    rows: int
    length: int
    num_shards: int
    layout: LayoutName

    def shuffled_forever(self, pieces: Sequence[bytes], seed: int) -> Iterator[Batch]:
        random = np.random.default_rng(seed)
        orders = (random.permutation(len(pieces)) for _ in itertools.count())
        return self.once(pieces[number] for order in orders for number in order)

    def once(self, pieces: Iterable[bytes]) -> Iterator[Batch]:
        """The last batch is filled with rows of padding."""
        rows = self._packed_rows(iter(pieces))
        while group := list(itertools.islice(rows, self.rows)):
            tokens, segment_ids, offsets = (
                np.pad(np.stack(part), ((0, self.rows - len(group)), (0, 0)))
                for part in zip(*group, strict=True)
            )
            stored = to_layout(
                (tokens, segment_ids), self.num_shards, layout=self.layout, document_offsets=offsets
            )
            yield Batch(*stored, offsets if self.layout == "zigzag_per_document" else None)

    def _packed_rows(self, pieces: Iterator[bytes]) -> Iterator[tuple[np.ndarray, ...]]:
        while group := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            packed = pack_documents(
                (np.array([START, *piece], np.int32) for piece in group),
                self.length,
                num_shards=self.num_shards,
                layout=self.layout,
                capacity=max(self.length // 8, 1),
            )
            yield from zip(*packed, strict=True)
