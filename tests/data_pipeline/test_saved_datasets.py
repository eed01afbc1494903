"""What Hugging Face's `datasets` writes gives the examples of the same rows in JSON Lines."""

import datetime
import decimal

import pytest

from jaxdsa._src.data.examples import PromptCompletion, Text
from tests.data_pipeline.support import Letters, chat, examples, report, save, texts_of

pytestmark = pytest.mark.transformers


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": dict.fromkeys(arguments, "")},
    }
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"messages": [*chat("Привет?"), turn], "tools": [tool]}


CALLS = [calling(city="Oslo"), calling(count=2), {"messages": chat("a", "b"), "tools": None}]
CHATS = [{"messages": chat("a", "b")}, {"messages": chat("c", "d", "e", "f")}]


def cases(d):
    """Rows, and the features with which they are stored."""
    text, role = d.Value("string"), d.ClassLabel(names=["assistant", "user"])
    as_json = [calling(when=None, n=1), calling(n="one")]  # No struct could hold these.
    call = {"type": text, "function": {"name": text, "arguments": d.Json()}}
    message = {"role": text, "content": text, "tool_calls": d.List(call)}
    labelled = [{"prompt": "p", "completion": "c", "label": x} for x in ("True", "False")]
    tokens = [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}]
    return {
        "inferred": (CALLS, None),
        "json column": (as_json, {"messages": d.Json(), "tools": d.Json()}),
        "list of json": (as_json, {"messages": d.List(d.Json()), "tools": d.LargeList(d.Json())}),
        "json within": (as_json, {"messages": d.List(message), "tools": d.List(d.Json())}),
        "class as role": (CHATS, {"messages": d.List({"role": role, "content": text})}),
        "class as label": (
            labelled,
            {"prompt": text, "completion": text, "label": d.ClassLabel(names=["True", "False"])},
        ),
        "large string": ([{"text": "a"}], {"text": d.Value("large_string")}),
        "string view": ([{"text": "a"}], {"text": d.Value("string_view")}),
        "fixed lists": (
            tokens,
            {"input_ids": d.List(d.Value("uint16"), 3), "labels": d.List(d.Value("int8"))},
        ),
    }


def written(dataset, folder):
    dataset.save_to_disk(folder / "saved")
    dataset.to_parquet(folder / "a.parquet")
    return folder / "saved", folder / "a.parquet"


def test_column_types(tmp_path):
    import datasets

    for name, (rows, features) in cases(datasets).items():
        dataset = datasets.Dataset.from_list(rows, features and datasets.Features(features))
        want = examples(save(tmp_path / name / "twin.jsonl", rows))
        for path in written(dataset, tmp_path / name):
            got = examples(path)
            assert repr(got) == repr(want) if name == "fixed lists" else got == want, name


def test_a_class_is_its_name_and_other_columns_do_not_matter(tmp_path):
    import datasets as d

    columns = {
        "text": (d.Value("string"), "Fine."),
        "label": (d.ClassLabel(names=["good", "bad"]), 0),
        "picture": (d.Image(decode=False), {"bytes": b"\xff", "path": None}),
        "grid": (d.Array2D((1, 2), "float32"), [[1, 2]]),
        "when": (d.Value("timestamp[ns]"), datetime.datetime(2024, 1, 2)),
        "price": (d.Value("decimal128(4, 2)"), decimal.Decimal("1.50")),
        "pair": ({"en": d.Value("string"), "fr": d.Value("string")}, {"en": "a", "fr": "b"}),
    }
    features = d.Features({name: feature for name, (feature, _) in columns.items()})
    dataset = d.Dataset.from_dict({name: [x] for name, (_, x) in columns.items()}, features)
    for path in written(dataset, tmp_path):
        assert examples(path) == [Text("Fine.")]
        assert examples(path, fields=["text", "label"]) == [PromptCompletion("Fine.", "good")]


def test_its_exports_as_text(tmp_path):
    import datasets

    rows = [{"instruction": "Say, 'a'", "input": x, "output": '"é"\n/'} for x in (None, "007")]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_csv(tmp_path / "a.csv")
    dataset.to_json(tmp_path / "b.json")
    dataset.to_json(tmp_path / "c.json", lines=False)
    for name in "a.csv", "b.json", "c.json":
        assert examples(tmp_path / name) == examples(save(tmp_path / "twin.jsonl", rows))


def test_a_saved_dict_of_splits_trains_on_its_training_split_once(tmp_path, prepare):
    import datasets

    texts = {"train": [*"abcde"], "validation": ["v"], "test": ["t"]}
    splits = {name: datasets.Dataset.from_dict({"text": own}) for name, own in texts.items()}
    folder = tmp_path / "saved"
    datasets.DatasetDict(splits).save_to_disk(folder, num_shards={"train": 2})
    datasets.load_from_disk(folder).map(lambda row: {"text": row["text"].upper()})
    assert list(folder.glob("train/cache-*.arrow"))
    assert examples(folder) == examples(folder / "train") == [*map(Text, "abcde")]
    data = prepare(folder, Letters(), held_out=folder / "validation")
    assert texts_of(data, "held_out") == ["v"] and "test/data-00000" in report(data)
