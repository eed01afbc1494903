"""Text as a transformers tokenizer's tokens, in batches and in bounded memory."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A tokenizer takes hundreds of bytes for each token that it holds, so it gets a piece at a time.
PIECE_CHARACTERS = 2**18


class TextPiece(NamedTuple):
    """Text that has the same tokens alone as among its neighbours."""

    text: str
    continues: bool  # Other text comes just before it.


def pieces_of(text: str, *, continues: bool = False) -> Iterator[TextPiece]:
    """Cuts before a space between two words, where a tokenizer starts anew anyway."""
    start = 0
    while len(text) - start > PIECE_CHARACTERS:
        end = start + PIECE_CHARACTERS
        space = text.rfind(" ", end - PIECE_CHARACTERS // 2, end)
        if space > 0 and (words := text[start:space].rstrip()):
            end = start + len(words)
        yield TextPiece(text[start:end], continues)
        start, continues = end, True
    yield TextPiece(text[start:], continues)


class TextEncoder:
    """Serves one batch. It remembers each piece, since chats repeat many of theirs."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._known: dict[TextPiece, list[int]] = {}
        # SentencePiece puts a space before a text. A piece that continues another must not get
        # one, so it is tokenised behind a line break, whose tokens are then dropped.
        alone, behind, line_break = self._batch(["a", "\na", "\n"])
        adds_space = behind[-len(alone) :] != alone
        self._lead, self._lead_length = ("\n", len(line_break)) if adds_space else ("", 0)

    def prefetch(self, pieces: Iterable[TextPiece]) -> None:
        """Tokenises many pieces at once, which a fast tokenizer does on all cores."""
        waiting: dict[TextPiece, None] = {}
        size = 0
        for piece in pieces:
            if piece in self._known or piece in waiting:
                continue
            waiting[piece] = None
            size += len(piece.text)
            if size >= 2 * PIECE_CHARACTERS:
                self._learn(list(waiting))
                waiting, size = {}, 0
        self._learn(list(waiting))

    def tokens(self, pieces: Iterable[TextPiece], limit: int | None = None) -> list[int]:
        """It reads no further piece once it has more than `limit` tokens."""
        tokens: list[int] = []
        for piece in pieces:
            if limit is not None and len(tokens) > limit:
                break
            if piece not in self._known:
                self._learn([piece])
            tokens += self._known[piece]
        return tokens

    def joined(self, pairs: Sequence[tuple[TextPiece, str]]) -> list[tuple[list[int], int]]:
        """The tokens of each piece joined to the text after it, and how many are the piece's.

        A token that spans both, as when the piece ends in a space, counts to the text.
        """
        if not pairs:
            return []
        results = []
        if not self._tokenizer.is_fast:  # It tells no offsets, so each side goes by itself.
            for piece, text in pairs:
                own = self.tokens([piece])
                results.append((own + self.tokens([TextPiece(text, bool(piece.text))]), len(own)))
            return results
        found = self._tokenizer(
            [self._with_lead(piece) + text for piece, text in pairs],
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        for number, (piece, _) in enumerate(pairs):
            ends = [max(end, 1) for _, end in found.offset_mapping[number]]
            own_count = bisect.bisect_right(ends, len(self._with_lead(piece)))
            dropped = self._lead_length if piece.continues else 0
            results.append((found.input_ids[number][dropped:], own_count - dropped))
        return results

    def _learn(self, pieces: list[TextPiece]) -> None:
        found = self._batch([self._with_lead(piece) for piece in pieces])
        for piece, tokens in zip(pieces, found, strict=True):
            self._known[piece] = tokens[self._lead_length :] if piece.continues else tokens

    def _with_lead(self, piece: TextPiece) -> str:
        return self._lead + piece.text if piece.continues else piece.text

    def _batch(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        return self._tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
