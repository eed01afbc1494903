import itertools
import json
import tracemalloc

import chex
import numpy as np
import pytest

from jaxdsa import ContextParallel, from_layout
from jaxdsa._src.training.batches import TRAINED, Cursor, Feeder, split_codes
from jaxdsa._src.training.data import byte_rows
from jaxdsa._src.training.data import corpus as corpus_module
from jaxdsa._src.training.data.byte_rows import ByteRows, reader_of
from jaxdsa._src.training.data.corpus import Corpus
from jaxdsa._src.training.data.files import find_files
from tests.support import cpu_mesh


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(corpus_module, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(corpus_module, "_WINDOW_BLOCKS", 3)
    monkeypatch.setattr(byte_rows, "_PIECES_AT_ONCE", 16)


def reader(folder, *texts):
    paths = [
        folder / f"{number}.{'jsonl' if x[0] == '{' else 'txt'}" for number, x in enumerate(texts)
    ]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, "utf-8")
    return reader_of(find_files(paths, None), ())


def corpus_of(folder, *texts):
    return Corpus(reader(folder, *texts), 64)


def numbers(count):
    return ",".join(map(str, range(count)))


def take(iterator, count):
    return list(itertools.islice(iterator, count))


@pytest.mark.parametrize("texts", [["ab"], ["x" * 999, "y"], [numbers(3000), "é" * 1777]], ids=len)
def test_every_byte_is_held_out_or_trained_on_once_in_each_pass(tmp_path, texts):
    corpus = (rows := ByteRows(reader(tmp_path, *texts), None, 64, 1)).corpus
    held_out, training = list(corpus.held_out()), corpus.shuffled_forever(0)
    assert len(held_out) == -(-(corpus.pieces - 1) // 20)
    for _ in range(2):
        seen = held_out + take(training, corpus.pieces - len(held_out))
        assert sorted(b"".join(seen)) == sorted("".join(texts).encode())

    tokens, roles = split_codes(np.stack([row() for row in rows.held_out(3)]))
    assert bytes(tokens[roles == TRAINED].tolist()) == b"".join(held_out) and tokens.shape[1] == 64


def test_a_held_out_file_leaves_all_of_the_text_for_training(tmp_path):
    (tmp_path / "apart").mkdir()
    rows = ByteRows(reader(tmp_path, "a" * 630), reader(tmp_path / "apart", "bc"), 64, 1)
    assert rows.rows_in_epoch == 10
    assert [split_codes(row())[0][1:4].tolist() for row in rows.held_out(1)] == [[*b"bc", 0]]


def test_every_cursor_continues_the_same_batches(tmp_path):
    records = "\n".join(json.dumps({"text": numbers(n)}) for n in range(1, 45))
    rows = ByteRows(reader(tmp_path, records, numbers(900)), None, 64, 4)

    def after(cursor, count):
        return [(row(), cursor) for row, cursor in take(rows.training(7, cursor), count)]

    unbroken = after(Cursor(), 250)  # More than two passes.
    for done in range(5, 240, 5):
        chex.assert_trees_all_equal(after(unbroken[done - 1][1], 10), unbroken[done : done + 10])


def test_the_rows_do_not_depend_on_the_devices(tmp_path):
    rows = ByteRows(reader(tmp_path, *map(numbers, range(1, 20))), None, 64, 8)

    def first_rows(ranks, layout):
        feeder = Feeder(4, 64, 8, 1, ContextParallel("cp", layout=layout), cpu_mesh(cp=ranks))
        batch = feeder.batch([row for row, _ in take(rows.training(0, Cursor()), 4)], 1)
        *stored, offsets = (None if x is None else np.asarray(x)[0] for x in batch)
        return from_layout(stored, ranks, layout=layout, document_offsets=offsets)

    meshes = (4, "zigzag_per_document"), (2, "zigzag_per_document"), (8, "zigzag")
    chex.assert_trees_all_equal(*itertools.starmap(first_rows, meshes))


def test_memory_does_not_hold_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "_BLOCK_BYTES", 20_000)
    (tmp_path / "large.txt").write_text("0123456789" * 1_000_000)
    tracemalloc.start()
    try:
        corpus = Corpus(reader_of(find_files([tmp_path / "large.txt"], None), ()), 1024)
        read = sum(map(len, itertools.islice(corpus.shuffled_forever(0), corpus.pieces)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert read > 9_900_000 and peak < 1_000_000


def test_a_file_that_changes_is_noticed(tmp_path):
    corpus = corpus_of(tmp_path, numbers(100))
    corpus_of(tmp_path, numbers(100).replace("7", "8"))
    with pytest.raises(ValueError, match="has changed since training began"):
        next(corpus.shuffled_forever(0))


def test_byte_entropy(tmp_path):
    assert corpus_of(tmp_path, "abc", "d").byte_entropy() == pytest.approx(np.log(4))
