import json
import re
import shutil
import time

import filelock
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.support import DATA
from tests.training.support import assert_same_metrics, finish, metrics, start, train, without_speed

STORED = DATA / "run_format_1"
TEXT = STORED / "text.txt"


@pytest.fixture
def folder(tmp_path):
    """A run that was killed in its warm-up, two steps after its checkpoint."""
    return shutil.copytree(STORED / "out", tmp_path / "run é")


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


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_the_stored_format_resumes_on_other_devices_as_if_unbroken(folder, capsys):
    train(TEXT, "--out", folder, "--cp", 2, "--dp", 2)
    assert "resuming after step 5 of 12" in capsys.readouterr().out
    assert_same_metrics(metrics(folder), metrics(STORED), 2e-4)
    assert json.loads((folder / "jaxdsa.json").read_text()) == {"format": 2}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["hybrid", "v4"])
def test_every_model_of_format_1_resumes(folder, model):
    """Version 0.1.0 gave these losses from these arrays, which are drawn here to save room."""
    stored = json.loads((STORED / f"{model}.json").read_text())
    shutil.rmtree(folder / "checkpoints")
    (folder / "metrics.jsonl").unlink()
    write_format_1(folder, stored)
    train(TEXT, "--out", folder)
    assert_same_metrics(metrics(folder), stored["metrics"], 2e-4)


@pytest.mark.slow
def test_a_kill_during_a_save_loses_nothing_and_a_run_can_grow(tmp_path):
    options = TEXT, "--steps", 30, "--seq-len", 48, "--batch-size", 2, "--mtp-depth", 0
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    process = start(*options, "--out", broken, "--save-every", 7)
    while not any(broken.glob("checkpoints/14.*tmp*/arrays*")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)
    process.kill()
    process.communicate()
    for folder in broken, whole, whole:
        ((report, _),) = finish(start(*options, "--out", folder))
        assert without_speed(metrics(folder)) == without_speed(metrics(broken))
    assert "after step 30 of 30" in report and not any(broken.glob("checkpoints/*tmp*"))

    finish(start(TEXT, "--out", whole, "--steps", 32, "--mtp-depth", 0))
    assert without_speed(metrics(whole)[:31]) == without_speed(metrics(broken))
    assert [line["step"] for line in metrics(whole)[31:]] == [31, 32, 32]


def refused(folder, message, *options):
    before = contents(folder)
    with pytest.raises(SystemExit, match=f"^jaxdsa: .*{message}.*$"):
        train(*options, "--out", folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([TEXT, "--model", "v4"], "holds a run with --model dsa, not v4"),
        ([TEXT, "--mtp-depth", 1], "--mtp-depth 0, not 1"),
        ([TEXT, "--steps", 1], "--steps 4, not 1"),
        ([TEXT, "--seed", 1], "--seed 0, not 1"),
        ([TEXT, "--dp", 3], "--batch-size must be a multiple of 3 .* has 2"),
        ([TEXT, "--layout", "zigzag_per_document"], "Resume with --layout zigzag"),
        ([TEXT, "--lr", 1], "--learning-rate 0.005, not 1.0"),
        ([TEXT, "--from", "."], "holds a run with no --from"),
        ([TEXT, TEXT], "other text"),
        ([], "other text"),
    ],
)
def test_another_run_is_refused(folder, options, message):
    refused(folder, message, *options)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("jaxdsa.json", json.dumps({"format": 3}), "has format 3, and this jaxdsa reads up to 2"),
        ("jaxdsa.json", "", "does not name a format"),
        ("jaxdsa.json", None, "holds checkpoints, but no jaxdsa.json"),
    ],
)
def test_a_foreign_folder_is_left_alone(folder, name, text, message):
    (folder / name).unlink()
    if text is not None:
        (folder / name).write_text(text)
    refused(folder, message, TEXT)


@pytest.mark.parametrize(
    ("name", "text"),
    [("run/metadata", "{"), pytest.param("arrays/manifest.ocdbt", "", marks=pytest.mark.slow)],
)
def test_a_damaged_checkpoint_is_named_and_left_alone(folder, name, text):
    """In a process of its own, as the other reads outlive the one that fails."""
    (folder / "checkpoints/5" / name).write_text(text)
    before = contents(folder)
    ((_, errors),) = finish(start(TEXT, "--out", folder), status=(1,))
    assert "Traceback" not in errors
    without_paths = errors.replace(str(folder.parent), "")
    assert re.fullmatch("jaxdsa: .*checkpoints/5 cannot be read.{,300}\n", without_paths)
    assert "bound method" not in errors
    assert contents(folder) == before


def test_two_runs_do_not_share_a_folder(folder):
    with filelock.FileLock(folder / ".lock"):
        refused(folder, "Another run is writing", TEXT)


@pytest.mark.parametrize("out", ["gs://bucket/run", ""])
def test_an_address_or_an_unset_variable_is_not_taken_for_a_folder(out, capsys):
    with pytest.raises(SystemExit):
        train("--out", out)
    assert "must be the path of a folder" in capsys.readouterr().err
