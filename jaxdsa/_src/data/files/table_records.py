"""Tables with commas, semicolons or tabs. The first line names the columns, and cells stay text."""

import csv
import itertools
import json
import pathlib
import re
from collections.abc import Collection, Iterator

from jaxdsa._src.data.files import streams
from jaxdsa._src.data.files.streams import Record, lines_of, open_text

_DELIMITERS = ",;\t"
_NO_DELIMITER = "\x1f"  # The csv module needs one even for a single column.
_NO_HEADER = re.compile(r'(sep=.|[\s,;"]*)\s*')  # A note to Excel, or a row of empty cells.


def read_table(path: pathlib.Path, columns: Collection[str]) -> Iterator[Record]:
    # The module has one limit for the whole process, and the default is below a long document.
    csv.field_size_limit(max(csv.field_size_limit(), streams.LONGEST_RECORD))
    with open_text(path) as file:
        lines = lines_of(file, path)
        skipped = 0
        for first in lines:
            if not _NO_HEADER.fullmatch(first):
                break
            skipped += 1
        else:
            return
        delimiter = _delimiter(first, columns)
        reader = csv.reader(
            itertools.chain([first], lines),
            delimiter=delimiter,
            skipinitialspace=f"{delimiter} " in first,
            strict=True,
        )
        where = f"{path}, line {skipped + 1}"
        try:
            header = next(reader)
            names = _column_names(header, columns, where)
            where = f"{path}, line {skipped + reader.line_num + 1}"
            for cells in reader:
                # Tables that were joined end to end repeat their header.
                if cells != header and any(cell.strip() for cell in cells):
                    yield Record(_named_cells(names, cells, where), where)
                where = f"{path}, line {skipped + reader.line_num + 1}"
        except csv.Error as error:
            reason = str(error).replace(f"'{_NO_DELIMITER}'", "the line's end").replace("\t", "\\t")
            raise ValueError(
                f"{where}: the table is malformed ({reason}). A cell that opens with a quote must "
                "end with one, and double those within it."
            ) from None


def _delimiter(header: str, columns: Collection[str]) -> str:
    """The one that finds the most of the wanted columns, and then the most columns."""

    def merit(delimiter: str) -> tuple[int, int]:
        cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        return sum(_name(cell, columns) in columns for cell in cells), len(cells)

    return max(_NO_DELIMITER + _DELIMITERS, key=merit)


def _name(cell: str, columns: Collection[str]) -> str:
    """People type headers with capitals and stray spaces."""
    name = cell.strip()
    if name in columns:
        return name
    return next((x for x in sorted(columns) if x.casefold() == name.casefold()), name)


def _column_names(header: list[str], columns: Collection[str], where: str) -> list[str]:
    exact = [cell.strip() for cell in header]
    names = []
    for cell in exact:
        name = _name(cell, columns)
        names.append(cell if name in exact else name)
    if not any(name in columns for name in names):
        quoted = ", ".join(json.dumps(name, ensure_ascii=False) for name in names)
        raise ValueError(
            f"{where}: the first line must name the columns to read; it has {quoted:.300}. --field "
            "names a text, or twice a prompt and a completion."
        )
    for name in names:
        if name in columns and names.count(name) > 1:
            raise ValueError(f'{where}: the table has two columns named "{name}".')
    return names


def _named_cells(names: list[str], cells: list[str], where: str) -> dict[str, str]:
    named = max(number for number, name in enumerate(names, start=1) if name)
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise ValueError(
            f"{where}: the header is {named} wide, and this row {len(cells)}. The "
            "first line must name the columns, and a cell with a delimiter or a line break needs "
            "quotes."
        )
    return dict(zip(names[:named], cells, strict=False))
