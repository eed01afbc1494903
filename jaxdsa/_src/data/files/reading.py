"""From a file to its examples, of which memory holds one at a time."""

import collections
import functools
import pathlib
from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics

from jaxdsa._src.data.examples import Chat, Example, Text
from jaxdsa._src.data.files.finding import DataFile
from jaxdsa._src.data.files.formats import FORMATS
from jaxdsa._src.data.files.forms import Forms
from jaxdsa._src.data.files.streams import open_text

# A tokenizer takes hundreds of bytes for each token that it holds.
PART_CHARACTERS = 2**18


def examples_in(
    file: DataFile, forms: Forms, counts: collections.Counter[str]
) -> Iterator[Example]:
    """A long text comes in parts. `counts` takes what the file itself says not to train on."""
    if file.format == "text":
        examples: Iterator[Example] = text_parts(_chunks(file.path), str(file.path))
    else:
        examples = _from_records(file, forms, counts)
    rejected_before, is_empty = counts["rejected"], True
    for example in examples:
        is_empty = False
        yield example
    if is_empty and counts["rejected"] == rejected_before and not file.is_in_folder:
        raise ValueError(f"{file.path}: the file holds no text.")


def python_documentation() -> Iterator[Text]:
    """Topics quote one another, so each paragraph is kept once: held-out text must be unseen."""
    seen: set[str] = set()
    for name, topic in sorted(topics.items()):
        paragraphs = [text for text in dict.fromkeys(topic.split("\n\n")) if text not in seen]
        seen.update(paragraphs)
        yield from text_parts(["\n\n".join(paragraphs)], f"Python's documentation of {name}")


def text_parts(chunks: Iterable[str], where: str) -> Iterator[Text]:
    """One text without the white space round it, or nothing if that is all that it has."""
    text, opens = "", True
    for chunk in chunks:
        text = text + chunk if text or not opens else chunk.lstrip()
        start = 0
        while len(text) - start > PART_CHARACTERS:
            stop = _end_of_part(text, start)
            yield Text(text[start:stop], where, opens, closes=False)
            start, opens = stop, False
        text = text[start:]
    if text:
        yield Text(text.rstrip(), where, opens, closes=True)


def _end_of_part(text: str, start: int) -> int:
    """Before white space that follows a word, where a tokenizer starts anew anyway."""
    last = start + PART_CHARACTERS
    spaces = (text.rfind(space, last - PART_CHARACTERS // 2, last) for space in " \n")
    stop = next((found for found in spaces if found > 0), last)
    kept = len(text[start:stop].rstrip())
    return start + kept if kept else last


def _chunks(path: pathlib.Path) -> Iterator[str]:
    with open_text(path) as file:
        for chunk in iter(functools.partial(file.read, PART_CHARACTERS), ""):
            if "\0" in chunk:
                raise ValueError(f"{path}: it holds a NUL byte, so it is not UTF-8 text.")
            yield chunk


def _from_records(
    file: DataFile, forms: Forms, counts: collections.Counter[str]
) -> Iterator[Example]:
    for record in FORMATS[file.format].read(file.path, forms.columns):
        example = forms.example(record)
        if example is None:
            counts["rejected"] += 1
        elif isinstance(example, Text):
            counts["no_answer"] += not example.content.strip()
            yield from text_parts([example.content], example.where)
        else:
            if isinstance(example, Chat):
                counts["unweighted"] += _unweighted_turns(example)
            yield example


def _unweighted_turns(chat: Chat) -> int:
    answers = (x for x in chat.messages[chat.given :] if x["role"] == "assistant")
    return sum(message.get("weight") == 0 for message in answers)
