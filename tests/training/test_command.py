"""`jaxdsa train` as users run it, in processes of its own."""

import math
import os
import re
import socket
import subprocess
import sys

import pytest

SHORT = ["--steps", "12", "--seq-len", "48", "--batch-size", "2", "--mtp-depth", "1"]


def start(*options, **variables):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    if "--mtp-depth" in options:  # These runs are short, and spend their time compiling.
        environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = [sys.executable, "-m", "jaxdsa", "train", *options]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), outputs
    return outputs


def figure(label, report):
    return float(re.search(rf"{label}: ([\d.]+)", report)[1])


def losses(report):
    return [figure(label, report) for label in ("held-out loss", "depth 1")]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


@pytest.fixture(scope="module")
def alone():
    ((report, _),) = finish(start(*SHORT))
    return losses(report)


def test_a_short_run_beats_guessing(alone):
    assert max(alone) < math.log(257) - 1


@pytest.mark.slow
def test_it_learns_real_text_and_the_indexer_learns_to_select():
    ((report, progress),) = finish(
        start("--dense-steps", "80", "--warmup-steps", "40", "--steps", "30")
    )
    assert "implementation: xla" in report
    assert "loss=" in progress and "tokens/s=" in progress
    assert figure("held-out loss", report) < figure("byte entropy", report) - 0.4
    assert figure("after the warm-up", report) > figure("before the warm-up", report) + 0.2
    assert figure("at the end", report) > 2 * figure("random", report)


@pytest.mark.slow
def test_v4_learns_on_two_ranks():
    options = "--model", "v4", "--cp", "2", "--layout", "zigzag_per_document", "--steps", "80"
    ((report, _),) = finish(start(*options, "--batch-size", "4"))
    assert figure("held-out loss", report) < figure("byte entropy", report) - 0.2


@pytest.mark.slow
def test_four_ranks_reach_the_losses_of_one(alone):
    ((report, _),) = finish(start(*SHORT, "--cp", "4"))
    assert "4 x cpu" in report
    assert losses(report) == pytest.approx(alone, abs=2e-3)


@pytest.mark.parametrize("launcher", ["options", "slurm"])
@pytest.mark.slow
def test_two_processes_reach_the_losses_of_one(alone, launcher):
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
            return start(*SHORT, "--cp", "2", "--exchange", "streaming", *cluster)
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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cp", "4", "--seq-len", "100"], "--seq-len must be a multiple of 8 .*try 104"),
        (["--implementation", "mosaic_gpu"], "need a Hopper GPU"),
        (["--process-id", "0"], "go together"),
    ],
)
def test_bad_options_get_one_line(options, message):
    process = start(*options)
    _, errors = process.communicate()
    assert process.returncode == 1
    assert re.fullmatch(f"jaxdsa: .*{message}.*\n", errors)
