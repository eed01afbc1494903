"""Rows are made once, and used again only where they are right."""

import concurrent.futures
import os
import shutil
import stat
import time

import chex
import pytest

from tests.data_pipeline.support import END, Letters, chat, epoch, save, texts_of

ROWS = [{"messages": chat(f"{n}?", "yes" * 200)} for n in range(12)]


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "a.jsonl", ROWS)


def stored(tmp_path):
    (path,) = tmp_path.glob("cache/rows/*.rows")
    return path


def test_rows_are_made_once_wherever_the_files_lie(tmp_path, prepare, file):
    tokenizer = Letters()
    first = prepare(file, tokenizer, multiple=6)
    moved = shutil.move(file, tmp_path / "b.ndjson")
    for options in {"multiple": 6}, {"seq_len": 1026}:
        again = prepare(moved, tokenizer, **options)
        assert (again.digest, again.length, again.turn_ends) == (first.digest, 1026, (END,))
        assert again.describe()[1:] == first.describe()[1:]
    assert tokenizer.calls == 1


def test_a_default_length_gives_the_rows_that_it_would_if_given(tmp_path, prepare):
    file = save(tmp_path / "a.jsonl", [*ROWS, {"messages": chat("a", "b" * 20_000)}])
    chosen = prepare(file, Letters())
    given = prepare(file, Letters(), seq_len=chosen.length, cache=tmp_path / "other")
    chex.assert_trees_all_equal(epoch(chosen), epoch(given))


def test_all_that_decides_the_rows_makes_them_anew(tmp_path, prepare):
    (file := tmp_path / "a.csv").write_text("text,body\nab,cd\n")
    other = save(tmp_path / "other.jsonl", [{"text": "e", "body": "f"}])
    first, status = prepare(file, Letters(), held_out=other), file.stat()
    assert texts_of(prepare(file, Letters(), held_out=other, fields="body"), "training") == ["cd"]
    assert texts_of(prepare(file, Letters(), held_out=other, format="text"), "held_out") != ["e"]
    assert next(prepare(file, Letters(()), held_out=other).documents()).tokens[0] == ord("a")
    assert prepare(file, Letters(), held_out=other, seq_len=16).digest == first.digest
    file.write_text("text,body\nAB,cd\n")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    changed = prepare(file, Letters(), held_out=other)
    assert texts_of(changed, "training") == ["AB"] and changed.digest != first.digest


def swapped(content):
    size = 2 * 1024 + 3 * 128 + 4
    return content[size : 2 * size] + content[:size] + content[2 * size :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: bytes(len(x)),
        lambda x: bytes(100) + x[100:],
        lambda x: x[: len(x) // 2],
        lambda x: b"",
        lambda x: x[:5000] + bytes([x[5000] ^ 1]) + x[5001:],
        lambda x: x.replace(b'"turn_ends": [301]', b'"turn_ends": [302]'),
        swapped,
    ],
    ids=["zeroed", "start", "cut", "empty", "bit", "summary", "swapped"],
)
def test_damaged_rows_are_made_anew(tmp_path, prepare, file, damage):
    want = epoch(prepare(file, Letters()))
    content = stored(tmp_path).read_bytes()
    stored(tmp_path).write_bytes(damage(content))
    chex.assert_trees_all_equal(epoch(prepare(file, Letters())), want)
    assert stored(tmp_path).read_bytes() == content


def test_a_run_notices_damage_and_survives_deletion(tmp_path, prepare, file):
    data = prepare(file, Letters())
    stored(tmp_path).write_bytes(bytes(stored(tmp_path).stat().st_size))
    with pytest.raises(ValueError, match="the cached rows are damaged"):
        epoch(data)
    data = prepare(file, Letters())
    want = epoch(data)
    shutil.rmtree(tmp_path / "cache")
    file.unlink()
    chex.assert_trees_all_equal(epoch(data), want)


def test_a_file_that_changes_while_it_is_read_is_noticed(tmp_path, prepare, file):
    class Editing(Letters):
        def encode(self, examples, limit=None):
            save(file, ROWS[::-1])
            return super().encode(examples, limit)

    with pytest.raises(ValueError, match="changed while it was read"):
        prepare(file, Editing())
    assert not list(tmp_path.glob("cache/rows/*.rows"))


def test_only_the_owner_can_read_the_rows(tmp_path, prepare, file):
    before = os.umask(0)
    try:
        (tmp_path / "cache/rows").mkdir(parents=True)
        prepare(file, Letters())
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "cache/rows").stat().st_mode) == 0o700
    assert {stat.S_IMODE(x.stat().st_mode) for x in tmp_path.glob("cache/rows/*")} == {0o600}


def test_of_several_callers_one_makes_the_rows(prepare, file):
    class Slow(Letters):
        def encode(self, examples, limit=None):
            time.sleep(0.2)  # So that the others come to wait.
            return super().encode(examples, limit)

    tokenizer = Slow()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        epochs = list(pool.map(lambda _: epoch(prepare(file, tokenizer)), range(4)))
    chex.assert_trees_all_equal(*epochs)
    assert tokenizer.calls == 1


def test_a_cache_that_cannot_be_written(prepare, file):
    with pytest.raises(ValueError, match=r"the rows cannot be kept here .* --cache"):
        prepare(file, Letters(), cache=file / "cache")


@pytest.mark.parametrize(("token", "cost"), [(2**16 - 1, 2.4), (2**16, 4.4)])
def test_what_a_token_costs_on_disk(tmp_path, prepare_rows, token, cost):
    prepare_rows([{"input_ids": [token] * 100 * 1024}], [{"input_ids": [1, 2]}], seq_len=1024)
    assert stored(tmp_path).stat().st_size / 101 / 1024 == pytest.approx(cost, abs=0.05)
