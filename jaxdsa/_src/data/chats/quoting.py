"""Keeps what someone says from passing for the tokens that open and end turns."""

import re
import uuid
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

from jaxdsa._src.data.chats.template import any_of
from jaxdsa._src.data.text_encoder import TextPiece, pieces_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Json = TypeVar("Json")

DEEPEST = 100
# Goes into a quoted token, and the tokenizer gets the two sides apart. It is made of letters and
# digits, which pass unchanged through any escaping that a template does.
_BREAK = uuid.uuid4().hex
_LAST_PUNCTUATION = re.compile(r"(?<=\w)\W+$|.$", re.S)


class Quoting:
    """Breaks up the tokens of turns before a chat is rendered, and cuts the text there after."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", turn_tokens: Sequence[str]) -> None:
        self._turn_token = any_of(token for token in turn_tokens if len(token) > 1)
        # A token that swallows the white space before it must stay in one piece with that.
        swallowing = {x.content for x in tokenizer.added_tokens_decoder.values() if x.lstrip}
        self._piece_start = any_of(set(turn_tokens) - swallowing)

    def quoted(self, value: Json, depth: int = 0) -> Json:
        """A copy of any JSON value, in whose strings no token of a turn is whole."""
        if depth > DEEPEST:
            raise ValueError(f"its tools or messages are nested more than {DEEPEST} deep.")
        copy: object = value
        if isinstance(value, str):
            copy = self._turn_token.sub(_broken, _whole_characters(value))
        elif isinstance(value, dict):
            copy = {self.quoted(key): self.quoted(x, depth + 1) for key, x in value.items()}
        elif isinstance(value, list | tuple):
            copy = [self.quoted(x, depth + 1) for x in value]
        return cast(Json, copy)

    def pieces(self, text: str, *, continues: bool = False) -> Iterator[TextPiece]:
        """Of rendered text. Each token of a turn starts a piece, so that pieces recur."""
        for stretch in text.split(_BREAK):
            start = 0
            for token in self._piece_start.finditer(stretch):
                if token.start() > start:
                    yield from pieces_of(stretch[start : token.start()], continues=continues)
                start, continues = token.start(), False
            yield from pieces_of(stretch[start:], continues=continues)
            continues = True


def _broken(token: re.Match[str]) -> str:
    """The break follows the last letter, where a tokenizer would split plain text anyway."""
    return _LAST_PUNCTUATION.sub(lambda end: _BREAK + end[0], token[0], count=1)


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the text holds half of a surrogate pair.") from None
    return text
