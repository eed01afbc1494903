"""`jaxdsa train` in a process of its own, and what it leaves in a folder."""

import json
import os
import socket
import subprocess
import sys

import pytest

from jaxdsa._src.commands.cli import main


def _words(options):
    quiet = [] if "--sample-tokens" in options else ["--sample-tokens", "0"]  # It compiles twice.
    return ["train", *quiet, *map(str, options)]


def start(*options, **variables):
    # These runs are short, and spend their time compiling.
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    environment |= variables
    command = [sys.executable, "-m", "jaxdsa", *_words(options)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(*processes, status=(0,)):
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode in status for process in processes), outputs
    return outputs


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def without_speed(lines):
    return [{name: x for name, x in line.items() if name != "tokens_per_second"} for line in lines]


def assert_same_metrics(got, want, tolerance):
    """Those that `want` has."""
    want = without_speed(want)
    got = [{name: one[name] for name in other} for one, other in zip(got, want, strict=True)]
    assert got == [pytest.approx(line, abs=tolerance) for line in want]


def train(*options):
    main(_words(options))
