"""A chat's answers with their prompts, in linear time unless the template rewrites turns."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxdsa._src.data.chats.answers import PromptedAnswer, prompted_answer
from jaxdsa._src.data.chats.messages import Conversation
from jaxdsa._src.data.chats.template import ChatTemplate

# For so many answers, rendering every prompt whole is no slower than the shortcut.
_FIRST_BLOCK = 16


class Turn(NamedTuple):
    """An answer that is trained on.

    Attributes:
      number: Of its message.
      prompt: If the turn `continues`, only what the prompt adds to the answer before.
      answer: With its end token.
      continues: Whether the prompt begins with the last turn's prompt and answer, unchanged.
    """

    number: int
    prompt: str
    answer: str
    continues: bool


def turns_of(template: ChatTemplate, chat: Conversation, numbers: Sequence[int]) -> Iterator[Turn]:
    """Rendering every prompt would take quadratic time, so answers go in blocks that double.

    What each answer of a block adds is found from the messages near it. The result stands if it
    equals the block's last turn, rendered whole. If not, all of that block are rendered whole.
    """
    so_far, start = "", 0
    while start < len(numbers):
        block = numbers[start : max(2 * start, _FIRST_BLOCK)]
        guessed = _from_neighbours(template, chat, numbers[start - 1], block) if start else None
        start += len(block)
        if guessed is not None:
            text = so_far + "".join(turn.prompt + turn.answer for turn in guessed)
            if text == "".join(_whole(template, chat, block[-1])):
                yield from guessed
                so_far = text
                continue
        for number in block:
            prompt, answer = _whole(template, chat, number)
            if so_far and prompt.startswith(so_far):
                yield Turn(number, prompt[len(so_far) :], answer, continues=True)
            else:
                yield Turn(number, prompt, answer, continues=False)
            so_far = prompt + answer


def _whole(template: ChatTemplate, chat: Conversation, number: int) -> PromptedAnswer:
    return prompted_answer(template, chat.messages[:number], chat.messages[number], chat.tools)


def _from_neighbours(
    template: ChatTemplate, chat: Conversation, previous: int, numbers: Sequence[int]
) -> list[Turn] | None:
    """Renders each answer in a short chat: the opening, and all since the answer before.

    The result is None if the template rewrites one of those chats, or refuses it.
    """
    opening, turns = chat.messages[: chat.opening], []
    for number in numbers:
        history = opening + chat.messages[previous:number]
        try:
            before = "".join(
                prompted_answer(template, opening, chat.messages[previous], chat.tools)
            )
            prompt, answer = prompted_answer(template, history, chat.messages[number], chat.tools)
        except ValueError:
            return None
        if not prompt.startswith(before):
            return None
        turns.append(Turn(number, prompt[len(before) :], answer, continues=True))
        previous = number
    return turns
