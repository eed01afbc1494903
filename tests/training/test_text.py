import json
import os
import pathlib

import pytest

from jaxdsa._src.commands.cli import main
from jaxdsa._src.training.text import Place, read_documents

TEXTS = ["plain\ntext", "Привет 世界 🙂\u2028مكتبة", "=1+1 <b> %s {0}"]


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
    marked = [(text, here()) for text, here in read_documents(list(files), 6, Place())]
    documents, places = zip(*marked, strict=True)
    assert documents[:3] == tuple(text.encode() for text in TEXTS)
    assert b"".join(documents[3:]).decode() == "\n".join(TEXTS)
    for taken, place in enumerate(places, start=1):
        assert tuple(text for text, _ in read_documents(list(files), 6, place)) == documents[taken:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.txt", None, "gone.txt: No such file"),
        ("a.txt", b" \r\n", "a.txt: the file holds no text"),
        ("a.jsonl", b'{"text": ""}', "a.jsonl: the file holds no text"),
        ("a.txt", b"fine\ncaf\xe9", "a.txt, line 2: not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt, line 1: a NUL byte"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: each line must be one JSON"),
        ("a.jsonl", b'{"content": "a"}', 'a.jsonl, line 1: expected an object whose "text"'),
        ("a.jsonl", b'{"text": null}', "is a string"),
        ("a.jsonl", b"[1]", "expected an object"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl, line 1: the text holds half"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit) as stopped:
        main(["train", str(tmp_path / name)])
    assert message in stopped.value.code and "\n" not in stopped.value.code


def test_a_pipe_is_refused():
    reader, writer = os.pipe()
    with open(reader), open(writer), pytest.raises(ValueError, match="a pipe cannot be read again"):
        next(read_documents([pathlib.Path(f"/dev/fd/{reader}")], 9, Place()))
