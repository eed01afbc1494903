"""Which files are read, and that all others are named."""

import json
import os

import pytest

from jaxdsa._src.data.examples import Text
from tests.data_pipeline.support import Letters, examples, report, save, texts_of


def fill(folder, *names):
    """Each file holds its own name."""
    for name in names:
        if (folder / name).suffix in (".jsonl", ".json", ".gz", ".parquet"):
            save(folder / name, [{"text": name}])
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(name)
    return folder


def read(*paths, **options):
    return [example.content for example in examples(*paths, **options)]


def test_beside_rows_other_files_are_left_out_and_named(tmp_path, prepare):
    rows = ["a.parquet", "b/part-1.json.gz", "b/part-2.jsonl", "license.jsonl"]
    others = ["README.md", "c.txt", "convert.py", ".git/x.json"]
    folder = fill(tmp_path / "data", *reversed(rows), *others)
    (folder / "_SUCCESS").touch()
    (folder / "info.json").write_text(json.dumps({"rows": 4}, indent=1))
    (folder / "statistics.csv").write_text("rows,bytes\n4,80\n")
    assert read(folder) == rows
    lines = prepare(folder, Letters()).describe()
    assert lines[0] == f"read: {', '.join(str(folder / name) for name in rows)}"
    left_out = "".join(line for line in lines if line.startswith("left out"))
    for name in *others[:3], ".git", "_SUCCESS", "info.json", "statistics.csv":
        assert str(folder / name) in left_out


def test_a_folder_of_source_code_trains_whole(tmp_path):
    names = ["README.md", "test/a.py", "test.py", "train.py"]
    fill(tmp_path, *names)
    (tmp_path / "__init__.py").write_text("\n")
    (tmp_path / "a.pyc").write_bytes(b"\xa7\r\r\n\0\0")
    (tmp_path / "z.json").write_text('{"name": "a package"}')
    assert read(tmp_path) == [*names, '{"name": "a package"}']


def test_a_fixture_among_much_source_code_is_not_the_data(tmp_path, prepare):
    code = [f"package/the_module_{n}.py" for n in range(8)]
    folder = fill(tmp_path / "project", *code, "a.jsonl")
    (folder / "b.csv").write_text("x,y\n1,2\n")
    (folder / "log").write_text('{"x": 1}\n{"x": 2}\n')
    assert read(folder) == code
    (folder / "log").unlink()
    assert f"far more text): {folder / 'a.jsonl'}, {folder / 'b.csv'}" in report(
        prepare(folder, Letters())
    )
    assert read(folder, format="json") == ["a.jsonl"]
    (folder / "a.jsonl").rename(folder / "train.jsonl")
    assert read(folder) == ["a.jsonl"]


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("a.csv", "question,answer\nWhy?,Because.\n", 'it has "question", "answer"'),
        ("a.json", '[{"question": "Why?"}, {"question": "How?"}]', 'it has "question"'),
        ("a.jsonl", '{"q": 1}', 'it has "q"'),
        ("part-0", '{"q": 1}\n{"q": 2}', "looks like JSON"),
    ],
)
def test_rows_with_unknown_fields_are_not_taken_for_source_code(tmp_path, name, content, fault):
    (fill(tmp_path, "make.py") / name).write_text(content)
    with pytest.raises(ValueError, match=fault):
        read(tmp_path)


def test_a_damaged_shard_is_not_left_out(tmp_path):
    (fill(tmp_path, "1.json") / "2.json").write_text('[{"text": "cut sh')
    with pytest.raises(ValueError, match=r"2\.json, line 1: the JSON is malformed"):
        read(tmp_path)


def test_a_format_holds_for_a_folders_shards(tmp_path):
    (fill(tmp_path, "README.md") / "part-0").write_text('{"text": "a"}')
    assert read(tmp_path, format="json") == ["a"]
    assert read(tmp_path, format="text") == ["README.md", '{"text": "a"}']


@pytest.mark.parametrize(
    ("trained", "evaluation"),
    [
        (["data/train-0-of-1.parquet"], ["data/test-0-of-1.parquet", "data/validation-0.parquet"]),
        (["a.jsonl", "dev-tools.jsonl", "latest.jsonl"], ["Test.jsonl", "validation/a.jsonl"]),
        (["train/a.jsonl", "unit_test_train.jsonl"], ["test_sft/a.jsonl", "en.dev.jsonl"]),
        (["wiki.train.raw"], ["wiki.test.raw", "wiki.valid.raw"]),
    ],
)
def test_a_folders_evaluation_files_are_not_trained_on(tmp_path, prepare, trained, evaluation):
    folder = fill(tmp_path / "test", *trained, *evaluation)
    assert read(folder) == trained
    (line,) = (x for x in prepare(folder, Letters()).describe() if "evaluation data" in x)
    assert all(name in line for name in evaluation)
    assert read(folder / evaluation[0]) == evaluation[:1]
    data = prepare(folder, Letters(), held_out=folder / evaluation[0])
    assert texts_of(data, "held_out") == evaluation[:1]


def test_a_held_out_file_is_never_trained_on_by_any_name(tmp_path, prepare):
    folder = fill(tmp_path / "data", "a.jsonl", "b.jsonl")
    (tmp_path / "soft.jsonl").symlink_to(folder / "b.jsonl")
    os.link(folder / "b.jsonl", tmp_path / "hard.jsonl")
    for files in folder, folder / "*.jsonl", sorted(folder.iterdir()):
        for name in "data/b.jsonl", "soft.jsonl", "hard.jsonl":
            data = prepare(files, Letters(), held_out=tmp_path / name)
            assert texts_of(data, "training") == ["a.jsonl"]
            assert f"left out (held out): {folder / 'b.jsonl'}" in report(data)
    with pytest.raises(ValueError, match="--held-out names all of the files"):
        prepare(folder, Letters(), held_out=folder)


def test_links_are_followed_once_and_a_broken_one_is_refused(tmp_path):
    folder = fill(tmp_path / "data", "a.jsonl")
    (folder / "b.jsonl").symlink_to("a.jsonl")
    (folder / "linked").symlink_to(fill(tmp_path / "elsewhere", "c.jsonl"))
    (folder / "linked/back").symlink_to(folder)
    (folder / "up").symlink_to(fill(tmp_path, "outside.jsonl"))
    assert examples(folder) == [Text("a.jsonl"), Text("c.jsonl")]
    (folder / "gone.jsonl").symlink_to("nowhere")
    with pytest.raises(ValueError, match=r"gone\.jsonl: the link leads to nothing"):
        examples(folder)


def test_a_run_and_a_cache_within_the_folder_are_no_data(tmp_path, prepare):
    fill(tmp_path, "a.jsonl", "b/c.jsonl", "run/metrics.jsonl")
    for _ in range(2):
        data = prepare(tmp_path, Letters(), exclude=[tmp_path / "run"])
        assert data.describe()[0] == f"read: {tmp_path / 'a.jsonl'}, {tmp_path / 'b/c.jsonl'}"
    data = prepare(tmp_path / "b", Letters(), exclude=[tmp_path])  # As with `b --out .`
    assert data.describe()[0] == f"read: {tmp_path / 'b/c.jsonl'}"


def test_a_folder_without_data(tmp_path):
    with pytest.raises(ValueError, match=r"holds no files with data\. .*test\.jsonl is left out"):
        read(fill(tmp_path, "test.jsonl"))
