"""`jaxdsa train` as users run it: the wait for its first step, and the time of later steps.

    python -m benchmarks.models.command JOB [JOB ...] [--folder DIR] [--runs N] [-- TRAIN'S FLAGS]

The jobs are those of `benchmarks.models.steps`. Each starts from a saved checkpoint of random
weights that lies in the page cache, with default options, and evaluates on 131,072 held-out tokens
before its first step. A job's first run tokenises and compiles, and later runs find both cached.

JAX may take only the job's gigabytes, so a run that ends shows that the job fits them. The jobs too
large for a small disk draw their weights on the device.
"""

import argparse
import contextlib
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

from benchmarks.common import random_checkpoint
from benchmarks.common.measuring import report, wait_for_the_gpu
from benchmarks.models.steps import JOBS, LONGEST_CHAT, SHORTEST_CHAT

_DATA_TOKENS = 3_000_000  # Enough for a held-out part of the largest size.


def write_data(job, file):
    """Documents that fill a row each, or chats of many lengths where only a share is answer."""
    random, words = np.random.default_rng(0), np.array(random_checkpoint.words())

    def text(tokens):
        return " ".join(["a", *random.choice(words, tokens - 1).tolist()])

    def chat(tokens):
        answer = round(job.answer_share * tokens)
        turns = {"user": text(tokens - answer), "assistant": text(answer)}
        return [{"role": role, "content": content} for role, content in turns.items()]

    if job.answer_share == 1:
        rows = [{"text": text(job.length - 1)} for _ in range(_DATA_TOKENS // job.length)]
    else:
        count = 2 * _DATA_TOKENS // (SHORTEST_CHAT + LONGEST_CHAT)
        rows = [{"messages": chat(n)} for n in random.integers(SHORTEST_CHAT, LONGEST_CHAT, count)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def prepared_arguments(name, job, folder):
    """Those of `train`, but for `--out`. It writes whichever of its files are not there yet."""
    write = random_checkpoint.checkpoint_in if job.is_saved else random_checkpoint.config_in
    source = write(folder, job.model, job.layers)
    data = folder / f"{name}.jsonl"
    if not data.exists():
        write_data(job, data)
    arguments = [data, "--from", source, "--seq-len", job.length, "--batch-size", job.rows]
    if job.lora:
        arguments += ["--lora", job.lora]
    if job.quantize:
        arguments += ["--quantize", job.quantize]
    if not job.is_saved:
        arguments.append("--random-weights")
    return [str(x) for x in (*arguments, "--cache", folder / f"{name}-cache")]


def bytes_of_the_gpu(kind):
    query = "nvidia-smi", "--id=0", f"--query-gpu=memory.{kind}", "--format=csv,noheader,nounits"
    return int(subprocess.check_output(query)) * 2**20


def environment_for(job):
    """JAX gets the job's memory, and keeps its programs in the command's own cache."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    if shutil.which("nvidia-smi"):
        total = bytes_of_the_gpu("total")
        environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{job.gigabytes * 1e9 / total:.4f}"
    return environment


def await_steps(process, metrics, count):
    """The lines of the steps so far, once there are so many."""
    while True:
        whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        steps = [line for line in map(json.loads, whole_lines) if line["stage"] != "held_out"]
        if len(steps) >= count:
            return steps
        if process.poll() is not None:
            raise SystemExit(f"The command ended with {process.returncode}, before step {count}.")
        time.sleep(0.02)


def time_run(label, job, arguments, steps):
    """The command is killed once it has taken the steps, so that it saves nothing."""
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as printed:
        metrics, environment = pathlib.Path(out, "metrics.jsonl"), environment_for(job)
        command = sys.executable, "-m", "jaxdsa", "train", *arguments, "--out", out
        began = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=printed) as process:
            try:
                await_steps(process, metrics, 1)
                report(label, f"{time.perf_counter() - began:6.1f} s to the end of the first step")
                _, *later = await_steps(process, metrics, steps)
                if shutil.which("nvidia-smi"):
                    report("", f"{bytes_of_the_gpu('used') / 1e9:6.1f} GB of the GPU are in use")
            finally:
                process.kill()
        printed.seek(0)
        notes = [line.strip() for line in printed if line.startswith(("devices:", "memory:"))]
    report("", "; ".join(notes))
    if later:
        speed = statistics.median(line["tokens_per_second"] for line in later)
        each = f"{1e3 * job.rows * job.length / speed:6.1f} ms a step"  # Padding counts against it.
        report("", f"{each}, {speed:,.0f} tokens/s, loss {later[-1]['loss']:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--folder", help="keeps the checkpoints, the data and the caches")
    parser.add_argument("--runs", type=int, default=2, help="of each job; 0 only writes its files")
    parser.add_argument("--steps", type=int, default=11, help="the speed is read every fifth")
    for name in "layers", "length", "gigabytes":
        parser.add_argument(f"--{name}", type=int, help="in place of the job's")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    changes = {x: getattr(options, x) for x in ("layers", "length", "gigabytes")}

    jax.config.update("jax_platforms", "cpu")  # The device is for the command alone.
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(options.folder or stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.jobs:
            job = JOBS[name]._replace(**{field: x for field, x in changes.items() if x})
            print(f"\n{job} (JAX {jax.__version__})", flush=True)
            arguments = prepared_arguments(name, job, folder)
            for _ in range(options.runs):
                wait_for_the_gpu()
                label = "compiled before" if (folder / f"{name}-cache").exists() else "cold"
                time_run(label, job, [*arguments, *flags], options.steps)


if __name__ == "__main__":
    main()
