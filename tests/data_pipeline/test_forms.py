"""What a row means."""

import collections
import json

import pytest

from jaxdsa._src.data.examples import Chat, PromptCompletion, Text
from jaxdsa.data import ByteTokenizer
from tests.data_pipeline.support import chat, examples, report, save, texts_of

SYSTEM = {"role": "system", "content": "s"}
ALPACA = {"instruction": "Add.", "input": "1, 2", "output": "3"}
FUNCTION = {"name": "add", "arguments": {"a": 1}}
CALLS = [{"type": "function", "function": FUNCTION}]
CALL = {"role": "assistant", "content": "", "tool_calls": CALLS}
THOUGHT = {"role": "assistant", "reasoning_content": "Hm."}
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **options: examples(save(tmp_path / "a.jsonl", rows), **options)


@pytest.mark.parametrize(
    ("row", "want"),
    [
        (ALPACA, Chat(chat("Add.\n\n1, 2", "3"))),
        (ALPACA | {"text": "### Add. 1, 2 ### 3"}, Chat(chat("Add.\n\n1, 2", "3"))),
        (ALPACA | {"input": ""}, Chat(chat("Add.", "3"))),
        (ALPACA | {"input": float("nan")}, Chat(chat("Add.", "3"))),
        ({"instruction": "Add.", "output": "3"}, Chat(chat("Add.", "3"))),
        (
            ALPACA | {"system": "s", "history": [["a", "b"]]},
            Chat([SYSTEM, *chat("a", "b", "Add.\n\n1, 2", "3")]),
        ),
        (
            {"conversations": sharegpt(("system", "s"), ("human", "a"), ("gpt", "b"))},
            Chat([SYSTEM, *chat("a", "b")]),
        ),
        (
            {
                "conversations": sharegpt(
                    ("human", "a"), ("function_call", json.dumps(FUNCTION)), ("observation", "1")
                ),
                "tools": json.dumps(TOOLS),
            },
            Chat([*chat("a"), CALL, {"role": "tool", "content": "1"}], TOOLS),
        ),
        (
            {
                "messages": [{"role": "assistant", "content": None, "function_call": FUNCTION}],
                "functions": [{"name": "add"}],
            },
            Chat([CALL], TOOLS),
        ),
        ({"messages": [CALL | {"tool_calls": json.dumps(CALLS)}]}, Chat([CALL])),
        ({"messages": [chat("a")[0] | {"tool_calls": []}], "tools": ""}, Chat(chat("a"))),
        ({"messages": [THOUGHT]}, Chat([THOUGHT | {"content": ""}])),
        ({"messages": json.dumps(chat("a", "b"))}, Chat(chat("a", "b"))),
        ({"messages": {"role": ["user", "assistant"], "content": [*"ab"]}}, Chat(chat("a", "b"))),
        (
            {"system": "s", "prompt": chat("a"), "completion": chat("", "b")[1:]},
            Chat([SYSTEM, *chat("a", "b")], given=2),
        ),
        ({"text": "a", "input_ids": [1, 2], "labels": 1, "label": False}, Text("a")),
    ],
)
def test_forms_that_need_no_option(read, row, want):
    assert read(row) == [want]


def test_other_fields(read):
    parts = [{"role": "user", "content": [{"type": "text", "text": x} for x in "ab"]}]
    row = {"q": "1", "a": "2", "ask": parts, "say": chat("", "c")[1:], "text": "a", "messages": []}
    assert read(row, fields=["a"]) == [Text("2")]
    assert read(row, fields=["q", "a"]) == [PromptCompletion("1", "2")]
    assert read(row, fields=["ask", "say"]) == [Chat(chat("ab", "c"), None, 1)]
    with pytest.raises(ValueError, match='line 1: the row has both "text" and "messages"'):
        read(row)
    with pytest.raises(ValueError, match="or twice a prompt and a completion"):
        read(row, fields=["q", "a", "text"])


def test_naming_alpacas_fields_keeps_its_input(read):
    assert read(ALPACA, fields=["instruction", "output"]) == [PromptCompletion("Add.\n\n1, 2", "3")]


def test_a_byte_model_takes_the_text_of_a_row_with_several_forms(prepare_rows):
    rows = [ALPACA | {"text": "own", "messages": chat("a", "b")}]
    data = prepare_rows(rows, [{"text": "b"}], ByteTokenizer())
    assert texts_of(data, "training") == ["own"]


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({}, [0, 1, 1, 1, 1]),
        ({"labels": [-100, 6, -100, 8, -100], "text": "made of this"}, [0, 1, 0, 1, 0]),
        ({"labels": "[5, -100, 7, 8, 0]"}, [0, 0, 1, 1, 1]),
        ({"completion_mask": [0, 0, 0, 1, 1]}, [0, 0, 0, 1, 1]),
        ({"labels": [5, 6, 7, 8, 0], "attention_mask": [1, 1, 1, 1, 0]}, [0, 1, 1, 1]),
    ],
)
def test_token_ids_are_trained_on_as_given(prepare_rows, row, trained):
    (document,) = prepare_rows([{"input_ids": [5, 6, 7, 8, 0]} | row], [{"text": "a"}]).documents()
    assert document.tokens.tolist() == [5, 6, 7, 8, 0][: len(trained)]
    assert document.trained.tolist() == trained


def test_a_false_label_and_a_weight_of_zero_are_left_out_and_counted(read, prepare_rows):
    labels = [True, False, "FALSE", 0, 1, None]
    rows = [{"prompt": "p", "completion": str(n), "label": x} for n, x in enumerate(labels)]
    counts = collections.Counter()
    assert [x.completion for x in read(*rows, counts=counts)] == [*"045"]
    assert counts == {"rejected": 3}
    classes = [{"q": "p", "a": "c", "label": 0}, {"q": "p", "a": "c", "label": "false"}]
    assert len(read(*classes, fields=["q", "a"])) == 1
    assert read(classes[1], fields=["q", "label"]) == [PromptCompletion("p", "false")]

    messages = chat(*"abcd")
    messages[1]["weight"], messages[3]["weight"] = 0.0, True
    assert [x.get("weight") for x in read({"messages": messages})[0].messages] == [None, 0, None, 1]
    said = report(prepare_rows([*rows, {"messages": messages}], [{"text": "a"}]))
    assert '3 documents were left out, as their "label" is false' in said
    assert '1 turn with "weight": 0' in said
    with pytest.raises(ValueError, match=r'Nothing is left to train on.* "label" is false'):
        prepare_rows(rows[1:2])


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"messages": [{"role": "Assistant", "content": "a"}]}, "role must be .* got 'Assistant'"),
        ({"messages": [{"who": "gpt", "value": "a"}]}, 'needs "role" .*; it has "who", "value"'),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "must be text"),
        ({"messages": [chat("a")[0] | {"weight": 0.5}]}, '"weight" must be 0 or 1, got 0.5'),
        ({"messages": chat("\ud83d")}, "half of a surrogate pair"),
        ({"messages": "[{'role': 'user'}]"}, '"messages" must be a list, or one in JSON'),
        ({"messages": chat("a"), "tools": [{"a": nested(200)}]}, "nested more than 64"),
        ({"messages": chat("a"), "tools": "[" * 10**5}, "nested more than 64"),
        ({"conversations": sharegpt(("bot", "a"))}, "\"from\" must be .* got 'bot'"),
        (ALPACA | {"input": 7}, '"input" must be text'),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "Do not shift them"),
        ({"input_ids": [1, 2, 3], "labels": [1, 2]}, 'has 3 tokens, and "labels" has 2'),
        ({"input_ids": [1, -100]}, "-100, which is no token"),
        ({"input_ids": [1, 2**70]}, "too large"),
        ({"input_ids": [1, 2.5]}, "must be a list of integers"),
    ],
)
def test_a_row_that_would_be_misread(read, row, fault):
    with pytest.raises(ValueError, match=f"line 1: .*{fault}"):
        read(row)
