"""A file of packed rows, any of which can be read and checked by itself.

It holds a record for each row, then the summary as JSON, then a footer with the summary's size and
checksum. Checksums start from the file's name and the row's number, so that no row passes in
another's place.
"""

import collections
import json
import os
import pathlib
import struct
import weakref
import zlib
from typing import IO, NamedTuple

import numpy as np

from jaxdsa._src.data.rows import Row, first_tokens

_FOOTER = struct.Struct("<II")
_BYTES_AT_ONCE = 2**20


class Summary(NamedTuple):
    """`sections` has the counts of each run of rows in the file. The last is the held-out one."""

    length: int
    length_for_all: int  # The default length if there were no rule for outliers.
    longest: int
    largest_token: int
    turn_ends: list[int]
    byte_entropy: float | None
    sections: list[collections.Counter[str]]


class DamagedRows(ValueError):
    """The file is not as it was written."""


def _record_type(length: int, largest_token: int) -> np.dtype:
    bits = "u1", (-(-length // 8),)
    tokens = "<u2" if largest_token < 2**16 else "<u4", (length,)
    fields = [("tokens", tokens), ("opens", bits), ("filled", bits), ("trained", bits)]
    return np.dtype([*fields, ("checksum", "<u4")])


def _checksum(key: str, number: int, stored: bytes | memoryview) -> int:
    return zlib.crc32(stored, zlib.crc32(f"{key} {number}".encode()))


class RowWriter:
    """`folder` is the file's own, where there is room for temporary files too."""

    def __init__(self, file: IO[bytes], key: str, folder: pathlib.Path) -> None:
        self._file, self._key, self.folder, self._count = file, key, folder, 0

    def begin(self, length: int, largest_token: int) -> None:
        self._record = _record_type(length, largest_token)

    def write(self, rows: Row) -> None:
        """The arrays are [rows, length]."""
        records = np.zeros(len(rows.tokens), self._record)
        records["tokens"] = rows.tokens
        records["opens"] = np.packbits(first_tokens(rows.segment_ids), axis=-1)
        records["filled"] = np.packbits(rows.segment_ids > 0, axis=-1)
        records["trained"] = np.packbits(rows.trained, axis=-1)
        stored = enumerate(records.view(np.uint8).reshape(len(records), -1), start=self._count)
        records["checksum"] = [_checksum(self._key, n, record[:-4].data) for n, record in stored]
        self._file.write(records.tobytes())
        self._count += len(records)

    def finish(self, summary: Summary) -> None:
        stored = json.dumps(summary._asdict()).encode()
        self._file.write(stored + _FOOTER.pack(len(stored), _checksum(self._key, -1, stored)))


class RowFile:
    """Opening checks the whole file. It stays open, so deleting it does not disturb a run."""

    def __init__(self, path: pathlib.Path, key: str) -> None:
        self.path, self._key = path, key
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size
        self.summary = self._read_summary()
        self._record = _record_type(self.summary.length, self.summary.largest_token)
        count = sum(section["rows"] for section in self.summary.sections)
        step = max(_BYTES_AT_ONCE // self._record.itemsize, 1)
        for first in range(0, count, step):
            self._records(first, min(step, count - first))

    def row(self, number: int) -> Row:
        (record,) = self._records(number, 1)
        opens, filled, trained = (
            np.unpackbits(record[name], count=self.summary.length).astype(bool)
            for name in ("opens", "filled", "trained")
        )
        segment_ids = np.cumsum(opens, dtype=np.int32) * filled
        return Row(record["tokens"].astype(np.int32), segment_ids, trained)

    def _read_summary(self) -> Summary:
        end = self.size - _FOOTER.size
        size, checksum = _FOOTER.unpack(self._read(end, _FOOTER.size))
        stored = self._read(end - size, size)
        if not stored or _checksum(self._key, -1, stored) != checksum:
            raise self._damaged()
        fields = json.loads(stored)
        fields["sections"] = [collections.Counter(counts) for counts in fields["sections"]]
        return Summary(**fields)

    def _records(self, first: int, count: int) -> np.ndarray:
        size = self._record.itemsize
        stored = memoryview(self._read(first * size, count * size))
        records = np.frombuffer(stored, self._record)
        for place, checksum in enumerate(records["checksum"].tolist()):
            record = stored[place * size : (place + 1) * size - 4]
            if _checksum(self._key, first + place, record) != checksum:
                raise self._damaged()
        return records

    def _read(self, offset: int, size: int) -> bytes:
        if offset < 0 or len(stored := os.pread(self._descriptor, size, offset)) < size:
            raise self._damaged()
        return stored

    def _damaged(self) -> DamagedRows:
        return DamagedRows(f"{self.path}: the cached rows are damaged. Start again to remake them.")
