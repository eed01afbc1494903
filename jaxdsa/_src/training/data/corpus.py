"""Text of any size as shuffled pieces, of which only a window is in memory."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxdsa._src.training.data.files import Place

# Each as UTF-8, with a function that gives the reader's place.
Documents = Iterator[tuple[bytes, Callable[[], Place]]]
Reader = Callable[[int, Place], Documents]

# These three decide the order of the text, so a saved run depends on them.
_HOLD_OUT_EVERY = 20
_BLOCK_BYTES = 2**20
_WINDOW_BLOCKS = 64


class _Block(NamedTuple):
    start: Place
    pieces: range  # Their numbers in the whole text.
    held_out: range
    digest: bytes


class Corpus:
    """Reads the text once, to check it and to mark where its blocks start."""

    def __init__(self, read: Reader, length: int, *, holds_out: bool = True) -> None:
        self._read, self._holds_out = read, holds_out
        self._longest = -(-_BLOCK_BYTES // (length - 1)) * (length - 1)
        self._survey(length - 1)
        if holds_out and (shorter := max(self.size // _HOLD_OUT_EVERY, 1)) < length - 1:
            self._survey(shorter)
        if self.pieces < 1 + holds_out:
            raise ValueError("One byte of text is too little to train on and hold some out.")

    @property
    def size(self) -> int:
        return int(self._byte_counts.sum())

    @property
    def pieces(self) -> int:
        return self._blocks[-1].pieces.stop

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(block.digest for block in self._blocks)).hexdigest()

    def byte_entropy(self) -> float:
        """In nats: the loss of a model that knows only how often each byte occurs."""
        shares = self._byte_counts[self._byte_counts > 0] / self.size
        return float((shares * np.log(1 / shares)).sum())

    def held_out(self) -> Iterator[bytes]:
        """From blocks in a random order, since only the first so many are used."""
        for number in np.random.default_rng(0).permutation(len(self._blocks)):
            yield from self._load([self._blocks[number]], held_out=True)

    def shuffled_once(self, seed: int) -> Iterator[bytes]:
        count = self.pieces - sum(len(block.held_out) for block in self._blocks)
        return itertools.islice(self.shuffled_forever(seed), count)

    def shuffled_forever(self, seed: int, skip: int = 0) -> Iterator[bytes]:
        """The training pieces. Windows within the first `skip` of them are not read."""
        random = np.random.default_rng(seed)
        for epoch in itertools.count():
            order = np.random.default_rng([seed, epoch, 1]).permutation(len(self._blocks))
            for numbers in np.array_split(order, -(-len(order) // _WINDOW_BLOCKS)):
                window = [self._blocks[number] for number in sorted(numbers)]
                count = sum(len(block.pieces) - len(block.held_out) for block in window)
                wanted, skip = random.permutation(count)[skip:], max(skip - count, 0)
                if len(wanted):
                    yield from map(self._load(window, held_out=False).__getitem__, wanted)

    def _survey(self, piece_size: int) -> None:
        self._piece_size, self._byte_counts = piece_size, np.zeros(256, np.int64)
        self._blocks: list[_Block] = []
        count = 0
        for pieces, start in self._blocks_from(Place()):
            numbers, count = range(count, count + len(pieces)), count + len(pieces)
            apart = numbers[(1 - numbers.start) % _HOLD_OUT_EVERY :: _HOLD_OUT_EVERY]
            held_out = apart if self._holds_out else range(0)
            self._blocks.append(_Block(start, numbers, held_out, _digest(pieces)))
            text = np.frombuffer(b"".join(pieces), "u1")
            for first in range(0, len(text), _BLOCK_BYTES):  # Counting widens each byte to eight.
                self._byte_counts += np.bincount(text[first:][:_BLOCK_BYTES], minlength=256)

    def _blocks_from(self, start: Place) -> Iterator[tuple[list[bytes], Place]]:
        """Each block's pieces, and where it starts."""
        pieces: list[bytes] = []
        size, step = 0, self._piece_size
        for text, here in self._read(self._longest, start):
            pieces += (text[at : at + step] for at in range(0, len(text), step))
            if (size := size + len(text)) >= _BLOCK_BYTES:
                yield pieces, start
                pieces, size, start = [], 0, here()
        if pieces:
            yield pieces, start

    def _load(self, blocks: Sequence[_Block], *, held_out: bool) -> list[bytes]:
        kept: list[bytes] = []
        for block in blocks:
            pieces, _ = next(self._blocks_from(block.start), ([], None))
            if _digest(pieces) != block.digest:
                raise ValueError("A file of the text has changed since training began.")
            numbered, apart = zip(block.pieces, pieces, strict=True), block.held_out
            kept += (piece for number, piece in numbered if (number in apart) == held_out)
        return kept


def _digest(pieces: Sequence[bytes]) -> bytes:
    return hashlib.sha256(b"\xff".join(pieces)).digest()  # No UTF-8 holds that byte.
