"""Users' data files: finding them, their formats, and their rows."""

import contextlib
import io
import json
import pathlib
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

LONGEST_ROW = 2**26  # In characters.

_COMPRESSED = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # Bytes that are not UTF-8 are read as the latter.
_TOO_LONG = (
    f"a row may have at most {LONGEST_ROW:,} characters. Split it, or save it as a text file"
)


class Place(NamedTuple):
    file: int = 0
    offset: int = 0
    line: int = 1


class Row(NamedTuple):
    content: Any  # As JSON has it. In a text file, a part of the text.
    where: str
    here: Callable[[], tuple[int, int]]  # The next offset and line. Asking costs more than a row.


class DataFile(NamedTuple):
    path: pathlib.Path
    format: str  # "text", "lines", "array" or "parquet"

    @property
    def is_seekable(self) -> bool:
        return self.format in ("text", "lines") and self.path.suffix.lower() not in _COMPRESSED

    def rows(self, fields: Collection[str], longest: int, start: Place) -> Iterator[Row]:
        """A text file is cut every `longest` characters. Other than `fields` may be left out."""
        if self.format in ("text", "lines"):
            return self._text_rows(longest, start)
        is_array = self.format == "array"
        found = self._array_rows() if is_array else self._parquet_rows(fields)
        return (Row(x, f"{self.path}, row {n}", lambda: (0, 0)) for n, x in enumerate(found, 1))

    def _text_rows(self, longest: int, start: Place) -> Iterator[Row]:
        def here() -> tuple[int, int]:
            return file.tell(), line

        (_, offset, line), is_text = start, self.format == "text"
        with _opened(self.path) as file:
            if offset:
                file.seek(offset)
            while text := file.read(longest) if is_text else file.readline(LONGEST_ROW + 1):
                _check_is_text(text, self.path, line)
                where, line = f"{self.path}, line {line}", line + text.count("\n")
                if is_text or not text.isspace():
                    yield Row(text if is_text else _parsed(text, where), where, here)

    def _array_rows(self) -> Iterator[Any]:
        import ijson

        with _opened(self.path) as file:
            stream, count = _Checked(file, self.path), 0
            try:
                for row in ijson.items(stream, "item", use_float=True):
                    stream.since_last_row, count = 0, count + 1
                    yield row
            except ijson.JSONError as error:
                reason = str(error).splitlines()[0]
                raise ValueError(
                    f"{self.path}, after row {count}: the JSON array is malformed ({reason})."
                ) from None

    def _parquet_rows(self, fields: Collection[str]) -> Iterator[Any]:
        import pyarrow.parquet

        try:
            file = pyarrow.parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False)
            columns = [name for name in file.schema_arrow.names if name in fields] or None
            for batch in file.iter_batches(64, columns=columns, use_threads=False):
                for row in batch.to_pylist():
                    yield {name: _without_nulls(value) for name, value in row.items()}
        except (OSError, pyarrow.ArrowException, UnicodeError) as error:
            reason = " ".join(str(error).split())
            raise ValueError(f"{self.path}: not a whole Parquet file ({reason})") from None


def find_files(
    paths: Sequence[pathlib.Path], format: str | None, apart: Sequence[pathlib.Path] = ()
) -> list[DataFile]:
    """Folders give their files by name, without what lies within them and is `apart`."""
    found = []
    for path in paths:
        if path.is_dir():
            within = [x.resolve() for x in apart if x.resolve().is_relative_to(path.resolve())]
            found += _files_in(path, within)
        elif path.exists() and not path.is_file():
            raise ValueError(f"{path}: a pipe cannot be read again. Save its text to a file.")
        else:
            found.append(path)
    return [DataFile(path, _format_of(path, format)) for path in found]


def _files_in(folder: pathlib.Path, apart: list[pathlib.Path]) -> list[pathlib.Path]:
    def is_data(path: pathlib.Path) -> bool:
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        elsewhere = any(map(path.resolve().is_relative_to, apart))
        return not hidden and not elsewhere and path.is_file() and path.stat().st_size > 0

    files = sorted(filter(is_data, folder.rglob("*")))
    if any(map(_named_format, files)):  # A data set's card is no data.
        files = [path for path in files if path.stem.upper() not in ("README", "LICENSE")]
    if not files:
        raise ValueError(f"{folder}: the folder holds no files with data.")
    return files


def _named_format(path: pathlib.Path) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return _FORMATS.get(inner.suffix.lower())


def _format_of(path: pathlib.Path, given: str | None) -> str:
    if (format := given or _named_format(path)) in ("text", "parquet"):
        return format
    with _opened(path) as file:
        start = file.read(4096).lstrip()
    if format:
        return "array" if start.startswith("[") else "lines"
    if re.match(r'(\[\s*)?\{\s*"', start):
        advice = "Give --format json to read its rows, or --format text to silence this."
        print(
            f"jaxdsa: warning: {path} looks like JSON, but is read as text. {advice}",
            file=sys.stderr,
        )
    return "text"


@contextlib.contextmanager
def _opened(path: pathlib.Path) -> Iterator[TextIO]:
    try:
        stream: Any = path.open("rb")
        if compression := _COMPRESSED.get(path.suffix.lower()):
            import pyarrow

            stream = pyarrow.CompressedInputStream(stream, compression)
        with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as file:
            yield file
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}.") from None


class _Checked:
    """Text as bytes for a parser, which would hold a row of any length."""

    def __init__(self, file: TextIO, path: pathlib.Path) -> None:
        self._file, self._path, self._line, self.since_last_row = file, path, 1, 0

    def read(self, count: int) -> bytes:
        if self.since_last_row > LONGEST_ROW:
            raise ValueError(f"{self._path}, line {self._line}: {_TOO_LONG}.")
        # The parser goes over an unfinished string again with each piece, so pieces grow.
        text = self._file.read(count and max(count, self.since_last_row // 4))
        _check_is_text(text, self._path, self._line)
        self._line += text.count("\n")
        self.since_last_row += len(text)
        return text.encode()


def _check_is_text(text: str, path: pathlib.Path, line: int) -> None:
    if bad := _NOT_TEXT.search(text):
        line += text.count("\n", 0, bad.start())
        fault = "a NUL byte, so not text" if bad[0] == "\0" else "not UTF-8 text"
        raise ValueError(
            f"{path}, line {line}: {fault}. Save text as UTF-8, and name other files .gz, .zst or "
            ".parquet."
        )


def _without_nulls(value: Any) -> Any:
    """Parquet gives each message, or each call's arguments, the fields of all others as nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(x) for name, x in value.items() if x is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _parsed(line: str, where: str) -> Any:
    if len(line) > LONGEST_ROW:
        raise ValueError(f"{where}: {_TOO_LONG}.")
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise ValueError(f"{where}: each line must be one JSON object ({reason}).") from None
