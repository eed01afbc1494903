"""Reading documents from users' files."""

import json
import pathlib
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics

_JSON_LINES = (".jsonl", ".ndjson", ".json")


def read_documents(paths: Sequence[pathlib.Path]) -> list[bytes]:
    """As UTF-8. A JSON Lines file has a document on each line, and any other file is one."""
    documents = []
    for path in paths:
        text = _read_text(path)
        is_json = path.suffix.lower() in _JSON_LINES
        found = [
            text for text in (_records(path, text) if is_json else [text.strip().encode()]) if text
        ]
        if not found:
            raise ValueError(f"{path}: the file holds no text.")
        documents += found
    return documents


def python_documentation() -> list[bytes]:
    """Topics quote one another, so each paragraph is kept once: held-out text must be unseen."""
    seen: set[str] = set()
    documents = []
    for _, topic in sorted(topics.items()):
        paragraphs = [text for text in dict.fromkeys(topic.split("\n\n")) if text not in seen]
        seen.update(paragraphs)
        documents.append("\n\n".join(paragraphs).strip().encode())
    return [document for document in documents if document]


def _read_text(path: pathlib.Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a NUL byte, so not text. Save the file as UTF-8.")
    return text


def _records(path: pathlib.Path, text: str) -> Iterator[bytes]:
    # Not `splitlines`: it also splits at characters that JSON strings may hold.
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise ValueError(f"{where}: each line must be one JSON object ({reason}).") from None
        if not (isinstance(record, dict) and isinstance(record.get("text"), str)):
            raise ValueError(f'{where}: expected an object whose "text" field is a string.')
        try:
            yield record["text"].replace("\r\n", "\n").strip().encode()
        except UnicodeEncodeError:
            raise ValueError(f"{where}: the text holds half of a surrogate pair.") from None
