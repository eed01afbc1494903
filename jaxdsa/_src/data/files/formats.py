"""The formats of files that hold records. Any other file is one text."""

import pathlib
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from jaxdsa._src.data.files.arrow_records import read_arrow, read_parquet
from jaxdsa._src.data.files.json_records import read_json
from jaxdsa._src.data.files.streams import Record, inner_suffix
from jaxdsa._src.data.files.table_records import read_table


class Format(NamedTuple):
    """`read` takes a file and the columns that are wanted. It need not read the others."""

    read: Callable[[pathlib.Path, Collection[str]], Iterator[Record]]
    suffixes: tuple[str, ...]


FORMATS = {
    "json": Format(read_json, (".jsonl", ".ndjson", ".json")),
    "csv": Format(read_table, (".csv", ".tsv")),
    "parquet": Format(read_parquet, (".parquet",)),
    "arrow": Format(read_arrow, (".arrow", ".feather")),
}
FORMAT_NAMES = ("text", *FORMATS)


def format_by_name(path: pathlib.Path) -> str:
    suffix = inner_suffix(path)
    return next((name for name, format in FORMATS.items() if suffix in format.suffixes), "text")
