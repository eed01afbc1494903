"""Each form of a file gives the examples of its clean twin, or an error that names the cause."""

import csv
import gzip
import io
import json
import os
import pathlib
import tempfile
import tracemalloc

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdsa._src.data.examples import Chat, PromptCompletion, Text
from jaxdsa._src.data.files import json_records, reading, streams
from jaxdsa.data import ByteTokenizer
from tests.data_pipeline.support import chat, each_example, examples, save

TEXTS = ["plain\ntext", "Привет 世界 🙂\u2028مكتبة", "=1+1 <b> %s {0}"]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}, {"id": "1"}]}
ROWS = [{"text": text} for text in TEXTS]
ROWS += [{"messages": [*chat("a", "b", "c"), CALL]}, {"prompt": " d ", "completion": "e\n"}]
EXAMPLES = [*map(Text, TEXTS), Chat([*chat("a", "b", "c"), CALL | {"content": ""}])]
EXAMPLES += [PromptCompletion(" d ", "e\n")]
NAMES = ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.json", "a.json.bz2", "a.parquet", "a.arrow"]


@pytest.mark.parametrize("name", NAMES)
def test_every_format_gives_the_same_examples(tmp_path, name):
    assert examples(save(tmp_path / name, ROWS)) == EXAMPLES


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_reading_holds_a_row_and_not_the_file(tmp_path, name):
    count = 1200 if name.endswith(".bz2") else 4000  # It compresses slowly.
    file = save(tmp_path / name, [{"text": os.urandom(2000).hex()} for _ in range(count)])
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        outside = max(pyarrow.total_allocated_bytes() for _ in each_example(file))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2e6 and outside - before < 14e6  # A Parquet page is whole, and the file is 16 MB.


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_row_past_the_limit_is_refused_before_it_is_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(streams, "LONGEST_RECORD", 200_000)
    assert len(examples(save(tmp_path / name, [{"text": "a" * 100_000}] * 5))) == 5
    file = save(tmp_path / name, [{"text": "a" * 500_000}])
    file.write_bytes(file.read_bytes() + b"\xff")
    with pytest.raises(ValueError, match="a row may have at most"):
        examples(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    rows = [{"id": 1, "text": text} for text in [*TEXTS, ""]]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    files = {
        "a.JSONL": "\n \n".join(["", *lines, ""]),
        "b.json": "\n".join(json.dumps(row, indent=2) for row in rows),
        "c.json": f"\n[{','.join(lines)},\n]\n",
        "d.CSV": "\n".join(["", "id,text", *(f'1,"{text}"' for text in TEXTS), ",", ""]),
        "e.txt": "\n".join(["", *TEXTS, "\n"]),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding, newline=newline)
    want = [*map(Text, TEXTS)] * 4 + [Text("\n".join(TEXTS))]
    assert examples(*(tmp_path / name for name in files)) == want


_WORDS = st.text("ab ,;\t\n\"'\\é🙂[]{}0", max_size=12)


@settings(max_examples=60)
@given(st.lists(st.tuples(_WORDS.map("q{}".format), _WORDS), min_size=1, max_size=5), st.data())
def test_any_cells_come_back_from_any_table_or_array(pairs, data):
    table = io.StringIO()
    quoting = data.draw(st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    writer = csv.writer(table, delimiter=data.draw(st.sampled_from(",;\t")), quoting=quoting)
    writer.writerows([("prompt", "completion"), *pairs])
    rows = [{"prompt": prompt, "completion": answer, "n": 1e-7} for prompt, answer in pairs]
    array = json.dumps(rows, indent=data.draw(st.sampled_from([None, 1])))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK", data.draw(st.integers(1, 40)))
        for name, text in ("a.csv", table.getvalue()), ("a.json", array):
            (file := pathlib.Path(folder, name)).write_bytes(text.encode())
            assert examples(file) == [PromptCompletion(*pair) for pair in pairs]


@pytest.mark.parametrize(
    "table",
    [
        "prompt,completion\n007,1.50\nNA,TRUE\n",
        "sep=;\nprompt;completion\n007;1.50\nNA;TRUE",
        " Prompt \tCOMPLETION\t\t\n007\t1.50\t\t\n\t\t\t\nNA\tTRUE\n",
        ',completion,"a;b;c;d",prompt\n0,1.50,,007\n1,TRUE,,NA\n',
        'prompt, completion\n007, "1.50"\nNA, TRUE\n',
        "prompt,completion\n007,1.50\nprompt,completion\nNA,TRUE\n",
    ],
    ids=["clean", "excel", "typed", "pandas", "spaces", "joined"],
)
def test_a_tables_cells_stay_text(tmp_path, table):
    (file := tmp_path / "a.csv").write_text(table)
    assert examples(file) == [PromptCompletion("007", "1.50"), PromptCompletion("NA", "TRUE")]


def test_a_table_of_one_column_and_a_long_cell(tmp_path):
    (file := tmp_path / "a.csv").write_text(f'Body\none, two; three\n"{"x" * 200_000}"\n')
    assert examples(file, fields=["body"]) == [Text("one, two; three"), Text("x" * 200_000)]


def test_arrows_other_types(tmp_path):
    arguments = pyarrow.map_(pyarrow.string(), pyarrow.float64())
    call = pyarrow.struct([("arguments", arguments), ("at", pyarrow.date32())])
    role = pyarrow.dictionary(pyarrow.int8(), pyarrow.string())
    fields = [("role", role), ("content", pyarrow.binary()), ("tool_calls", pyarrow.list_(call))]
    written = {"role": "assistant", "content": "é".encode()}
    written["tool_calls"] = [{"arguments": [("x", 1.5)], "at": 1}]
    column = pyarrow.array([[written]], pyarrow.large_list(pyarrow.struct(fields)))
    table = pyarrow.table({"image": [b"\xff"], "messages": column})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    pyarrow.feather.write_feather(table, tmp_path / "a.feather")
    calls = [{"arguments": {"x": 1.5}, "at": "1970-01-02"}]
    want = Chat([{"role": "assistant", "content": "é", "tool_calls": calls}])
    assert examples(tmp_path / "a.parquet", tmp_path / "a.feather") == [want, want]
    with pytest.raises(ValueError, match=r'row 1: .* it has "image", "messages"\.'):
        examples(tmp_path / "a.parquet", fields=["body"])


@settings(max_examples=60)
@given(st.text("ab \n", max_size=60), st.integers(1, 20))
def test_a_texts_parts_do_not_depend_on_how_it_is_read(text, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "PART_CHARACTERS", 16)
        parts = list(reading.text_parts([text], ""))
        chunks = (text[at : at + chunk] for at in range(0, len(text), chunk))
        assert list(reading.text_parts(chunks, "")) == parts
    if len(text) - len(text.rstrip()) < 16:  # More white space than a part holds is kept.
        assert "".join(part.content for part in parts) == text.strip()
    assert [part.opens for part in parts] == [n == 0 for n in range(len(parts))]
    assert [part.closes for part in parts] == [n == len(parts) - 1 for n in range(len(parts))]
    assert all(len(part.content) <= 16 for part in parts)


@pytest.mark.parametrize("name", ["a.jsonl.txt", "part-00000"])
def test_json_under_another_name_is_not_taken_for_text(tmp_path, name):
    (file := tmp_path / name).write_text('{"text": "a"}\n')
    assert examples(file, format="json") == [Text("a")]
    assert examples(file, format="text") == [Text('{"text": "a"}')]
    with pytest.raises(ValueError, match=r"looks like JSON, .* Give --format json"):
        examples(file)


def test_a_text_file_has_no_fields(tmp_path):
    (file := tmp_path / "a.txt").write_text("q\ta\n1\t2\n")
    with pytest.raises(ValueError, match=r"a\.txt is read as one text, .* --field .* --format"):
        examples(file, fields=["q", "a"])
    assert examples(file, fields=["q", "a"], format="csv") == [PromptCompletion("1", "2")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.txt", None, "gone.txt: No such file"),
        ("a.txt", b" \r\n", "a.txt: the file holds no text"),
        ("a.jsonl", b'{"text": ""}', "a.jsonl: the file holds no text"),
        ("a.csv", b"text\n", "a.csv: the file holds no text"),
        ("a.txt", b"fine\ncaf\xe9", "a.txt: not UTF-8"),
        ("a.csv", "text\na".encode("utf-16"), "a.csv: not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt: it holds a NUL byte"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: each line must be one JSON"),
        ("a.jsonl", b'{"text": ' + b"[" * 10**5, "nested too deeply"),
        ("a.jsonl", b'{"content": "a", "id": 1}', 'it has "content", "id". --field'),
        ("a.jsonl", b'{"text": null}', 'it has "text" (null)'),
        ("a.jsonl", b'{"text": 1}', "must be text"),
        ("a.jsonl", b"[1]", "row 1: expected an object"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl, line 1: the text holds half"),
        ("a.json", b'[{"text": "\\ud83d"}]', "row 1: the text holds half"),
        ("a.jsonl", b'{"messages": []}', "need a tokenizer, so give --from"),
        ("a.json", b'[{"text": "a"},\n{"text": "b', "line 2: the JSON is malformed"),
        ("a.json", b'[{"text": "a"}', "the JSON is malformed"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "the JSON is malformed"),
        ("a.json", b'{\n"data": [{"text": "a"}]\n}', 'it has "data"'),
        (
            "a.csv",
            b"id,text\n1,a\n2,b, c\n",
            "line 3: the header is 2 wide, and this row 3",
        ),
        ("a.csv", b"id,text\n1,a\nb\n", "line 3: the header is 2 wide, and this row 1"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "a.csv, line 2: the table is malformed"),
        ("a.csv", b"Our data\nid,text\n1,a\n", "line 1: the first line must name the columns"),
        ("a.csv", b"text,text\na,b\n", 'two columns named "text"'),
        ("a.csv", b"q;a\n1;2\n", 'it has "q", "a". --field'),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "a.jsonl.gz: Truncated"),
        ("a.txt.zst", b"plain", "a.txt.zst: ZSTD"),
        ("a.parquet", b"PAR1", "a.parquet: not a whole Parquet file"),
        ("a.arrow", b"ARROW1", "a.arrow: not a whole Arrow file"),
        ("a", gzip.compress(b"a"), "a: not UTF-8"),
    ],
    ids=lambda x: "" if isinstance(x, bytes) else None,
)
def test_a_bad_file_gets_one_line(tmp_path, prepare, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError) as raised:
        prepare(tmp_path / name, ByteTokenizer())
    assert message in str(raised.value) and "\n" not in str(raised.value)
    assert not [*tmp_path.glob("cache/rows/*.rows"), *tmp_path.glob("cache/rows/*.draft")]


def test_a_pipe_is_refused():
    reader, writer = os.pipe()
    with open(reader), open(writer), pytest.raises(ValueError, match="a pipe cannot be read again"):
        examples(f"/dev/fd/{reader}")
