"""`jaxdsa train` as users run it, in processes of its own."""

import math
import re

import jax
import pytest

from jaxdsa._src.base.device import Device
from jaxdsa._src.commands.cli import main
from jaxdsa._src.training.loop import _with_loss_scaling
from tests.training.support import finish, free_port, metrics, start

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
            70,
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
def test_v4_learns_on_two_ranks():
    options = "--model", "v4", "--cp", "2", "--layout", "zigzag_per_document", "--steps", "80"
    ((report, _),) = finish(start(*options, "--batch-size", "2", "--seq-len", "96"))
    assert figure("held-out loss", report) < figure("byte entropy", report) - 0.2


@pytest.mark.slow
def test_the_hybrid_model_learns_on_two_ranks():
    options = "--model", "hybrid", "--cp", "2", "--mtp-depth", "1", "--steps", "60"
    ((report, _),) = finish(start(*options, "--batch-size", "2", "--seq-len", "96"))
    assert figure("held-out loss", report) < figure("byte entropy", report) - 0.2
    assert figure("depth 1", report) < figure("byte entropy", report)


@pytest.mark.slow
def test_four_ranks_reach_the_losses_of_one(alone):
    ((report, _),) = finish(start(*SHORT, "--cp", "4"))
    assert "4 x cpu" in report
    assert losses(report) == pytest.approx(alone, abs=2e-3)


@pytest.mark.parametrize("launcher", ["options", "slurm"])
@pytest.mark.slow
def test_two_processes_reach_the_losses_of_one(alone, launcher, tmp_path):
    port = free_port()

    def process(rank):
        if launcher == "options":
            cluster = (
                "--coordinator",
                f"127.0.0.1:{port}",
                "--num-processes",
                "2",
                "--process-id",
                rank,
            )
            return start(
                *SHORT,
                "--cp",
                "2",
                "--exchange",
                "streaming",
                *cluster,
                "--out",
                tmp_path,
                "--sample-tokens",
                4,
            )
        slurm = {
            "JOB_ID": "1",
            "STEP_NODELIST": "127.0.0.1",
            "NTASKS": "2",
            "PROCID": rank,
            "LOCALID": rank,
        }
        return start(
            *SHORT,
            JAX_COORDINATOR_PORT=port,
            **{f"SLURM_{name}": value for name, value in slurm.items()},
        )

    (report, _), (silent, no_progress) = finish(process("0"), process("1"))
    assert "2 x cpu" in report
    assert losses(report) == pytest.approx(alone, abs=2e-3)
    assert "loss" not in silent + no_progress
    if launcher == "options":
        assert "sample: " in report
        assert [line["step"] for line in metrics(tmp_path)] == [*range(1, 13), 12]
        ((resumed, _),) = finish(start(*SHORT, "--out", tmp_path))
        assert "after step 12 of 12" in resumed
        assert losses(resumed) == pytest.approx(losses(report), abs=2e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cp", "4", "--seq-len", "100"], "--seq-len must be a multiple of 8 .*try 104"),
        (["--implementation", "mosaic_gpu"], "need an NVIDIA GPU"),
        (["--process-id", "0"], "go together"),
        (["--lora", "4"], "--lora needs --from"),
        (["--save-every", "5"], "needs --out"),
        (["--out", __file__], "File exists"),
    ],
)
def test_bad_options_get_one_line(options, message):
    with pytest.raises(SystemExit, match=f"^jaxdsa: .*{message}.*$"):
        main(["train", *options])


@pytest.mark.slow
def test_float16_reaches_the_losses_of_float32(alone):
    ((report, _),) = finish(start(*SHORT, "--dtype", "float16"))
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
