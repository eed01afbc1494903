"""What becomes of a document that is longer than a row."""

import collections
from collections.abc import Iterator

import numpy as np

from jaxdsa._src.data.building.spool import Spool, SpoolEntry, SpoolSpan, up_to_last_target
from jaxdsa._src.data.documents import Document


class Fitter:
    """Makes documents of at most `length` tokens, each with a token to predict."""

    def __init__(self, spool: Spool, length: int, start_tokens: tuple[int, ...]) -> None:
        self._spool, self.length = spool, length
        self.start_tokens = np.array(start_tokens, np.int32)

    def sizes(self, entry: SpoolEntry) -> list[int]:
        """The tokens that are kept of each of the entry's documents. A text counts as one."""
        sizes = []
        for span in entry.spans:
            size = span.stop - span.start
            if size > self.length and not entry.is_text:
                size = len(self._cut(span).tokens)
            if size > 1:
                sizes.append(size)
        return sizes

    def documents(self, entry: SpoolEntry, counts: collections.Counter[str]) -> Iterator[Document]:
        """`counts` takes the entry's fate."""
        sizes = self.sizes(entry)
        whole = [size for span in entry.spans if (size := span.stop - span.start) > 1]
        if not sizes:
            counts["long_prompt" if whole else "no_answer"] += 1
            return
        counts["documents"] += 1
        if entry.is_text:
            counts["split"] += sizes[0] > self.length
            yield from self.pieces(entry.spans[0], 0, sizes[0])
            return
        counts["cut"] += sizes != whole
        for span in entry.spans:
            if len((document := self._cut(span)).tokens) > 1:
                yield document

    def pieces(self, text: SpoolSpan, first: int, last: int) -> Iterator[Document]:
        """The text's tokens from `first` to `last`. Each piece opens as the text does."""
        opening = self.start_tokens[:0]
        if first > 0 or last > self.length:
            own = self._spool.read(text.start, text.start + len(self.start_tokens)).tokens
            if np.array_equal(own, self.start_tokens) and len(own) < self.length:
                opening = self.start_tokens
        while first < last:
            before = opening if first > 0 else opening[:0]
            stop = min(first + self.length - len(before), last)
            if last - stop == 1 and not len(opening) and self.length > 2:
                stop -= 1  # Alone in a piece, the end token would not be predicted.
            tokens = self._spool.read(text.start + first, text.start + stop).tokens
            tokens = np.concatenate([before, tokens])
            if len(tokens) > 1:
                trained = np.ones(len(tokens), bool)
                trained[: len(before)] = False
                yield Document(tokens, trained)
            first = stop

    def _cut(self, span: SpoolSpan) -> Document:
        stop = min(span.stop, span.start + self.length)
        document = self._spool.read(span.start, stop)._replace(turn_ends=span.turn_ends)
        return document if stop == span.stop else up_to_last_target(document)
