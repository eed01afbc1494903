"""`jaxdsa train` as users run it, in processes of its own."""

import math
import re
import typing

import jax
import numpy as np
import pytest

from jaxdsa._src.base.device import Device
from jaxdsa._src.commands.cli import main
from jaxdsa._src.models.presets import PRESETS
from jaxdsa._src.training.step import _with_loss_scaling
from jaxdsa.training import Config
from tests.training.support import finish, free_port, metrics, start, train

_OPTIMISED = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}  # For a run that spends its time on steps.
SHORT = ["--steps", "12", "--seq-len", "48", "--batch-size", "2", "--mtp-depth", "1"]


def figure(label, report):
    return float(re.search(rf"{label}: ([\d.]+)", report)[1])


def losses(report):
    return [figure(label, report) for label in ("held-out loss", "depth 1")]


@pytest.fixture(scope="module")
def alone():
    ((report, _),) = finish(start(*SHORT))
    return losses(report)


def test_a_short_run_beats_guessing(alone):
    assert max(alone) < math.log(257) - 1


@pytest.mark.slow
def test_it_learns_real_text_and_the_indexer_learns_to_select():
    ((report, progress),) = finish(
        start(
            "--dense-steps",
            220,
            "--warmup-steps",
            25,
            "--steps",
            10,
            "--batch-size",
            4,
            **_OPTIMISED,
        )
    )
    assert "implementation: xla" in report
    assert "loss=" in progress and "tokens/s=" in progress
    assert figure("held-out loss", report) < figure("byte entropy", report) - 0.4
    assert figure("after the warm-up", report) > figure("before the warm-up", report) + 0.2
    assert figure("at the end", report) > 2 * figure("random", report)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_v4_learns_on_two_ranks():
    options = "--model", "v4", "--cp", "2", "--layout", "zigzag_per_document", "--steps", "80"
    ((report, _),) = finish(start(*options, "--batch-size", "2", "--seq-len", "96"))
    assert figure("held-out loss", report) < figure("byte entropy", report) - 0.2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_hybrid_model_learns_on_two_ranks():
    options = "--model", "hybrid", "--cp", "2", "--mtp-depth", "1", "--steps", "60"
    ((report, _),) = finish(start(*options, "--batch-size", "2", "--seq-len", "96"))
    assert figure("held-out loss", report) < figure("byte entropy", report) - 0.2
    assert figure("depth 1", report) < figure("byte entropy", report)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_four_ranks_reach_the_losses_of_one(alone, capsys):
    train(*SHORT, "--cp", "4")
    report = capsys.readouterr().out
    assert "4 x cpu" in report
    assert losses(report) == pytest.approx(alone, abs=2e-3)


@pytest.mark.slow
def test_two_tasks_of_slurm_reach_the_losses_of_one(alone, tmp_path, capsys):
    options = *SHORT, "--cp", 2, "--exchange", "streaming", "--out", tmp_path, "--sample-tokens", 4
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    job["JAX_COORDINATOR_PORT"] = free_port()
    tasks = [start(*options, **job, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"]
    (report, _), other = finish(*tasks)
    assert "2 x cpu" in report and "sample: " in report
    assert losses(report) == pytest.approx(alone, abs=2e-3)
    assert not re.search("loss|Connection refused", "".join(other))
    assert [line["step"] for line in metrics(tmp_path)] == [*range(1, 13), 12]

    train(*SHORT, "--out", tmp_path)
    resumed = capsys.readouterr().out
    assert "after step 12 of 12" in resumed
    assert losses(resumed) == pytest.approx(losses(report), abs=2e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cp", "4", "--seq-len", "100"], "--seq-len must be a multiple of 8 .*try 104"),
        (["--implementation", "mosaic_gpu"], "need an NVIDIA GPU"),
        (["--process-id", "0"], "go together"),
        (["--coordinator", "a", "--num-processes", "2", "--process-id", "0"], "HOST:PORT"),
        (["--lora", "4"], "--lora needs --from"),
        (["--save-every", "5"], "needs --out"),
        (["--out", __file__], "File exists"),
        (["--lora-alpha", "4"], "--lora-alpha needs --lora"),
        (["--chat-template", __file__], "--chat-template needs --from"),
        (["--epochs", "1e308"], "at most 2,147,483,647 steps"),
        (["--seq-len", "1000000000"], "from 2 to 16,777,216"),
        (["a", "--held-out", "test-0", "test-1"], "test-1 follows --held-out's file"),
    ],
)
def test_bad_options_get_one_line(options, message):
    with pytest.raises(SystemExit, match=f"^jaxdsa: .*{message}.*$"):
        main(["train", *options])


@pytest.mark.parametrize(
    "words",
    [
        "train --from a --from b",
        "train --lr 1 --learning-rate 2",
        "train --mix 1 --mix 2",
        "preview --config a --config b",
        "export run tuned --dtype float32 --dtype float16",
        "generate run --prompt a --prompt b",
    ],
)
def test_a_repeated_flag_never_drops_its_first_value(words, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(words.split())
    assert re.fullmatch("jaxdsa: .*--.* multiple times.\n", capsys.readouterr().err)


@pytest.mark.parametrize("broken", [lambda *_: np.ones(2) + np.ones(3), lambda *_: [1, 2, 3]])
def test_a_bug_keeps_its_traceback(broken, monkeypatch):
    """One fails within a library, and the other where jaxdsa unpacks its result."""
    monkeypatch.setattr("jaxdsa._src.training.inputs.describe_model", broken)
    with pytest.raises(ValueError, match=r"broadcast|unpack"):
        main(["preview"])


def test_the_config_offers_every_preset():
    hints = typing.get_type_hints(Config)
    models, presets = (typing.get_args(typing.get_args(hints[x])[0]) for x in ("model", "preset"))
    assert {*models} == {*PRESETS} and {*presets} == {x for some in PRESETS.values() for x in some}


@pytest.mark.slow
def test_float16_reaches_the_losses_of_float32(alone, capsys):
    train(*SHORT, "--dtype", "float16")
    report = capsys.readouterr().out
    assert "implementation: xla, float16" in report
    assert losses(report) == pytest.approx(alone, abs=0.01)


@pytest.mark.parametrize("size", [2.0**-30, 2.0**8])
def test_loss_scaling_keeps_small_gradients_and_backs_off_from_large_ones(size):
    def objective(x):
        return x.astype("float16").astype("float32") * size

    assert _with_loss_scaling(jax.vjp(objective, 1.0)[1]) == (size,)


@pytest.mark.parametrize(
    ("platform", "capability", "want"),
    [("cpu", None, False), ("gpu", "7.5", False), ("gpu", "8.0", True), ("gpu", "10.0", True)],
)
def test_bfloat16_is_the_default_only_where_the_device_has_it(platform, capability, want):
    assert Device(platform, "any", capability, None).has_bfloat16 == want
