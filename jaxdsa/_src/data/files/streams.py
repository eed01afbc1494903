"""What all formats share: the record, the limit on its size, and opening a file as text."""

import contextlib
import io
import pathlib
from collections.abc import Iterator
from typing import NamedTuple, TextIO

LONGEST_RECORD = 2**26  # In characters.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}


class Record(NamedTuple):
    """One row of a file, as JSON would hold it, and its place for errors."""

    content: object
    where: str


def inner_suffix(path: pathlib.Path) -> str:
    """The suffix before that of the compression, in lower case."""
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


@contextlib.contextmanager
def naming_errors(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}.") from None


@contextlib.contextmanager
def open_bytes(path: pathlib.Path) -> Iterator[io.BufferedReader]:
    with naming_errors(path), path.open("rb") as file:
        if compression := COMPRESSIONS.get(path.suffix.lower()):
            import pyarrow

            yield pyarrow.CompressedInputStream(file, compression)
        else:
            yield file


@contextlib.contextmanager
def open_text(path: pathlib.Path) -> Iterator[TextIO]:
    try:
        with open_bytes(path) as stream, io.TextIOWrapper(stream, "utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text.") from None


def lines_of(file: TextIO, path: pathlib.Path) -> Iterator[str]:
    """Refuses a line that is too long before it is in memory whole."""
    number = 1
    while line := file.readline(LONGEST_RECORD + 1):
        check_size(len(line), f"{path}, line {number}")
        yield line
        number += 1


def check_size(characters: int, where: str) -> None:
    if characters > LONGEST_RECORD:
        raise ValueError(
            f"{where}: a row may have at most {LONGEST_RECORD:,} characters. Split it, or save it "
            "as a text file."
        )
