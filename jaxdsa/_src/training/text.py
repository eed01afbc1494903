"""Reading documents from users' files, from any place that an earlier reading marked."""

import contextlib
import functools
import json
import pathlib
import re
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import NamedTuple, TextIO

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # Bytes that are not UTF-8 are read as the latter.


class Place(NamedTuple):
    file: int = 0
    offset: int = 0
    line: int = 1


# Each as UTF-8, with a function that gives the reader's place: asking costs more than a line does.
Documents = Iterator[tuple[bytes, Callable[[], Place]]]


def read_documents(paths: Sequence[pathlib.Path], longest: int, start: Place) -> Documents:
    """A JSON Lines file has one on each line. Any other file is cut every `longest` characters."""

    def here() -> Place:
        return Place(number, file.tell(), line)

    for number in range(start.file, len(paths)):
        path = paths[number]
        _, offset, line = start if number == start.file else Place()
        is_json, found = path.suffix.lower() in _JSON_LINES, offset > 0
        with _opened(path) as file:
            file.seek(offset)
            while text := file.readline() if is_json else file.read(longest):
                _check_is_text(text, path, line)
                if is_json:
                    document = _record(text, f"{path}, line {line}")
                else:
                    kept = text if found else text.lstrip()
                    document = (kept if len(text) == longest else kept.rstrip()).encode()
                line += text.count("\n")
                if document:
                    found = True
                    yield document, here
        if not found:
            raise ValueError(f"{path}: the file holds no text.")


def python_documentation(longest: int, start: Place) -> Documents:
    """Topics quote one another, so each paragraph is kept once: held-out text must be unseen."""
    seen: set[str] = set()
    for number, (_, topic) in enumerate(sorted(topics.items())):
        paragraphs = [text for text in dict.fromkeys(topic.split("\n\n")) if text not in seen]
        seen.update(paragraphs)
        if number >= start.file and (document := "\n\n".join(paragraphs).strip().encode()):
            yield document, functools.partial(Place, number + 1)


@contextlib.contextmanager
def _opened(path: pathlib.Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            if not file.seekable():
                raise ValueError(f"{path}: a pipe cannot be read again. Save its text to a file.")
            yield file
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}.") from None


def _check_is_text(text: str, path: pathlib.Path, line: int) -> None:
    if bad := _NOT_TEXT.search(text):
        line += text.count("\n", 0, bad.start())
        fault = "a NUL byte, so not text" if bad[0] == "\0" else "not UTF-8 text"
        raise ValueError(f"{path}, line {line}: {fault}. Save the file as UTF-8.")


def _record(line: str, where: str) -> bytes:
    if not line.strip():
        return b""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise ValueError(f"{where}: each line must be one JSON object ({reason}).") from None
    if not (isinstance(record, dict) and isinstance(record.get("text"), str)):
        raise ValueError(f'{where}: expected an object whose "text" field is a string.')
    try:
        return record["text"].replace("\r\n", "\n").strip().encode()
    except UnicodeEncodeError:
        raise ValueError(f"{where}: the text holds half of a surrogate pair.") from None
