"""JSON Lines, one array of objects, or indented objects one after another."""

import json
import pathlib
import re
from collections.abc import Collection, Iterator
from typing import TextIO

from jaxdsa._src.data.files.streams import Record, check_size, lines_of, open_text

_CHUNK = 2**16  # In characters.
_NOT_SPACE = re.compile(r"\S")


def _constant(name: str) -> float | None:
    """pandas holds a missing value as NaN, and Python's `json` writes it so."""
    return None if name == "NaN" else float(name)


_DECODER = json.JSONDecoder(parse_constant=_constant)


def read_json(path: pathlib.Path, columns: Collection[str]) -> Iterator[Record]:
    with open_text(path) as file:
        start = file.read(_CHUNK).lstrip()
    with open_text(path) as file:
        if start.startswith("["):
            yield from _array(_Scanner(file, path))
        elif _is_indented(start):
            scanner = _Scanner(file, path)
            while scanner.next_character():
                yield scanner.record()
        else:
            yield from _lines(file, path)


def _is_indented(start: str) -> bool:
    """Whether the first object goes on past its line."""
    line, newline, _ = start.partition("\n")
    line = line.rstrip()
    return bool(newline) and line.endswith(("{", "[", ",")) and not line.endswith("},")


def _lines(file: TextIO, path: pathlib.Path) -> Iterator[Record]:
    for number, line in enumerate(lines_of(file, path), start=1):
        if line.isspace():
            continue
        where = f"{path}, line {number}"
        try:
            content = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            reason = _reason(error)
            raise ValueError(f"{where}: each line must be one JSON object ({reason}).") from None
        yield Record(content, where)


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "It is nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return str(error)


class _Scanner:
    """Parses one value after another, and holds little more of the file than one of them."""

    def __init__(self, file: TextIO, path: pathlib.Path) -> None:
        self._file, self._path = file, path
        self._text, self._position, self._line, self._count = "", 0, 1, 0

    def next_character(self) -> str:
        """Skips white space. The result is empty at the file's end."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        is_next = self.next_character() == character
        if is_next:
            self._move_to(self._position + 1)
        return is_next

    def record(self) -> Record:
        self.next_character()
        self._count += 1
        where = f"{self._path}, line {self._line}, row {self._count}"
        while True:
            try:
                content, end = _DECODER.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault before a line's end is not due to the chunk's.
                if "\n" not in self._text[error.pos :]:
                    check_size(len(self._text) - self._position, where)
                    if self._read_more():
                        continue
                self._move_to(error.pos)
                raise self.malformed(_reason(error)) from None
            except (ValueError, RecursionError) as error:
                raise self.malformed(_reason(error)) from None
        check_size(end - self._position, where)
        self._move_to(end)
        return Record(content, where)

    def malformed(self, reason: str) -> ValueError:
        return ValueError(f"{self._path}, line {self._line}: the JSON is malformed ({reason}).")

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """An unfinished value is parsed again from its start, so what we hold of it doubles."""
        rest = self._text[self._position :]
        more = self._file.read(max(len(rest), _CHUNK))
        if more:
            self._text, self._position = rest + more, 0
        return bool(more)


def _array(scanner: _Scanner) -> Iterator[Record]:
    scanner.take("[")
    while not scanner.take("]"):
        yield scanner.record()
        if not scanner.take(",") and scanner.next_character() != "]":
            raise scanner.malformed("Expecting ',' or ']'")
    if scanner.next_character():
        raise scanner.malformed("There is more after the array")
