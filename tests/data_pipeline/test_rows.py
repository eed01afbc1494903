"""Packing, the length of the rows, and their order."""

import collections
import itertools
import pathlib
import tempfile
import tracemalloc

import chex
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdsa._src.data.building import build, split, spool
from jaxdsa._src.data.files import reading
from jaxdsa._src.data.order import shuffled
from jaxdsa.data import ByteTokenizer, Cursor, Row, prepare_data, row_capacity
from tests.data_pipeline.support import (
    END,
    START,
    Letters,
    chat,
    epoch,
    ids,
    report,
    save,
    texts_of,
)

OTHER = [ids(999, 0, 5)]


def stacked(rows):
    return Row(*map(np.stack, zip(*rows, strict=True)))


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 70), st.integers(0, 200)), max_size=30),
    st.sampled_from([1, 4]),
)
def test_no_answer_is_lost_or_parted_from_its_prompt(sizes, padded_to):
    sizes = [(0, 5), (0, 5), (0, 5), *((0 if x == 1 else x, answer) for x, answer in sizes)]
    with tempfile.TemporaryDirectory() as folder:
        file = save(pathlib.Path(folder, "a.jsonl"), [ids(n, *x) for n, x in enumerate(sizes)])
        data = prepare_data(file, Letters(()), seq_len=64, padded_to=padded_to, cache=folder)
    rows = stacked(epoch(data) + [row() for row in data.held_out()])
    for token, (prompt, answer) in enumerate(sizes):
        own = rows.trained[(rows.tokens == token) & (rows.segment_ids > 0)]
        # Each piece of a split text opens with a token that is only read.
        kept = answer - answer // 64 if not prompt else max(min(answer, 64 - prompt), 0)
        assert own.sum() == kept
        assert not prompt or (~own).sum() == (prompt if kept else 0)
    for segment_ids in rows.segment_ids:
        found, starts = np.unique(segment_ids, return_index=True)
        assert not (starts[found > 0] % padded_to).any()
        assert padded_to == 1 or found.max() <= row_capacity(64)


@pytest.mark.parametrize("start", [(), (START,)])
@pytest.mark.parametrize("size", [6, 7, 8, 13, 14, 15, 16, 50])
def test_each_piece_has_one_start_token_and_only_the_last_an_end(
    prepare_rows, monkeypatch, start, size
):
    monkeypatch.setattr(reading, "PART_CHARACTERS", 11)
    text = "".join(map(chr, range(65, 65 + size)))
    data = prepare_rows([{"text": text}], OTHER, Letters(start), seq_len=8)
    pieces = sorted((x.tokens.tolist() for x in data.documents()), key=lambda x: x[len(start)])
    assert all(tuple(piece[: len(start)]) == start for piece in pieces)
    assert [x for piece in pieces for x in piece[len(start) :]] == [*map(ord, text), END]
    assert all(not x.trained[0] and x.trained[1:].all() for x in data.documents())


def test_a_row_is_named_arrays_and_documents_are_those_of_the_rows(prepare_rows):
    data = prepare_rows([ids(6, 0, 2), ids(70_000, 2, 3)], OTHER, seq_len=16, padded_to=4)
    (row,) = epoch(data)
    assert row.tokens.tolist() == [70_000] * 5 + [0] * 3 + [6] * 3 + [0] * 5
    assert row.segment_ids.tolist() == [1] * 5 + [0] * 3 + [2] * 3 + [0] * 5
    assert np.flatnonzero(row.trained).tolist() == [2, 3, 4, 9, 10]
    assert [x.dtype for x in row] == [np.int32, np.int32, bool]
    documents = [(x.tokens.tolist(), x.trained.tolist()) for x in data.documents()]
    assert documents == [([70_000] * 5, [0, 0, 1, 1, 1]), ([6] * 3, [0, 1, 1])]
    assert (data.longest, data.largest_token, data.byte_entropy) == (6, 70_000, None)


def test_the_report_and_the_fill(prepare_rows, capsys):
    draw = np.random.default_rng(0).integers
    rows = [ids(1, draw(2, 20), draw(1, 30)) for _ in range(2000)]
    rows += [ids(1, *x) for x in [(0, 300), (60, 9), (60, 9), (64, 1), (3, 0)]]
    data = prepare_rows(rows, OTHER, seq_len=64)
    fill = np.count_nonzero(stacked(epoch(data)).segment_ids) / 64 / data.rows_in_epoch
    assert fill > 0.99
    for words in (
        "data: 2,003 documents",
        f"{fill:.1%} full",
        "1 document was split",
        "2 documents lost their ends",
        "1 document was dropped, as its prompt fills a row",
        "1 document was dropped, having no token to train on",
    ):
        assert words in report(data)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(ValueError, match=r"Nothing is left to train on.*prompt fills a row"):
        prepare_rows([ids(1, 70, 1)], seq_len=64)
    with pytest.raises(ValueError, match=r"Nothing is left to hold out.*prompt fills a row"):
        prepare_rows(OTHER, [ids(1, 70, 1)], seq_len=64)


def test_a_chat_keeps_the_turns_that_fit(prepare_rows):
    data = prepare_rows([{"messages": chat("a", "b", "c" * 9, "d")}], OTHER, seq_len=8)
    assert texts_of(data, "training") == ["ab"] and "1 document lost its end" in report(data)
    assert data.turn_ends == (END,)


@pytest.mark.parametrize(
    ("long", "length"),
    [
        ([], 512),
        ([(40_000, 5)], 512),  # It is dropped at any length.
        ([(20_000, 5)], 512),
        ([(5, 20_000), (5, 9_000)], 512),
        ([(5, 3_000), (5, 40_000)], 4096),
        ([(5, 20_000)] * 3, 32_768),  # More than one document in a hundred is no outlier.
        ([(0, 400_000)], 32_768),  # Nor is one that fills many long rows.
    ],
)
def test_the_default_length_follows_the_documents_and_not_an_outlier(prepare_rows, long, length):
    short = [ids(n, 20, 80) for n in range(150)]
    data = prepare_rows(short + [ids(999, *sizes) for sizes in long], OTHER)
    assert data.length == length
    has_outlier = length < 32_768 and any(prompt < 32_768 for prompt, _ in long)
    assert ("--seq-len 32768 makes room for them" in report(data)) == has_outlier


def test_the_default_length_of_a_few_documents_holds_those_that_are_kept(prepare_rows):
    assert prepare_rows([ids(1, 0, 600)] * 3, multiple=6).length == 1026
    assert prepare_rows([ids(1, 0, 9), ids(2, 9, 5000)], OTHER).length == 8192
    assert prepare_rows([ids(1, 0, 9), ids(2, 5000, 9)], OTHER, longest=4096).length == 512
    assert prepare_rows([ids(1, 0, 600)], OTHER, longest=100).length == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 10**9}, "--seq-len must be from 2 to 16,777,216, got 1,000,000,000"),
        ({"seq_len": 1}, "--seq-len must be from 2"),
        ({"seq_len": 10, "padded_to": 4}, "must be a multiple of 4"),
        ({"mix": [1, 2]}, "a weight for each"),
        ({"mix": [float("nan")]}, "must be a positive"),
        ({"format": "xml"}, "format must be one of"),
    ],
)
def test_bad_options_are_refused_before_any_file_is_read(prepare, options, message):
    with pytest.raises(ValueError, match=message):
        prepare("gone.txt", Letters(), **options)


def test_each_epoch_has_another_order_and_every_cursor_continues_it(prepare_rows):
    data = prepare_rows([ids(n, 0, 50) for n in range(9)], OTHER, seq_len=64)
    unbroken = [(row(), cursor) for row, cursor in itertools.islice(data.training(3), 20)]
    first, second = ([row.tokens[0] for row, _ in unbroken[n : n + 9]] for n in (0, 9))
    assert first != second and sorted(first) == sorted(second) == [*range(9)]
    assert first != [row.tokens[0] for row in epoch(data, seed=4)]
    assert unbroken[10][1] == Cursor(1, 2)
    for (_, cursor), following in itertools.pairwise(unbroken):
        row, after = next(data.training(3, cursor))
        chex.assert_trees_all_equal((row(), after), following)


@pytest.mark.parametrize("count", [1, 2, 5, 16, 17, 1000])
def test_shuffling_is_a_permutation(count):
    assert sorted(shuffled(n, count, "0") for n in range(count)) == [*range(count)]


def test_shuffling_is_even_and_stays_as_saved_runs_had_it():
    places = collections.Counter(shuffled(0, 5, str(seed)) for seed in range(2000))
    assert all(340 < count < 460 for count in places.values())  # Three deviations round 400.
    assert [shuffled(n, 10**12, "0 0") for n in range(2)] == [529995951269, 847051695402]


def test_files_are_mixed_by_weight(tmp_path, prepare):
    large = save(tmp_path / "large.jsonl", [ids(n, 0, 60) for n in range(36)])
    small = save(tmp_path / "small.jsonl", [ids(100 + n, 0, 60) for n in range(4)])
    options = {"held_out": save(tmp_path / "other.jsonl", OTHER), "seq_len": 64}
    data = prepare([large, small], Letters(), mix=[3, 7], **options)
    seen = [int(row().tokens[0]) for row, _ in itertools.islice(data.training(), 3 * 40)]
    assert data.rows_in_epoch == 40 and sum(token < 100 for token in seen[:40]) == 12
    assert collections.Counter(seen) == dict.fromkeys(range(36), 1) | dict.fromkeys(
        range(100, 104), 21
    )
    assert f"mix: {small} fills 70.0% of an epoch, with 7 passes over its 4 rows" in report(data)
    assert data.digest != prepare([large, small], Letters(), mix=[1, 1], **options).digest


def peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_ten_times_the_data_takes_no_more_memory(tmp_path, prepare, monkeypatch):
    monkeypatch.setattr(build, "_WINDOW_TOKENS", 1)
    monkeypatch.setattr(split, "_HELD_OUT_TOKENS", 1)
    monkeypatch.setattr(split, "_MOST_GROUPS", 64)
    monkeypatch.setattr(spool, "_CHARACTERS_AT_ONCE", 10_000)

    def peak(count):
        file = save(tmp_path / "a.jsonl", [{"text": f"{n:0900}"} for n in range(count)])

        def run():
            data = prepare(file, ByteTokenizer(), seq_len=1024)
            assert sum(1 for _ in data.held_out()) == 4

        return peak_memory(run)

    assert peak(2000) < 1.1 * peak(200)


@pytest.mark.slow
def test_memory_does_not_hold_a_long_text(tmp_path, prepare, monkeypatch):
    monkeypatch.setattr(build, "_WINDOW_TOKENS", 1)
    monkeypatch.setattr(reading, "PART_CHARACTERS", 20_000)
    monkeypatch.setattr(spool, "_CHARACTERS_AT_ONCE", 20_000)
    (tmp_path / "large.txt").write_text("0123456789" * 500_000)

    def run():
        data = prepare(tmp_path / "large.txt", ByteTokenizer(), seq_len=512)
        assert data.rows_in_epoch > 9_500

    assert peak_memory(run) < 2_500_000  # Half of the file.


def test_byte_entropy(tmp_path, prepare):
    (tmp_path / "a.txt").write_text("abc")
    (tmp_path / "b.txt").write_text("d")
    data = prepare(tmp_path / "*.txt", ByteTokenizer())
    assert data.byte_entropy == pytest.approx(np.log(4))
