"""What is held out."""

import collections
import random

import pytest

from jaxdsa._src.data.building import split
from jaxdsa.data import ByteTokenizer
from tests.data_pipeline.support import Letters, chat, ids, report, texts_of


def rows_of(texts):
    return [{"text": text} for text in texts]


def both(data):
    return texts_of(data, "training"), texts_of(data, "held_out")


def test_tasks_that_take_turns_are_all_held_out_alike(prepare_rows):
    texts = [f"{'abcd'[n % 4]}{n}" + "x" * 20 * (n % 4) for n in range(4000)]
    training, held_out = both(prepare_rows(rows_of(texts)))
    assert sorted(training + held_out) == sorted(texts)
    tasks = collections.Counter(text[0] for text in held_out)
    assert all(30 <= tasks[task] <= 70 for task in "abcd")  # Three deviations round 50.


def test_the_split_depends_on_content_alone(prepare_rows):
    texts = [f"text {n}" for n in range(300)]
    want = set(both(prepare_rows(rows_of(texts)))[1])
    random.Random(0).shuffle(texts)
    assert set(both(prepare_rows(rows_of(texts), None, ByteTokenizer(), seq_len=64))[1]) == want
    more = rows_of([f"more {n}" for n in range(300)] + texts)
    assert {text for text in both(prepare_rows(more))[1] if "more" not in text} == want


@pytest.mark.parametrize("count", [3, 4, 12, 100])
def test_pieces_copies_and_the_turns_of_a_chat_stay_on_one_side(prepare_rows, count):
    rows = []
    for letter in map(chr, range(150, 150 + count)):
        letter = letter.replace("\xa0", "!")
        messages = chat(*[letter] * 4)
        rows += [{"text": letter * 40}, {"text": f"{letter * 20}\n{letter * 20}", "id": 1}]
        rows += [{"messages": messages}, {"messages": [x | {"name": "a"} for x in messages]}]
    for some in rows[0::4] + rows[1::4], rows[2::4] + rows[3::4]:
        training, held_out = (
            set("".join(x)) - {"\n"} for x in both(prepare_rows(some, seq_len=16))
        )
        assert held_out and not training & held_out and len(training | held_out) == count
        assert len(held_out) <= max(count // 5, 1)


def test_a_document_that_two_chats_share_is_only_trained_on(prepare_rows):
    rows = [{"messages": chat("hi", "hello", f"{n}?", "yes")} for n in range(60)]
    data = prepare_rows(rows)
    training, held_out = both(data)
    assert held_out and "hihello" in training and "hihello" not in held_out
    assert len({*training, *held_out}) == 61 and "training the same tokens" in report(data)


def test_the_held_out_part_of_large_data_is_bounded(prepare_rows, monkeypatch):
    monkeypatch.setattr(split, "_HELD_OUT_TOKENS", 300)
    texts = [f"{n:018}" for n in range(2000)]
    training, held_out = both(prepare_rows(rows_of(texts), seq_len=32))
    assert len(held_out) == 300 // 20 and sorted(training + held_out) == texts
    monkeypatch.setattr(split, "_MOST_GROUPS", 20)
    assert sorted(both(prepare_rows(rows_of(texts), seq_len=40))[1]) == sorted(held_out)


def test_most_of_the_data_is_never_held_out(prepare_rows):
    for n in range(40):  # The long text's key is among the lowest in some of these.
        _, held_out = both(prepare_rows(rows_of([f"{n}" + "x" * 200, "one", "two", "three"])))
        assert len(held_out) == 1 and len(held_out[0]) < 9


@pytest.mark.parametrize(
    "texts", [["ab"], ["x" * 999, "y"], [",".join(map(str, range(3000))), "é" * 1777]], ids=len
)
def test_of_one_or_two_texts_the_ends_are_held_out(prepare_rows, texts):
    data = prepare_rows(rows_of(texts), None, ByteTokenizer(), seq_len=64)
    training, held_out = ("".join(side).encode("latin-1") for side in both(data))
    ends = [text.encode()[-max((len(text.encode()) + 1) // 20, 1) :] for text in texts if text[1:]]
    assert sorted(held_out) == sorted(b"".join(ends))
    assert sorted(training + held_out) == sorted("".join(texts).encode())
    assert sum(row().trained.sum() for row in data.held_out()) == len(held_out)
    assert f"held out: the end of {len(ends)} text" in report(data)


def test_of_texts_too_long_to_hold_out_a_few_ends_are(prepare_rows, monkeypatch):
    monkeypatch.setattr(split, "_HELD_OUT_TOKENS", 1)
    data = prepare_rows(
        rows_of(letter * 1000 for letter in "abcdefg"), None, ByteTokenizer(), seq_len=8
    )
    assert sorted(collections.Counter("".join(both(data)[1])).values()) == [8] * 4


def test_of_two_chats_one_is_held_out_and_of_one_nothing(prepare_rows):
    rows = [{"messages": chat("a", "b")}, {"messages": chat("c", "de")}]
    assert both(prepare_rows(rows)) == (["cde"], ["ab"])
    data = prepare_rows(rows[:1] * 5)
    assert both(data) == (["ab"] * 5, []) and data.held_out_rows == 0
    assert "held out: nothing" in report(data)


def test_a_document_that_is_dropped_is_not_the_held_out_one(prepare_rows):
    data = prepare_rows(
        [ids(n, 99, 1) for n in range(99)] + [ids(n, 2, 2) for n in range(3)], seq_len=8
    )
    assert [len(side) for side in both(data)] == [2, 1]


def test_each_file_of_a_mix_keeps_most_of_its_text(tmp_path, prepare):
    for letter in "abc":
        (tmp_path / f"{letter}.txt").write_text(letter * 100)
    data = prepare(sorted(tmp_path.glob("*.txt")), ByteTokenizer(), mix=[1, 2, 3])
    assert sorted(both(data)[1]) == ["aaaaa", "bbbbb", "ccccc"]


def test_a_held_out_file_is_whole_and_leaves_all_of_the_text_for_training(prepare_rows):
    data = prepare_rows(rows_of(["a" * 630]), rows_of(["bc"]), ByteTokenizer(), seq_len=64)
    assert data.rows_in_epoch == 10
    assert [row().tokens[1:4].tolist() for row in data.held_out()] == [[*b"bc", 0]]
    assert "also hold" not in report(data)
    data = prepare_rows(rows_of("ab"), rows_of("bc"), Letters())
    assert "the training files also hold 1 held-out document" in report(data)


def test_the_default_text_is_pythons_documentation(prepare):
    data = prepare([], ByteTokenizer(), seq_len=256)
    training, held_out = (sum(map(len, side)) for side in both(data))
    assert training > 300_000 and 0.01 < held_out / training < 0.15
    assert "read: the documentation of Python" in report(data)
