"""What a row means: a text, a chat, or a prompt and its completion."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.training.data.files import DataFile, Place, Row

_USUAL = ("text",), ("messages",), ("prompt", "completion")
_ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"


class Text(NamedTuple):
    content: str
    continues: bool = False  # It is a further part of the text before it.


class Completion(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any
    given: int  # So many messages are a prompt, whoever speaks.


Example = Text | Completion | Chat


def examples_in(
    file: DataFile, fields: Sequence[str], longest: int, start: Place, *, only_text: bool = False
) -> Iterator[tuple[Example, Row]]:
    """`fields` name one text or chat, or a prompt and a completion. Empty texts are left out."""
    kinds, found = [tuple(fields)] if fields else _USUAL, start.offset > 0
    for row in file.rows({"tools"}.union(*kinds), longest, start):
        example: Example
        if file.format == "text":
            kept = row.content if found else row.content.lstrip()
            example = Text(kept if len(row.content) == longest else kept.rstrip(), found)
        else:
            try:
                example = _example(row.content, kinds, only_text)
            except ValueError as error:
                raise ValueError(f"{row.where}: {error}") from None
        if not isinstance(example, Text) or example.content:
            found = True
            yield example, row
    if not found:
        raise ValueError(f"{file.path}: the file holds no text.")


def as_utf8(text: str, where: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{where}: the text holds half of a surrogate pair.") from None


def _example(row: Any, kinds: Sequence[tuple[str, ...]], only_text: bool) -> Example:
    if not isinstance(row, dict):
        raise ValueError(f"expected an object with {_named(*kinds)}, got {type(row).__name__}.")
    present = [kind for kind in kinds if all(row.get(name) is not None for name in kind)]
    if not present:
        raise ValueError(
            f"expected an object with {_named(*kinds)}; {_has(row)}. --field names another."
        )
    if len(present) > 1 and not only_text:
        both = " and ".join(json.dumps(kind[0]) for kind in present)
        raise ValueError(f"the row has both {both}. Choose with --field.")
    values = [row[name] for name in present[0]]
    match values:
        case [str(text)]:
            return Text(text.replace("\r\n", "\n").strip())
        case [list()] | [_, _] if only_text:
            raise ValueError("chats and completions need a tokenizer, so give --from.")
        case [str(prompt), str(completion)]:
            return Completion(prompt, completion)
        case [list(messages)]:
            return Chat([*map(_message, messages)], _tools(row), 0)
        case [list(prompt), list(completion)]:
            return Chat([*map(_message, prompt + completion)], _tools(row), len(prompt))
    names, types = _named(present[0]), [type(x).__name__ for x in values]
    raise ValueError(f"{names} must be text or lists of messages, got {' and '.join(types)}.")


def _named(*kinds: tuple[str, ...]) -> str:
    return " or ".join(" and ".join(map(json.dumps, kind)) for kind in kinds)


def _has(row: dict[str, Any]) -> str:
    names = (json.dumps(x, ensure_ascii=False) + " (null)" * (row[x] is None) for x in row)
    return f"it has {', '.join(names) or 'no fields':.300}"


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise ValueError(f"a message must be an object, got {type(message).__name__}.")
    kept = {name: value for name, value in message.items() if value is not None}
    if "role" not in kept or not kept.keys() & {"content", "tool_calls"}:
        raise ValueError(f'a message needs "role" and "content"; {_has(message)}.')
    check_choice("a message's role", kept["role"], _ROLES)  # "Assistant" would not be trained on.
    content = kept.get("content", "")
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError('a message\'s "content" must be text, or a list of parts with "text".')
    return kept | {"content": "".join(part["text"] for part in parts)}


def _tools(row: dict[str, Any]) -> Any:
    tools = row.get("tools") or None
    try:
        return json.loads(tools) if isinstance(tools, str) else tools
    except ValueError:
        raise ValueError('"tools" must be a list, or one in JSON.') from None
