"""What earlier releases saved opens whole."""

import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxdsa._src.checkpoints.runs.settings import PlaceInData, Progress, Settings
from jaxdsa._src.commands.cli import main
from jaxdsa._src.data.dataset import Cursor, Dataset
from jaxdsa._src.data.rows import Row
from jaxdsa._src.training.resuming import cursor_of
from jaxdsa.nnx import load_model
from jaxdsa.training import Config
from tests.support import DATA, assert_close
from tests.training.support import assert_same_metrics, metrics, train

ONE, TWO, THREE = (DATA / f"run_format_{number}" for number in (1, 2, 3))
UNVERIFIED = "could not be verified, and the held-out part has changed"


@pytest.fixture
def feed(monkeypatch):
    """Gives training the rows that the release made, on which its losses are known."""

    def rows_of(file):
        arrays = dict(np.load(file))

        def rows(split):
            columns = (arrays[f"{split}.{name}"] for name in Row._fields)
            return (lambda row=row: Row(*row) for row in zip(*columns, strict=True))

        training = ((row, Cursor()) for row in rows("training"))
        monkeypatch.setattr(Dataset, "training", lambda *_: training)
        monkeypatch.setattr(Dataset, "held_out", lambda _: rows("held_out"))

    return rows_of


def write_format_1(folder, stored):
    random = np.random.default_rng(0)

    def drawn(low, high):
        shapes = sorted(stored["shapes"].items())
        return {name: random.uniform(low, high, shape).astype("float32") for name, shape in shapes}

    arrays = {"parameters": drawn(-0.3, 0.4), "first_moments": drawn(-0.01, 0.01)}
    arrays |= {"second_moments": drawn(0, 1e-3), "count": np.ones((), "int32")}
    items = {"run": ocp.args.JsonSave(stored["run"]), "arrays": ocp.args.StandardSave(arrays)}
    with ocp.CheckpointManager(folder / "checkpoints") as manager:
        manager.save(1, args=ocp.args.Composite(**items))


def test_the_stored_format_1_resumes_on_other_devices_as_if_unbroken(tmp_path, feed, capsys):
    run = shutil.copytree(ONE / "out", tmp_path / "run é")
    feed(ONE / "dsa_rows.npz")
    train(ONE / "text.txt", "--out", run, "--cp", 2, "--dp", 2)
    report = capsys.readouterr().out
    assert "resuming after step 5 of 12" in report and report.count(UNVERIFIED) == 1
    assert_same_metrics(metrics(run), metrics(ONE), 2e-4)
    assert json.loads((run / "jaxdsa.json").read_text()) == {"format": 3}
    with pytest.raises(SystemExit, match="other text"):
        train("--out", run)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["hybrid", "v4"])
def test_every_model_of_format_1_resumes(tmp_path, feed, model):
    """Version 0.1.0 gave these losses from these arrays, which are drawn here to save room."""
    stored = json.loads((ONE / f"{model}.json").read_text())
    shutil.copy(ONE / "out/jaxdsa.json", tmp_path)
    write_format_1(tmp_path, stored)
    feed(ONE / f"{model}_rows.npz")
    train(ONE / "text.txt", "--out", tmp_path)
    assert_same_metrics(metrics(tmp_path), stored["metrics"], 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [TWO, THREE], ids=["2", "3"])
def test_the_stored_formats_2_and_3_resume_as_if_unbroken(tmp_path, feed, stored):
    run = shutil.copytree(stored / "out", tmp_path / "run")
    feed(stored / "rows.npz")
    train(TWO / "chats.jsonl", "--from", TWO / "source", "--out", run)
    assert_same_metrics(metrics(run), metrics(stored), 2e-4)


@pytest.mark.slow
def test_format_2_goes_on_under_todays_rows_and_checks_its_source(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TWO, tmp_path / "copy"))
    main(["export", "out", "tuned"])
    tokens = np.arange(9)[None]
    assert_close(load_model("tuned")(tokens)[0], load_model("out")(tokens)[0], 2e-5)
    with pytest.raises(SystemExit, match="Give the same weights"):
        train("chats.jsonl", "--from", "tuned", "--out", "out")
    for times_said in 1, 0:  # The same command again, though today's rows give other steps.
        train("chats.jsonl", "--out", "out", "--epochs", 1)
        report = capsys.readouterr().out
        assert report.count(UNVERIFIED) == times_said and " of 9\n" in report


@pytest.mark.parametrize(
    ("step", "batch", "place", "options", "want"),
    [
        (25, 4, (0, 100, 400, "same"), {}, (0, 250)),
        (25, 4, (0, 100, 1000, "same"), {}, (0, 100)),
        (100, 4, (0, 400, 400, "same"), {}, (1, 0)),
        # Format 2: past its first epoch, by its steps, and with --steps, which says nothing.
        (225, 4, (2, 100, None, None), {"steps": 300}, (2, 250)),
        (25, 4, (0, 100, None, None), {}, (0, 250)),
        (25, 8, (0, 200, None, None), {"epochs": 2}, (0, 500)),
        (25, 8, (0, 200, None, None), {"steps": 100}, (0, 200)),
    ],
)
def test_a_run_goes_on_from_the_same_share_of_its_epoch(step, batch, place, options, want):
    class Rows:
        rows_in_epoch, digest = 1000, "same"

    rates = {"learning_rate": 1, "indexer_learning_rate": 1}
    settings = Settings(source="x", steps=100, batch_size=batch, seq_len=64, padded_to=1, **rates)
    saved = Progress(settings, step, PlaceInData(*place), None, None)
    assert cursor_of(saved, Rows, Config(**options)) == want
