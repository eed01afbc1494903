"""Files in every format, and a tokenizer that needs no library."""

import collections
import itertools
import json

import numpy as np
import pyarrow
import pyarrow.parquet

from jaxdsa._src.data.documents import Document
from jaxdsa._src.data.examples import Chat, Text
from jaxdsa._src.data.files.finding import find_files
from jaxdsa._src.data.files.forms import Forms
from jaxdsa._src.data.files.reading import examples_in

START, END = 300, 301


class Letters:
    """A token for each character. Each answer in a chat becomes a document of its own."""

    fingerprint = "letters"

    def __init__(self, start_tokens=(START,)):
        self.start_tokens, self.calls = start_tokens, 0
        self.fingerprint = f"letters {start_tokens}"

    def encode(self, examples, limit=None):
        self.calls += 1
        return [self._documents(example) for example in examples]

    def _documents(self, example):
        if isinstance(example, Text):
            start = self.start_tokens if example.opens else ()
            return [self._document(start, example.content, example.closes)]
        if not isinstance(example, Chat):
            return [self._document([*self.start_tokens, *map(ord, example[0])], example[1])]
        documents, said = [], ""
        for message in example.messages:
            if message["role"] == "assistant" and message.get("weight") != 0:
                document = self._document([*map(ord, said)], message["content"])
                documents.append(document._replace(turn_ends=(END,)))
            said += message["content"]
        return documents

    def _document(self, read, trained, closes=True):
        tokens = np.array([*read, *map(ord, trained), *([END] if closes else [])], np.int32)
        return Document(tokens, np.arange(len(tokens)) >= len(read))


def chat(*turns):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for text, role in zip(turns, roles, strict=False)]


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".parquet", ".arrow"):
        table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=max(len(rows) // 2, 1))
        else:
            with pyarrow.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table, max_chunksize=100)
        return path
    if ".jsonl" in path.name:
        text = "".join(json.dumps(row) + "\n" for row in rows)
    else:
        text = "\ufeff" + json.dumps(rows, indent=1)
    with pyarrow.output_stream(path) as file:  # It compresses by the suffix.
        file.write(text.encode())
    return path


def each_example(*paths, fields=(), format=None, counts=None):
    forms = Forms(fields, prefers_text=False)
    for files in find_files(paths, (), format, forms).training:
        for file in files:
            yield from examples_in(file, forms, collections.Counter() if counts is None else counts)


def examples(*paths, **options):
    return [example._replace(where="") for example in each_example(*paths, **options)]


def ids(token, prompt, answer):
    """A row with one token throughout. Without a prompt it is a text."""
    labels = [-100] * max(prompt, 1) + [token] * answer
    return {"input_ids": [token] * len(labels), "labels": labels}


def texts_of(data, split):
    """Without the start and end tokens."""
    documents = data.documents(split)
    return ["".join(chr(token) for token in x.tokens if token < 256) for x in documents]


def epoch(data, seed=0):
    return [row() for row, _ in itertools.islice(data.training(seed), data.rows_in_epoch)]


def report(data):
    return "\n".join(data.describe())
