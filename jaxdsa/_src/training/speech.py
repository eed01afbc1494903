"""A model's tokens as text, and the sample that ends a run."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.generation.api import complete, default_stop_tokens
from jaxdsa._src.generation.sampling import Sampler
from jaxdsa._src.models.model import LanguageModel
from jaxdsa._src.training.batches import FIRST, PADDING, TRAINED, split_codes
from jaxdsa._src.training.data.byte_rows import START
from jaxdsa._src.training.data.examples import as_utf8
from jaxdsa._src.training.data.tokenizer import load_tokenizer, stop_tokens

_TEXT_PROMPT, _LONGEST_PROMPT, _SHOWN_PROMPT = 32, 1024, 120
_MOVES_A_TERMINAL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Speech:
    """By the source's tokenizer, or else by bytes."""

    def __init__(self, model: LanguageModel, trusts_code: bool) -> None:
        self._tokenizer: Any = None
        self.stops = [START]
        if model.source is not None:
            checkpoint: Checkpoint = model.source.checkpoint
            self._tokenizer = load_tokenizer(checkpoint, trusts_code)
            self.stops = default_stop_tokens(model) + stop_tokens(checkpoint, self._tokenizer)

    def prompt(self, text: str, *, as_chat: bool) -> list[int]:
        encoded = as_utf8(text, "--prompt")
        if (tokenizer := self._tokenizer) is None:
            return [START, *encoded]
        if as_chat and tokenizer.chat_template:
            asked = [{"role": "user", "content": text}]
            return tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        return tokenizer(text).input_ids

    def text(self, tokens: Sequence[int]) -> str:
        """Without stop tokens, and with escapes for what would command a terminal."""
        kept = [token for token in tokens if token not in self.stops]
        text = (
            bytes(kept).decode(errors="replace")
            if self._tokenizer is None
            else self._tokenizer.decode(kept)
        )
        return _MOVES_A_TERMINAL.sub(lambda found: repr(found[0])[1:-1], text)


def sample(model: LanguageModel, row: np.ndarray, count: int, trusts_code: bool) -> str:
    """Greedy, after the prompt of the row's first document, or after its first words."""
    tokens, roles = split_codes(row)
    length = np.r_[np.flatnonzero(np.isin(roles[1:], (FIRST, PADDING))) + 1, len(row)][0]
    answer = int(np.argmax(roles == TRAINED))
    prompt = tokens[: answer if answer > 1 else min(length, _TEXT_PROMPT)][-_LONGEST_PROMPT:]
    speech = Speech(model, trusts_code)
    (written,) = complete(model, [prompt], count, Sampler.of(0, None, 1, None), speech.stops)
    asked, answered = (speech.text(x.tolist()) for x in (prompt, written.tokens))
    return f"sample: {asked[-_SHOWN_PROMPT:]!r} -> {answered!r}"
