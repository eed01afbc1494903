"""Text as rows of bytes, for the models that have no tokenizer."""

import functools
import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import IO

import numpy as np

from jaxdsa._src.training.batches import FIRST, TRAINED, Cursor, LazyRow, coded, pack
from jaxdsa._src.training.data.corpus import Corpus, Documents, Reader
from jaxdsa._src.training.data.examples import Text, as_utf8, examples_in
from jaxdsa._src.training.data.files import DataFile, Place

START = 256  # Opens each piece, so that its first byte is predicted too.
VOCABULARY = START + 1

_PIECES_AT_ONCE = 1024  # A saved cursor depends on it.
_MOST_HELD_OUT_BATCHES = 64


class ByteRows:
    """What a row holds depends on `padded_to` and not on the devices, so those can change."""

    def __init__(self, read: Reader, apart: Reader | None, length: int, padded_to: int) -> None:
        self.length, self._padded_to = length, padded_to
        self.corpus = Corpus(read, length, holds_out=apart is None)
        self._apart = None if apart is None else Corpus(apart, length, holds_out=False)
        self.digest = self.corpus.digest + (self._apart.digest if self._apart else "")
        self._origin = " of Python's documentation" * (read is python_documentation)

    @property
    def rows_in_epoch(self) -> int:
        """It reads and packs the text."""
        return sum(1 for _ in self._packed(self.corpus.shuffled_once(0), 0))

    def training(self, seed: int, start: Cursor) -> Iterator[tuple[LazyRow, Cursor]]:
        """Endless, each with the cursor after it."""
        pieces = self.corpus.shuffled_forever(seed, skip=start.groups * _PIECES_AT_ONCE)
        return itertools.islice(self._packed(pieces, start.groups), start.rows, None)

    def held_out(self, batch_size: int) -> Iterator[LazyRow]:
        pieces = self._apart.shuffled_once(0) if self._apart else self.corpus.held_out()
        rows = itertools.islice(self._packed(pieces, 0), _MOST_HELD_OUT_BATCHES * batch_size)
        return (row for row, _ in rows)

    def describe(self) -> str:
        corpus = self.corpus
        return f"text: {corpus.size:,} bytes{self._origin}, in {corpus.pieces:,} pieces"

    def _packed(self, pieces: Iterator[bytes], groups: int) -> Iterator[tuple[LazyRow, Cursor]]:
        while group := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            rows = pack(map(_codes, group), self.length, self._padded_to, "in_order", limited=True)
            for taken, row in enumerate(rows, start=1):
                yield row.view, Cursor(groups, taken)
            groups += 1


def _codes(piece: bytes) -> np.ndarray:
    return np.r_[coded(START, FIRST), coded(np.frombuffer(piece, np.uint8), TRAINED)]


def reader_of(files: Sequence[DataFile], fields: Sequence[str]) -> Reader:
    read = functools.partial(read_documents, files, fields)
    return read if all(file.is_seekable for file in files) else _Spooled(read)


def read_documents(
    files: Sequence[DataFile], fields: Sequence[str], longest: int, start: Place
) -> Documents:
    """One for each row. A text file is cut every `longest` characters."""

    def here() -> Place:
        return Place(number, *row.here())

    for number in range(start.file, len(files)):
        own = start if number == start.file else Place()
        for example, row in examples_in(files[number], fields, longest, own, only_text=True):
            assert isinstance(example, Text)
            yield as_utf8(example.content, row.where), here


def python_documentation(longest: int, start: Place) -> Documents:
    """Topics quote one another, so each paragraph is kept once: held-out text must be unseen."""
    seen: set[str] = set()
    for number, (_, topic) in enumerate(sorted(topics.items())):
        paragraphs = [text for text in dict.fromkeys(topic.split("\n\n")) if text not in seen]
        seen.update(paragraphs)
        if number >= start.file and (document := "\n\n".join(paragraphs).strip().encode()):
            yield document, functools.partial(Place, number + 1)


class _Spooled:
    """Copies the documents to a temporary file, for formats that cannot be read from the middle."""

    def __init__(self, read: Reader) -> None:
        self._read = read
        self._spool: IO[bytes] | None = None

    def __call__(self, longest: int, start: Place) -> Documents:
        if self._spool is None:
            self._spool = _spooled(document for document, _ in self._read(longest, Place()))
        spool = self._spool
        spool.seek(start.offset)
        while (document := pickle.load(spool)) is not None:
            yield document, lambda: Place(offset=spool.tell())


def _spooled(documents: Iterable[bytes]) -> IO[bytes]:
    spool = tempfile.TemporaryFile()  # noqa: SIM115
    for document in itertools.chain(documents, [None]):
        pickle.dump(document, spool)
    return spool
