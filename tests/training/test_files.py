import gzip
import json
import os
import pathlib
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from jaxdsa._src.training.data import files as files_module
from jaxdsa._src.training.data.byte_rows import reader_of
from jaxdsa._src.training.data.examples import Chat, Completion, Text, examples_in
from jaxdsa._src.training.data.files import Place, find_files
from tests.training.sources import chat
from tests.training.support import train

TEXTS = ["plain\ntext", "Привет 世界 🙂\u2028مكتبة", "=1+1 <b> %s {0}"]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}, {"id": "1"}]}
ROWS = [{"text": text} for text in TEXTS]
ROWS += [{"messages": [*chat("a", "b", "c"), CALL]}, {"prompt": " d ", "completion": "e\n"}]
EXAMPLES = [*map(Text, TEXTS), Chat([*chat("a", "b", "c"), CALL | {"content": ""}], None, 0)]
EXAMPLES += [Completion(" d ", "e\n")]


def save(path, rows):
    if path.suffix == ".parquet":
        table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
        pyarrow.parquet.write_table(table, path, row_group_size=max(len(rows) // 2, 1))
        return path
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    with pyarrow.output_stream(path) as file:  # It compresses by the suffix.
        file.write(
            (lines if ".jsonl" in path.name else "\ufeff" + json.dumps(rows, indent=1)).encode()
        )
    return path


def examples(*paths, fields=(), format=None):
    found = find_files(paths, format)
    return [x for file in found for x, _ in examples_in(file, fields, 10**6, Place())]


NAMES = ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.json", "a.json.gz", "a.parquet"]


@pytest.mark.parametrize("name", NAMES)
def test_every_format_gives_the_same_examples_and_places(tmp_path, name):
    assert examples(save(tmp_path / name, ROWS)) == EXAMPLES
    read = reader_of(find_files([save(tmp_path / name, ROWS[:3])], None), ())
    places = [here() for _, here in read(9, Place())]
    assert [text.decode() for text, _ in read(9, places[0])] == TEXTS[1:]


@pytest.mark.parametrize("name", NAMES)
def test_reading_holds_a_row_and_not_the_file(tmp_path, name):
    rows = [{"text": os.urandom(2000).hex()} for _ in range(4000)]
    (file,), before = (
        find_files([save(tmp_path / name, rows)], None),
        pyarrow.total_allocated_bytes(),
    )
    tracemalloc.start()
    try:
        outside = max(pyarrow.total_allocated_bytes() for _ in examples_in(file, (), 9, Place()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2e6 and outside - before < 14e6  # A Parquet page is whole, and the file is 16 MB.


def test_a_folder_gives_its_data_in_order(tmp_path):
    for name in "b/part-2.jsonl", "a.parquet", ".git/x.json", "b/part-1.json.gz":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save(tmp_path / name, [{"text": name}])
    for name, text in ("_SUCCESS", ""), ("README.md", "A card."), ("c.txt", "c.txt\n"):
        (tmp_path / name).write_text(text)
    want = "a.parquet", "b/part-1.json.gz", "b/part-2.jsonl", "c.txt"
    assert examples(tmp_path) == [*map(Text, want)]
    assert len(find_files([tmp_path], None, [tmp_path / "b"])) == 2
    assert len(find_files([tmp_path / "b"], None, [tmp_path])) == 2  # As with `b --out .`


def test_other_fields(tmp_path):
    parts = [{"role": "user", "content": [{"type": "text", "text": x} for x in "ab"]}]
    row = {"q": "1", "a": "2", "ask": parts, "say": chat("", "c")[1:], "text": "", "messages": []}
    file = save(tmp_path / "a.jsonl", [row])
    assert examples(file, fields=["a"]) == [Text("2")]
    assert examples(file, fields=["q", "a"]) == [Completion("1", "2")]
    assert examples(file, fields=["ask", "say"]) == [Chat(chat("ab", "c"), None, 1)]
    with pytest.raises(ValueError, match='line 1: the row has both "text" and "messages"'):
        examples(file)


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ({"role": "Assistant", "content": "a"}, "role must be one of .* got 'Assistant'"),
        ({"from": "gpt", "value": "a"}, 'needs "role" and "content"; it has "from", "value"'),
        ({"role": "user", "content": [{"type": "image"}]}, "must be text"),
    ],
)
def test_a_message_that_would_be_misread(tmp_path, message, fault):
    with pytest.raises(ValueError, match=f"line 1: .*{fault}"):
        examples(save(tmp_path / "a.jsonl", [{"messages": [message]}]))


@pytest.mark.parametrize("name", ["a.jsonl.txt", "part-00000"])
def test_json_under_another_name_is_not_taken_for_text_in_silence(tmp_path, capsys, name):
    (file := tmp_path / name).write_text('{"text": "a"}\n')
    assert examples(file, format="json") == [Text("a")]
    assert examples(file, format="text") == [Text('{"text": "a"}')] and not capsys.readouterr().err
    examples(file)
    assert "looks like JSON, but is read as text. Give --format json" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_row_past_the_limit_is_refused_before_it_is_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files_module, "LONGEST_ROW", 200_000)
    assert len(examples(save(tmp_path / name, [{"text": "a" * 100_000}] * 5))) == 5
    (file := save(tmp_path / name, [{"text": "a" * 500_000}])).write_bytes(
        file.read_bytes() + b"\0"
    )
    with pytest.raises(ValueError, match="a row may have at most"):
        examples(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in [*TEXTS, ""]]
    files = {
        tmp_path / "a.JSONL": "\n \n".join(["", *lines, ""]),
        tmp_path / "b.txt": "\n".join([*TEXTS, "\n"]),
    }
    for file, text in files.items():
        file.write_text(text, encoding, newline=newline)
    read = reader_of(find_files(list(files), None), ())
    documents, places = zip(*((text, here()) for text, here in read(6, Place())), strict=True)
    assert documents[:3] == tuple(text.encode() for text in TEXTS)
    assert b"".join(documents[3:]).decode() == "\n".join(TEXTS)
    for taken, place in enumerate(places, start=1):
        assert tuple(text for text, _ in read(6, place)) == documents[taken:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.txt", None, "gone.txt: No such file"),
        ("a.txt", b" \r\n", "a.txt: the file holds no text"),
        ("a.jsonl", b'{"text": ""}', "a.jsonl: the file holds no text"),
        ("a.txt", b"fine\ncaf\xe9", "a.txt, line 2: not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt, line 1: a NUL byte"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: each line must be one JSON"),
        ("a.jsonl", b'{"content": "a", "id": 1}', 'it has "content", "id". --field'),
        ("a.jsonl", b'{"text": null}', 'it has "text" (null)'),
        ("a.jsonl", b'{"text": 1}', "must be text"),
        ("a.jsonl", b"[1]", "row 1: expected an object"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl, line 1: the text holds half"),
        ("a.jsonl", b'{"messages": []}', "need a tokenizer, so give --from"),
        ("a.json", b'[{"text": "a"}, {"text": "b', "after row 1: the JSON array is malformed"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "the JSON array is malformed"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "a.jsonl.gz: Truncated"),
        ("a.txt.zst", b"plain", "a.txt.zst: ZSTD"),
        ("a.parquet", b"PAR1", "a.parquet: not a whole Parquet file"),
        ("a", gzip.compress(b"a"), "name other files .gz"),
    ],
    ids=lambda x: "" if isinstance(x, bytes) else None,
)
def test_a_bad_file_gets_one_line(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit) as stopped:
        train(tmp_path / name)
    assert message in stopped.value.code and "\n" not in stopped.value.code


def test_a_pipe_is_refused():
    reader, writer = os.pipe()
    with open(reader), open(writer), pytest.raises(ValueError, match="a pipe cannot be read again"):
        find_files([pathlib.Path(f"/dev/fd/{reader}")], None)
