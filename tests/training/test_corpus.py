import functools
import itertools
import json
import tracemalloc

import chex
import numpy as np
import pytest

from jaxdsa import from_layout
from jaxdsa._src.training import batches
from jaxdsa._src.training import corpus as corpus_module
from jaxdsa._src.training.batches import START, Batcher, Cursor
from jaxdsa._src.training.corpus import Corpus
from jaxdsa._src.training.text import read_documents


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(corpus_module, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(corpus_module, "_WINDOW_BLOCKS", 3)
    monkeypatch.setattr(batches, "_PIECES_AT_ONCE", 16)


def corpus_of(folder, *texts, length=64):
    paths = [
        folder / f"{number}.{'jsonl' if x[0] == '{' else 'txt'}" for number, x in enumerate(texts)
    ]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, "utf-8")
    return Corpus(functools.partial(read_documents, paths), length)


def numbers(count):
    return ",".join(map(str, range(count)))


def take(iterator, count):
    return list(itertools.islice(iterator, count))


@pytest.mark.parametrize("texts", [["ab"], ["x" * 999, "y"], [numbers(3000), "é" * 1777]], ids=len)
def test_every_byte_is_held_out_or_trained_on_once_in_each_pass(tmp_path, texts):
    corpus = corpus_of(tmp_path, *texts)
    held_out, training = list(corpus.held_out()), corpus.shuffled_forever(0)
    assert len(held_out) == -(-(corpus.pieces - 1) // 20)
    for _ in range(2):
        seen = held_out + take(training, corpus.pieces - len(held_out))
        assert sorted(b"".join(seen)) == sorted("".join(texts).encode())

    packed = list(Batcher(3, 64, 1, 1, "contiguous").once(held_out))
    tokens = np.concatenate([batch.tokens[batch.segment_ids != 0] for batch in packed])
    assert bytes(tokens[tokens != START].tolist()) == b"".join(held_out)
    assert {batch.tokens.shape for batch in packed} == {(3, 64)}


def test_every_cursor_continues_the_same_batches(tmp_path):
    records = "\n".join(json.dumps({"text": numbers(n)}) for n in range(1, 45))
    corpus, batcher = corpus_of(tmp_path, records, numbers(900)), Batcher(5, 64, 4, 2, "zigzag")
    unbroken = take(batcher.training(corpus, 7, Cursor()), 50)  # More than two passes.
    for done, (_, cursor) in enumerate(unbroken[:-2], start=1):
        resumed = take(batcher.training(corpus, 7, cursor), 2)
        chex.assert_trees_all_equal(resumed, unbroken[done : done + 2])


def test_the_rows_do_not_depend_on_the_devices(tmp_path):
    corpus = corpus_of(tmp_path, *map(numbers, range(1, 20)))

    def first_rows(ranks, layout):
        batch, _ = next(Batcher(4, 64, 8, ranks, layout).training(corpus, 0, Cursor()))
        return from_layout(batch[:2], ranks, layout=layout, document_offsets=batch[2])

    meshes = (4, "zigzag_per_document"), (2, "zigzag_per_document"), (8, "zigzag")
    chex.assert_trees_all_equal(*itertools.starmap(first_rows, meshes))


def test_memory_does_not_hold_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "_BLOCK_BYTES", 20_000)
    (tmp_path / "large.txt").write_text("0123456789" * 1_000_000)
    tracemalloc.start()
    try:
        corpus = Corpus(functools.partial(read_documents, [tmp_path / "large.txt"]), 1024)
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
