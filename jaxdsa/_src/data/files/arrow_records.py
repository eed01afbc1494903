"""Parquet and Arrow files, with the meaning that Hugging Face's `datasets` gives their columns."""

import contextlib
import datetime
import decimal
import json
import os
import pathlib
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from jaxdsa._src.data.files.streams import Record, naming_errors

if TYPE_CHECKING:
    import pyarrow

_ROWS_AT_ONCE = 64
_LISTS = "List", "LargeList", "Sequence"


def read_parquet(path: pathlib.Path, columns: Collection[str]) -> Iterator[Record]:
    import pyarrow.parquet

    with _reading(path, "Parquet"), pyarrow.OSFile(os.fsencode(path)) as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        wanted = [name for name in file.schema_arrow.names if name in columns]
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False)
        yield from _records(path, file.schema_arrow, batches, wanted)


def read_arrow(path: pathlib.Path, columns: Collection[str]) -> Iterator[Record]:
    import pyarrow.ipc

    with _reading(path, "Arrow"), path.open("rb") as stream:
        if stream.peek(6).startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(stream)
        wanted = [name for name in reader.schema.names if name in columns]
        yield from _records(path, reader.schema, batches, wanted)


@contextlib.contextmanager
def _reading(path: pathlib.Path, format: str) -> Iterator[None]:
    import pyarrow

    with naming_errors(path):
        path.open("rb").close()  # From here on, an OSError is Arrow's word for a damaged file.
    try:
        yield
    except (OSError, pyarrow.ArrowException, UnicodeError, json.JSONDecodeError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"{path}: not a whole {format} file ({reason})") from None
    except RecursionError:
        raise ValueError(f"{path}: the JSON in a column is nested too deeply.") from None


def _records(
    path: pathlib.Path,
    schema: "pyarrow.Schema",
    batches: Iterable["pyarrow.RecordBatch"],
    wanted: list[str],
) -> Iterator[Record]:
    """Other columns may hold images, so only their names are read, for errors to list."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features") or {}
    types = {field.name: field.type for field in schema}
    count = 0
    for batch in batches:
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            for row in batch.select(wanted).slice(start, _ROWS_AT_ONCE).to_pylist():
                content: dict[str, object] = dict.fromkeys(types, ...)
                for name in wanted:
                    content[name] = _as_json(row[name], types[name], features.get(name))
                count += 1
                yield Record(content, f"{path}, row {count}")


def _as_json(value: object, arrow_type: "pyarrow.DataType", feature: object) -> object:
    """`feature` is what `datasets` has noted about the value in the file's metadata, if any."""
    import pyarrow

    noted = feature if isinstance(feature, dict) else {}
    if isinstance(value, str):
        is_json = getattr(arrow_type, "extension_name", None) == "arrow.json"
        return json.loads(value) if is_json or noted.get("_type") == "Json" else value
    if isinstance(value, int) and noted.get("_type") == "ClassLabel":
        return noted["names"][value] if 0 <= value < len(noted["names"]) else None
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if isinstance(value, dict):
        # A struct gives each message, or each call's arguments, the fields of all others as nulls.
        return {
            name: _as_json(item, arrow_type.field(name).type, _field_feature(noted, name))
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        if pyarrow.types.is_map(arrow_type):
            return {key: _as_json(item, arrow_type.item_type, None) for key, item in value}
        inner = feature[0] if isinstance(feature, list) else noted.get("feature")
        if pyarrow.types.is_integer(arrow_type.value_type) and "names" not in (inner or {}):
            return value  # Token ids are too many to visit one by one.
        return [_as_json(item, arrow_type.value_type, inner) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return float(value) if isinstance(value, decimal.Decimal) else value


def _field_feature(feature: dict[str, object], name: str) -> object:
    inner = feature.get("feature")
    if feature.get("_type") in _LISTS and isinstance(inner, dict):
        return [inner.get(name)]  # A `Sequence` of structs is stored as a struct of lists.
    return feature.get(name)
