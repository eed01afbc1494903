"""Which of a folder's files are data."""

import codecs
import contextlib
import itertools
import json
import pathlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from jaxdsa._src.data.files.formats import FORMATS, format_by_name
from jaxdsa._src.data.files.forms import Forms
from jaxdsa._src.data.files.streams import Record, inner_suffix, naming_errors, open_bytes

# These hold settings and odd tables as often as data, so their content decides.
_DOUBTFUL_SUFFIXES = ".json", ".csv", ".tsv"
_PROSE_SUFFIXES = ".txt", ".text", ".raw", ".tokens"
_CODE = re.compile(
    r"\.(py|[jt]sx?|[ch](pp)?|cc|cuh?|cs|rs|go|java|kt|scala|swift|rb|php|lua|jl|sh)"
)
# With so many files of code, and so many times their size, files of rows are the code's fixtures.
_FEWEST_SOURCES, _SOURCES_RATIO = 8, 4
_CARD = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.I)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_EVALUATION = re.compile(
    r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(?![a-z])", re.I
)
_PLAINLY_EVALUATION = re.compile(r"(^|/)(test|val(id(ation)?)?|eval)([-./]|_?\d|$)", re.I)

_Content = Literal["rows", "settings", "unknown", "other"]


class LeftOut(NamedTuple):
    path: pathlib.Path
    reason: str


class DataFolder:
    """`files` maps those that are data to their formats, and `left_out` has all the others."""

    def __init__(
        self,
        root: pathlib.Path,
        format: str | None,
        forms: Forms,
        exclude: Collection[pathlib.Path],
    ) -> None:
        self._root, self._forms, self._exclude = root, forms, exclude
        self.left_out: list[LeftOut] = []
        self.files = {path: format_by_name(path) for path in self._walk(root, {})}
        if format is None:
            self._choose_by_content()
        elif format == "text":
            self._choose_texts()
        else:
            self._choose_format(format)

    def leave_out_evaluation(self) -> None:
        """In source code, a test is code like any other, so only rows and prose are left out."""
        names = {
            path: path.relative_to(self._root).as_posix()
            for path, format in self.files.items()
            if format != "text" or inner_suffix(path) in _PROSE_SUFFIXES
        }
        # Beside a training split, the word may stand anywhere in a name, as in `wiki.test.raw`.
        has_splits = any(map(_TRAINING.search, names.values()))
        pattern = _EVALUATION if has_splits else _PLAINLY_EVALUATION

        def is_evaluation(path: pathlib.Path) -> bool:
            for part in reversed(names.get(path, "").split("/")):
                if _PLAINLY_EVALUATION.search(part):
                    return True
                if _TRAINING.search(part):
                    return False
                if pattern.search(part):
                    return True
            return False

        self._leave_out(is_evaluation, "named as evaluation data, which --held-out would take")

    def _walk(
        self, folder: pathlib.Path, seen: dict[pathlib.Path, pathlib.Path]
    ) -> Iterator[pathlib.Path]:
        """By name, at any depth and through links. `seen` stops links that lead in a circle."""
        seen[folder.resolve()] = folder
        with naming_errors(folder):
            paths = sorted(folder.iterdir())
        for path in paths:
            if reason := self._reason_to_skip(path, seen):
                self.left_out.append(LeftOut(path, reason))
            elif path.is_dir():
                yield from self._walk(path, seen)
            else:
                seen[path.resolve()] = path
                yield path

    def _reason_to_skip(self, path: pathlib.Path, seen: Collection[pathlib.Path]) -> str | None:
        if path.name.startswith(".") or path.name == "__MACOSX":
            return "hidden"
        with naming_errors(path):
            if not path.exists():
                raise ValueError(f"{path}: the link leads to nothing.")
            target = path.resolve()
            if target in self._exclude:
                return "the run's own folder or cache"
            if target in seen or (
                path.is_symlink() and self._root.resolve().is_relative_to(target)
            ):
                return "already reached by another path"
            if path.is_dir():
                return None
            if not path.is_file():
                return "not a regular file"
            return None if path.stat().st_size else "empty"

    def _choose_by_content(self) -> None:
        contents = {path: self._content(path) for path in self.files}
        rows = [path for path in contents if contents[path] == "rows"]
        if not rows:
            # If most of the folder is tables, reading them will say which fields they have.
            unknown = [path for path in contents if contents[path] == "unknown"]
            whole = _size(path for path in contents if not _CARD.fullmatch(path.name))
            if self._forms.fields or 2 * _size(unknown) > whole:
                rows = unknown
        if not rows or self._is_source_code_beside(rows):
            self._leave_out(
                lambda path: contents[path] in ("rows", "unknown"),
                "rows or a table, among far more text",
            )
            self._choose_texts()
            return
        suffixes = {inner_suffix(path) for path in rows}

        def is_other(path: pathlib.Path) -> bool:
            # A damaged shard is kept, so that it stops the command.
            return contents[path] == "settings" or inner_suffix(path) not in suffixes

        self._leave_out(is_other, "not rows, beside files of rows")
        self._leave_out(_is_working_file, "a working file of a saved data set")

    def _is_source_code_beside(self, rows: list[pathlib.Path]) -> bool:
        names = (path.relative_to(self._root).as_posix() for path in rows)
        if self._forms.fields or any(map(_TRAINING.search, names)):
            return False
        code = [path for path in self.files if _CODE.fullmatch(path.suffix)]
        return len(code) >= _FEWEST_SOURCES and _size(code) >= _SOURCES_RATIO * _size(rows)

    def _choose_texts(self) -> None:
        self.files = dict.fromkeys(self.files, "text")
        self._leave_out(_is_binary, "not text")

    def _choose_format(self, format: str) -> None:
        """Files that are named for the format show that those with other suffixes are not in it."""
        named = {
            x for x in self.files if self.files[x] == format and self._content(x) != "settings"
        }

        def is_other(path: pathlib.Path) -> bool:
            if path in named:
                return False
            if _CARD.fullmatch(path.name) or self.files[path] != "text":
                return True
            return bool(named and inner_suffix(path))

        self._leave_out(is_other, "not rows, beside files of rows")
        self._leave_out(_is_working_file, "a working file of a saved data set")
        self.files = dict.fromkeys(self.files, format)

    def _content(self, path: pathlib.Path) -> _Content:
        format = self.files[path]
        if format == "text":
            return "unknown" if holds_json_rows(path, self._forms) else "other"
        if inner_suffix(path) not in _DOUBTFUL_SUFFIXES:
            return "rows"
        if (first := _first_records(path, format, self._forms)) is None:
            return "unknown"
        if any(map(self._forms.recognises, first)):
            return "rows"
        return "settings" if format == "json" and len(first) < 2 else "unknown"

    def _leave_out(self, applies: Callable[[pathlib.Path], bool], reason: str) -> None:
        for path in [path for path in self.files if applies(path)]:
            del self.files[path]
            self.left_out.append(LeftOut(path, reason))


def holds_json_rows(path: pathlib.Path, forms: Forms) -> bool:
    """Whatever its name. A notebook or a file of settings, which is a single object, does not."""
    with open_bytes(path) as file:
        if not file.read(4096).lstrip(codecs.BOM_UTF8 + b"[ \t\r\n").startswith(b"{"):
            return False
    first = _first_records(path, "json", forms) or []
    return len(first) > 1 or any(map(forms.recognises, first))


def _first_records(path: pathlib.Path, format: str, forms: Forms) -> list[Record] | None:
    """Up to two, or None if the file is malformed."""
    try:
        return list(itertools.islice(FORMATS[format].read(path, forms.columns), 2))
    except ValueError:
        return None


def _size(paths: Iterable[pathlib.Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _is_binary(path: pathlib.Path) -> bool:
    """Such as the images and compiled files among source code."""
    if inner_suffix(path) in _PROSE_SUFFIXES:
        return False
    with open_bytes(path) as file:
        return b"\0" in file.read(8192)


def _is_working_file(path: pathlib.Path) -> bool:
    """`datasets` lists a saved data set's shards, and later writes what it maps beside them."""
    if path.suffix == ".arrow":
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            state = json.loads(path.with_name("state.json").read_bytes())
            return path.name not in [shard["filename"] for shard in state["_data_files"]]
    return False
