"""A document as text, with its targets marked."""

import numpy as np

from jaxdsa._src.data.documents import Document
from jaxdsa._src.data.tokenizer import Tokenizer

LEGEND = "what is between ⟦ and ⟧ is trained on"


def marked(document: Document, tokenizer: Tokenizer, *, most_tokens: int | None = None) -> str:
    """To stay near `most_tokens`, it leaves out the middle of long stretches, and then the rest."""
    changes = np.flatnonzero(np.diff(document.trained)) + 1
    starts, stops = [0, *changes], [*changes, len(document.tokens)]
    pieces, shown = [], 0
    for start, stop in zip(starts, stops, strict=True):
        tokens = document.tokens[start:stop].tolist()
        if most_tokens is not None and shown >= most_tokens:
            pieces.append(_left_out(len(document.tokens) - start))
            break
        if most_tokens is not None and len(tokens) > most_tokens // 2:
            edge = most_tokens // 5
            ends = tokenizer.decode(tokens[:edge]), tokenizer.decode(tokens[-edge:])
            text = _left_out(len(tokens) - 2 * edge).join(ends)
            shown += 2 * edge
        else:
            text = tokenizer.decode(tokens)
            shown += len(tokens)
        pieces.append(f"⟦{text}⟧" if document.trained[start] else text)
    return "".join(pieces)


def _left_out(tokens: int) -> str:
    return f" … {tokens:,} more tokens … "
