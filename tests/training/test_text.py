import json

import numpy as np
import pytest

from jaxdsa._src.training.batches import START, Batcher, Corpus
from jaxdsa._src.training.cli import main
from jaxdsa._src.training.text import python_documentation, read_documents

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
    assert read_documents(list(files)) == [text.encode() for text in [*TEXTS, "\n".join(TEXTS)]]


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


@pytest.mark.parametrize(
    "documents", [python_documentation(), [b"ab"], [b"x" * 999, b"y"]], ids=len
)
def test_every_byte_is_trained_on_or_held_out(documents):
    corpus = Corpus.of(documents, 64)
    assert corpus.training and corpus.held_out
    assert sorted(b"".join(corpus.training + corpus.held_out)) == sorted(b"".join(documents))

    batches = list(Batcher(3, 64, 1, "contiguous").once(corpus.held_out))
    tokens = np.concatenate([batch.tokens[batch.segment_ids != 0] for batch in batches])
    assert bytes(tokens[tokens != START].tolist()) == b"".join(corpus.held_out)
    assert {batch.tokens.shape for batch in batches} == {(3, 64)}


def test_byte_entropy():
    assert Corpus([b"abc"], [b"d"]).byte_entropy() == pytest.approx(np.log(4))
