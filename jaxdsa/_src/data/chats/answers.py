"""One answer as the model will have to write it, and the prompt that it follows."""

import collections
import re
import uuid
from typing import NamedTuple

from jaxdsa._src.data.chats.messages import split_reasoning
from jaxdsa._src.data.chats.template import END_THINK, QUESTION, THINK, ChatTemplate
from jaxdsa._src.data.examples import JsonObject

# The template renders these in place of an answer's texts, which shows whether it keeps them.
_CONTENT, _REASONING = uuid.uuid4().hex, uuid.uuid4().hex

# Many prompts end by opening the reasoning, or by closing it at once. That part is the prefill.
_PREFILL = re.compile(rf"({THINK}\s*)?({END_THINK}\s*)?\Z")
_LONGEST_PREFILL = 64
_THINK_BLOCK = re.compile(rf"({THINK}\s*)?({_REASONING}\s*)?({END_THINK}\s*)?")


class PromptedAnswer(NamedTuple):
    prompt: str
    answer: str  # It ends with the token that should stop the model.


def prompted_answer(
    template: ChatTemplate,
    history: list[JsonObject],
    message: JsonObject,
    tools: list[JsonObject] | None,
) -> PromptedAnswer:
    """The template writes the answer as a chat's last turn, and what it drops is put back."""
    content, reasoning = message["content"], message.get("reasoning_content")
    own_block = None
    if reasoning is None and template.knows_think_tags:
        reasoning, content = split_reasoning(content)
        if reasoning is not None:  # The user wrote the tags, and the white space stays as given.
            gap = content[: len(content) - len(content.lstrip())]
            own_block = THINK + _masked(reasoning, _REASONING) + END_THINK + gap
            content = content.lstrip()
    reasoning = reasoning or ""
    thinking = bool(reasoning.strip())

    masked = message | {"content": _masked(content, _CONTENT)}
    if "reasoning_content" in message:
        masked["reasoning_content"] = _masked(reasoning, _REASONING)
    prompt = template.render(history, tools, as_prompt=True, thinking=thinking)
    prefill = _prefill_of(prompt)
    turn = _turn_after(prompt, template.render([*history, masked], tools, thinking=thinking))
    if turn is None:
        # Some templates garble a turn late in a chat, as DeepSeek-R1's does to a second call.
        turn = _as_first_turn(template, masked, tools, thinking)
    turn = _ended(template, turn, has_calls="tool_calls" in message)
    _check_calls(turn, message)

    if content.strip() and _CONTENT not in turn:
        turn = _with_content(template, turn, masked)
    if own_block is None and thinking and _REASONING not in turn:
        own_block = _block_like(prefill, _REASONING)
    if own_block is not None:
        turn = own_block + turn[_think_block_end(turn) :]
    answer = _after_prefill(turn, prefill)
    answer = answer.replace(_REASONING, reasoning.strip()).replace(_CONTENT, content.strip())
    return PromptedAnswer(prompt, answer)


def _masked(text: str, mask: str) -> str:
    """The white space round the text stays, for the template to keep or to trim."""
    words = text.strip()
    return text.replace(words, mask, 1) if words else text


def _prefill_of(prompt: str) -> str:
    found = _PREFILL.search(prompt[-_LONGEST_PREFILL:])
    assert found is not None  # The pattern may match nothing.
    return found[0]


def _think_block_end(turn: str) -> int:
    found = _THINK_BLOCK.match(turn)
    assert found is not None  # The pattern may match nothing.
    return found.end()


def _turn_after(prompt: str, chat: str) -> str | None:
    """The chat's last turn, from where the prefill would start. None if the two differ before."""
    opening = prompt.removesuffix(_prefill_of(prompt))
    return chat[len(opening) :] if chat.startswith(opening) else None


def _as_first_turn(
    template: ChatTemplate, message: JsonObject, tools: list[JsonObject] | None, thinking: bool
) -> str:
    unnamed = {key: value for key, value in message.items() if key != "name"}
    prompt = template.render([QUESTION], tools, as_prompt=True, thinking=thinking)
    turn = _turn_after(prompt, template.render([QUESTION, unnamed], tools, thinking=thinking))
    if turn is None:
        raise ValueError(
            "the chat template opens an answer otherwise than its prompt does, which ends in "
            f"{prompt[-60:]!r}."
        )
    return turn


def _ended(template: ChatTemplate, turn: str, *, has_calls: bool) -> str:
    """The turn up to its end token, which is added if the template leaves the turn open."""
    if has_calls and template.call_end:
        return turn.replace(template.call_end, "") + template.call_end
    if end := template.end_token.search(turn):
        return turn[: end.end()]
    return turn.removesuffix(_without_token(template)) + template.answer_end


def _without_token(template: ChatTemplate) -> str:
    """What stands between an answer and its end token, which an open turn may have already."""
    return template.end_token.sub("", template.answer_end)


def _check_calls(turn: str, message: JsonObject) -> None:
    names = collections.Counter(call["function"]["name"] for call in message.get("tool_calls", []))
    for name, count in names.items():
        if turn.count(name) < count:
            raise ValueError(f"the chat template leaves out a call of {name!r}.")


def _with_content(template: ChatTemplate, turn: str, message: JsonObject) -> str:
    """Puts the text before the calls, as Llama's and DeepSeek-V3's templates write only those."""
    if "tool_calls" not in message:
        raise ValueError("the chat template leaves out the text of an answer.")
    start = _think_block_end(turn)
    opens_with_token = turn.startswith(tuple(template.added_tokens_in(turn)), start)
    return turn[:start] + _CONTENT + ("" if opens_with_token else "\n\n") + turn[start:]


def _block_like(prefill: str, reasoning: str) -> str:
    """Reasoning between its tags, on lines of its own unless the prompt shows the tight form."""
    if prefill and "\n" not in prefill:
        return f"{THINK}{reasoning}{END_THINK}"
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n"


def _after_prefill(turn: str, prefill: str) -> str:
    """What is left for the model to write."""
    if turn.startswith(prefill):
        return turn.removeprefix(prefill)
    if END_THINK in prefill:
        return turn if _REASONING in turn else turn[_think_block_end(turn) :]
    # The prompt has opened the reasoning, so even an answer without any must close it.
    if turn.startswith((THINK, END_THINK)):
        return turn.removeprefix(THINK)
    return _block_like(prefill, "").removeprefix(prefill) + turn
