"""A chat as its template writes it, and where the assistant speaks in that."""

import datetime
import os
import re
from collections.abc import Iterable
from typing import Any

import jax

from jaxdsa._src.training.data.examples import Chat

Spans = list[tuple[int, int]]

_ASKED, _ANSWERED = "Qqqq", "Aaaa"
# A template that tells the date would change the rows overnight. This is Llama's own default.
_TODAY = datetime.date(2024, 7, 26)


class ChatTemplate:
    """Learns from a small chat how the template opens and ends the assistant's turn.

    Comparing each prefix of a chat with the whole would take quadratic time, and some templates
    rewrite earlier turns.
    """

    def __init__(self, tokenizer: Any, stop_tokens: Iterable[str]) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "the model has no chat template. Use its instruction-tuned version, or rows with "
                '"prompt" and "completion".'
            )
        self._tokenizer = tokenizer
        user = {"role": "user", "content": _ASKED}
        whole = self.render([user, {"role": "assistant", "content": _ANSWERED}] * 2)
        if not (found := re.search(f"{_ASKED}(.*?){_ANSWERED}(.*?){_ASKED}", whole, re.S)):
            raise ValueError("the chat template leaves out some of what is said.")
        before, after = found.groups()
        closing, prompt = (
            self.render([user], add_generation_prompt=x).partition(_ASKED)[2] for x in (False, True)
        )
        opening = os.path.commonprefix([prompt, before]).removeprefix(closing)  # noqa: RUF071
        self._opening = opening or before  # Some templates open it as they close the user's.
        added = [token for token in tokenizer.get_added_vocab() if token.strip() and token in after]
        if not added or not self._opening.strip():
            raise ValueError(
                "the chat template must end the assistant's turn with a special token."
            )
        self._end = min(added, key=lambda token: (after.index(token), -len(token)))
        self._ends = "|".join(map(re.escape, dict.fromkeys([self._end, *stop_tokens])))
        self._turn = re.compile(rf"{re.escape(self._opening)}(.*?(?:({self._ends})|\Z))", re.S)
        self._marks = re.compile(f"{re.escape(self._opening.strip())}|{self._ends}")

    def render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, strftime_now=_TODAY.strftime, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            reason = " ".join(str(error).split())
            raise ValueError(f"the chat template refuses this chat: {reason}") from None

    def written(self, chat: Chat) -> tuple[str, Spans]:
        """Each span is one turn of the assistant, with its end token."""
        turns = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if not turns or turns[-1] < chat.given:
            return "", []
        text = plain = self.render(chat.messages, tools=chat.tools)
        # What someone says must not pass for the template's own marks.
        said = chat.messages, chat.tools
        if any(isinstance(x, str) and self._marks.search(x) for x in jax.tree.leaves(said)):
            messages, tools = self._without_marks(said)
            plain = self.render(messages, tools=tools)
        found = list(self._turn.finditer(plain))
        if len(found) == len(turns) + 1 and not found[-1][1].strip():
            found.pop()  # The opening of an answer to a last question.
        if len(found) != len(turns) or len(plain) != len(text):
            raise ValueError(
                f"the chat has {len(turns)} turns of the assistant, and its template writes "
                f"{len(found)}."
            )
        spans = [match.span(1) for match in found]
        if found[-1][2] is None:  # The template leaves the last turn open.
            text += self._end
            spans[-1] = spans[-1][0], len(text)
        return text, [span for span, n in zip(spans, turns, strict=True) if n >= chat.given]

    def _without_marks(self, said: Any) -> Any:
        if isinstance(said, dict):
            return {name: self._without_marks(value) for name, value in said.items()}
        if isinstance(said, list | tuple):
            return [*map(self._without_marks, said)]
        if isinstance(said, str):  # One letter each, so that escaping keeps the length too.
            return self._marks.sub(lambda mark: re.sub(r"[!#-\[\]-~]", "_", mark[0]), said)
        return said
