"""The rows of a run, from the command's options."""

import argparse
import importlib.metadata
import pathlib
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from jaxdsa._src.checkpoints.files import TOKENIZER_FILES, Checkpoint
from jaxdsa._src.training.data.byte_rows import ByteRows, python_documentation, reader_of
from jaxdsa._src.training.data.examples import Example, Text, examples_in
from jaxdsa._src.training.data.files import DataFile, Place, find_files
from jaxdsa._src.training.data.packed import PackedRows, Parts, RowShape
from jaxdsa._src.training.data.tokenizer import PART_CHARACTERS, Encoder

Rows = ByteRows | PackedRows

_ROWS_VERSION = 1  # Of those in the cache.


def byte_rows(options: argparse.Namespace, length: int, padded_to: int) -> ByteRows:
    read, apart = (
        reader_of(files, options.field) if files else None for files in _files_of(options)
    )
    return ByteRows(read or python_documentation, apart, length, padded_to)


def token_rows(
    options: argparse.Namespace, checkpoint: Checkpoint, vocabulary: int, shape: RowShape
) -> PackedRows:
    files, apart = _files_of(options)

    def read() -> tuple[Parts, Parts | None]:
        encoder = Encoder(checkpoint, options.trust_remote_code, vocabulary)
        training = _examples(files, options.field) if files else _documentation()
        held_out = encoder.encode(_examples(apart, options.field)) if apart else None
        shown = tqdm(training, "tokenising", unit=" documents", delay=2, mininterval=2)
        return encoder.encode(shown), held_out

    named = [[[str(x.path.resolve()), x.format] for x in some] for some in (files, apart)]
    recipe = [_ROWS_VERSION, named, options.field, str(checkpoint.file("config.json").parent)]
    paths = [file.path for file in files + apart]
    if checkpoint.commit is None:
        paths += filter(pathlib.Path.is_file, map(checkpoint.file, TOKENIZER_FILES))
    stamps: list[Any] = [[x.st_size, x.st_mtime_ns] for x in map(pathlib.Path.stat, paths)]
    stamps += [vocabulary, importlib.metadata.version("transformers")]
    return PackedRows.prepared(options.cache / "rows", recipe, stamps, shape, read)


def _files_of(options: argparse.Namespace) -> tuple[list[DataFile], list[DataFile]]:
    if len(options.field) > 2:
        raise ValueError("--field names a text or a chat, or twice a prompt and a completion.")
    apart = [*filter(None, [options.held_out])]
    others = [*apart, options.cache, *filter(None, [options.out])]
    return find_files(options.files, options.format, others), find_files(apart, options.format)


def _examples(files: list[DataFile], fields: list[str]) -> Iterator[tuple[Example, str]]:
    for file in files:
        for example, row in examples_in(file, fields, 16 * PART_CHARACTERS, Place()):
            yield example, row.where


def _documentation() -> Iterator[tuple[Example, str]]:
    return ((Text(document.decode()), "") for document, _ in python_documentation(0, Place()))
