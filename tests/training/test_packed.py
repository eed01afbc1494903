import itertools
import tempfile
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdsa import ContextParallel, from_layout
from jaxdsa._src.training.batches import FIRST, READ, TRAINED, Cursor, Feeder, coded, split_codes
from jaxdsa._src.training.data import packed
from jaxdsa._src.training.data.packed import PackedRows, RowShape
from tests.support import cpu_mesh


def document(token, prompt, answer):
    """A text if it has no prompt."""
    roles = [FIRST] + [READ] * (prompt - 1) + [TRAINED] * answer
    return coded(np.full(len(roles), token), roles), prompt == 0


def rows_of(folder, parts, length=64, apart=None, stamps=0, padded_to=1):
    shape = RowShape(length, 4096, 6, padded_to)
    return PackedRows.prepared(Path(folder), "recipe", stamps, shape, lambda: (parts, apart))


def epoch(rows, seed=0):
    return [row() for row, _ in itertools.islice(rows.training(seed, Cursor()), rows.rows_in_epoch)]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 200)), max_size=30))
def test_no_answer_is_lost_or_parted_from_its_prompt(sizes):
    sizes = [(0, 5), (0, 5), *sizes]
    with tempfile.TemporaryDirectory() as folder:
        rows = rows_of(folder, [document(n, *size) for n, size in enumerate(sizes)])
        tokens, roles = split_codes(np.stack(epoch(rows) + [x() for x in rows.held_out(1)]))
    for token, (prompt, answer) in enumerate(sizes):
        own = roles[(tokens == token) & (roles > 0)]
        # Each row of a split text opens with a token that is only read.
        kept = answer - answer // 64 if not prompt else max(min(answer, 64 - prompt), 0)
        assert (own == TRAINED).sum() == kept
        assert not prompt or (own != TRAINED).sum() == (prompt if kept else 0)


def test_the_report_and_the_fill(tmp_path):
    draw = np.random.default_rng(0).integers
    parts = [document(1, draw(1, 20), draw(1, 30)) for _ in range(2000)]
    parts += [document(1, *x) for x in [(0, 300), (60, 9), (60, 9), (64, 1), (3, 0)]]
    report = (rows := rows_of(tmp_path, parts)).describe()
    fill = np.count_nonzero(epoch(rows)) / 64 / rows.rows_in_epoch
    assert fill > 0.99
    for words in (
        "2,005 documents",
        f"{fill:.1%} full",
        "1 documents were split",
        "2 documents lost",
    ):
        assert words in report
    assert "1 documents were dropped, as their prompts" in report and "dropped, having no" in report
    with pytest.raises(ValueError, match=r"Nothing is left to train on.*prompts fill a row"):
        rows_of(tmp_path, [document(1, 70, 1)], stamps=1)


def test_each_epoch_has_another_order_and_every_cursor_continues_it(tmp_path):
    rows = rows_of(tmp_path, [document(n, 0, 50) for n in range(9)], apart=[document(9, 0, 5)])
    unbroken = [(row()[0] >> 2, at) for row, at in itertools.islice(rows.training(3, Cursor()), 20)]
    first, second = ([token for token, _ in unbroken[n : n + 9]] for n in (0, 9))
    assert first != second and sorted(first) == sorted(second) == [*range(9)]
    for (_, cursor), (following, _) in itertools.pairwise(unbroken):
        assert next(rows.training(3, cursor))[0]()[0] >> 2 == following


def test_rows_are_made_once_and_their_length_fits_the_documents(tmp_path):
    parts = [document(1, 0, 600)] * 3
    assert rows_of(tmp_path, parts, None).length == 1026
    assert rows_of(tmp_path, None, 1026).digest == rows_of(tmp_path, None, None).digest
    assert rows_of(tmp_path, parts[:2], 1026, stamps=1).rows_in_epoch == 1


def test_ten_times_the_data_takes_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "_WINDOW_TOKENS", 1)
    monkeypatch.setattr(packed, "_HELD_OUT_TOKENS", 1)

    def peak(count):
        tracemalloc.start()
        try:
            rows = rows_of(
                tmp_path, (document(1, 9, 900) for _ in range(count)), 1024, stamps=count
            )
            assert sum(1 for _ in rows.held_out(1)) == 4
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < 1.1 * peak(200)


@pytest.mark.parametrize("layout", ["zigzag", "zigzag_per_document"])
def test_a_batch_counts_targets_within_their_documents(tmp_path, layout):
    rows = rows_of(tmp_path, [document(5, 2, 3), document(6, 0, 2)], 16, [document(7, 0, 1)], 0, 4)
    cp = ContextParallel("cp", layout=layout, batch_axis="data")
    feeder = Feeder(2, 16, 4, 2, cp, cpu_mesh(data=2, cp=2))
    *stored, offsets = jax.tree.map(
        lambda x: np.asarray(x)[0], feeder.batch([next(rows.training(0, Cursor()))[0]], 2)
    )
    tokens, ids, counted = from_layout(stored, 2, layout=layout, document_offsets=offsets)
    assert tokens[0].tolist() == [5] * 5 + [0] * 3 + [6] * 3 + [0] * 5 and not ids[1].any()
    assert [np.flatnonzero(x).tolist() for x in counted[0].T] == [[1, 2, 3, 8, 9], [0, 1, 2, 8]]
