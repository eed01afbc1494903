import json
import os
import re
import shutil
import threading
import time

import filelock
import numpy as np
import pytest

from jaxdsa._src.checkpoints.runs.formats import saved_steps
from jaxdsa._src.checkpoints.runs.reading import newest_step
from jaxdsa._src.commands.storage_errors import storage_errors_reported_once
from jaxdsa.nnx import load_model
from tests.support import DATA
from tests.training.support import finish, metrics, start, train, without_speed

STORED = DATA / "run_format_1"
TEXT = STORED / "text.txt"


@pytest.fixture
def folder(tmp_path):
    """A run that was killed in its warm-up, two steps after its checkpoint."""
    return shutil.copytree(STORED / "out", tmp_path / "run é")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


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
        ([TEXT, "--optimizer", "muon"], "--optimizer adamw, not muon"),
    ],
)
def test_another_run_is_refused(folder, options, message):
    refused(folder, message, *options)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("jaxdsa.json", json.dumps({"format": 4}), "has format 4, and this jaxdsa reads up to 3"),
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
def test_an_address_or_an_unset_variable_is_not_taken_for_a_folder(out):
    with pytest.raises(SystemExit, match="must be the path of a folder"):
        train("--out", out)


def test_other_data_or_another_source_is_refused_whatever_the_files_size_and_time(tmp_path):
    copy = shutil.copytree(DATA / "run_format_2", tmp_path / "copy")
    data, source = copy / "chats.jsonl", copy / "source"
    folder = shutil.copytree(DATA / "run_format_3/out", tmp_path / "run")
    for files in [], [data, "--held-out", TEXT]:
        refused(folder, "other text", *files, "--from", source)
    (template := tmp_path / "template.jinja").write_text("{{ messages }}")
    refused(folder, "another --chat-template", data, "--from", source, "--chat-template", template)

    for file, old, new, message in (
        (data, b"ok!", b"no!", "other text"),
        (source / "tokenizer.json", b"<|tool|>", b"<|loot|>", "another vocabulary"),
    ):
        content, before = file.read_bytes(), file.stat()
        file.write_bytes(content.replace(old, new, 1))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        refused(folder, message, data, "--from", source)


@pytest.mark.slow
def test_a_run_that_saves_every_step_is_read_while_it_goes_on(tmp_path):
    options = TEXT, "--steps", 10**6, "--seq-len", 48, "--batch-size", 2, "--save-every", 1
    process = start(*options, "--out", tmp_path)

    def wait_for(step):
        while max(saved_steps(tmp_path), default=0) < step:
            assert process.poll() is None, process.communicate()
            time.sleep(0.01)

    try:
        wait_for(1)
        with newest_step(tmp_path) as saved:
            wait_for(saved.progress.step + 4)
            assert saved.progress.step in saved_steps(tmp_path)
        assert np.isfinite(load_model(tmp_path).head_bias[...]).all()
        wait_for(max(saved_steps(tmp_path)) + 2)
    finally:
        process.terminate()
    finish(process, status=(143,))
    assert len(saved_steps(tmp_path)) == 2


def test_a_failure_in_another_thread_is_still_shown(monkeypatch):
    shown = []
    monkeypatch.setattr(threading, "excepthook", shown.append)
    with storage_errors_reported_once():
        (thread := threading.Thread(target=lambda: 1 / 0)).start()
        thread.join()
    assert [failure.exc_type for failure in shown] == [ZeroDivisionError]
