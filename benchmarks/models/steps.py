"""The trainer's step on whole models, with random weights and one document in each row.

    python -m benchmarks.models.steps JOB [JOB ...] [--remat LEVEL ...] [--kernels] [--plan]

Every level must give the loss and the gradients' norm of the first. `benchmarks.peers.everyday`
times PyTorch on some of the same jobs.
"""

import argparse
import ast
import concurrent.futures
import contextlib
import functools
import json
import math
import os
import pathlib
import tempfile
import time
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common.measuring import absent_h100s, milliseconds, report, wait_for_the_gpu
from benchmarks.common.profiles import report_profile
from benchmarks.common.published_configs import MODELS
from jaxdsa._src.checkpoints.runs import source as sources
from jaxdsa._src.checkpoints.runs.blueprint import Blueprint
from jaxdsa._src.checkpoints.runs.settings import Settings
from jaxdsa._src.data.rows import Row
from jaxdsa._src.layers.common.narrow_kernel import with_wide_kernels
from jaxdsa._src.models.arrays import arrays_of
from jaxdsa._src.models.model import ModelOptions
from jaxdsa._src.training import devices, step
from jaxdsa._src.training.costs import memory
from jaxdsa._src.training.plan import TrainingPlan
from jaxdsa._src.training.recomputation import fitted_steps
from jaxdsa.training import Config, next_token

# The levels round differently in bfloat16, which a norm over all gradients mostly averages out.
LOSS_TOLERANCE, NORM_TOLERANCE = 1e-3, 2e-2
LONGEST_CHECKED = 32_768  # A longer row is checked as several documents, which is quicker.
SHORTEST_CHAT, LONGEST_CHAT = 150, 1200


class Job(NamedTuple):
    model: str
    rows: int
    length: int
    lora: int = 16
    layers: int | None = None  # By default, all.
    gigabytes: int = 76  # What JAX has of an H100.
    answer_share: float = 1.0  # Below 1, a row is packed with chats that end in such answers.
    lora_targets: str | None = None
    fp8: bool = False
    quantize: str | None = None
    is_saved: bool = True  # Whether `benchmarks.models.command` writes a checkpoint to start from.


JOBS = {
    "lora": Job("qwen3-8b", 4, 2048),
    "full": Job("qwen3-1.7b", 8, 2048, lora=0),
    "lora-30gb": Job("qwen3-8b", 4, 2048, gigabytes=30),
    "lora-chats": Job("qwen3-8b", 4, 2048, answer_share=1 / 3),
    "dense": Job("qwen3-0.6b", 1, 32_768, lora=0),
    "hybrid": Job("qwen3.5-2b", 1, 32_768, lora=0),
    "long": Job("qwen3-8b", 1, 262_144),
    "experts": Job("qwen3-30b-a3b", 4, 2048, layers=12),
    "v4-flash": Job("slice-v4-flash", 1, 32_768),
    "glm-5": Job("slice-glm-5", 1, 32_768),
    "qwen3.5-35b": Job("qwen3.5-35b", 1, 32_768, layers=8),
    "qwen2-lora": Job("qwen2.5-7b", 2, 4096),
    "qwen2-full": Job("qwen2.5-1.5b", 16, 1024, lora=0),
    "v4-flash-fp4": Job("slice-v4-flash-fp4", 1, 32_768, quantize="published", is_saved=False),
    "8b-4bit": Job("qwen3-8b", 1, 8192, gigabytes=10, quantize="4bit"),
    # Its checkpoint would take 70 GB of disk.
    "35b-4bit": Job("qwen3.5-35b", 1, 32_768, gigabytes=32, quantize="4bit", is_saved=False),
}


def blueprint_of(job, folder, mesh):
    fields = MODELS[job.model] | ({} if job.layers is None else {"num_hidden_layers": job.layers})
    pathlib.Path(folder, "config.json").write_text(json.dumps(fields))
    settings = Settings(
        source=folder,
        random_weights=True,
        lora=job.lora,
        lora_targets=job.lora_targets,
        param_dtype="bfloat16" if job.lora else "float32",
        fp8=job.fp8,
        quantize=job.quantize,
        steps=100,
        seq_len=job.length,
        batch_size=job.rows,
        padded_to=1,
        learning_rate=1e-20,  # The weights stay, so that all levels can be compared.
        indexer_learning_rate=1e-20,
    )
    options = ModelOptions(
        dtype=jnp.dtype("bfloat16"),
        param_dtype=jnp.dtype(settings.param_dtype),
        cp=devices.context_parallel(Config(), mesh, experts=0),
        implementation=None,
        fsdp_axes=(),
    )
    source, model = sources.describe_model(settings, sources.open_source(settings))
    return Blueprint(settings, source, model, options)


def plan_of(blueprint, mesh, remat):
    return TrainingPlan(Config(remat=remat), mesh, None, blueprint, None, None, next_token, None)


def compiled_start(blueprint, mesh, narrow=None):
    """A program that draws the weights and makes the optimiser's state.

    With a `narrow` blueprint of the same model, the weights are that one's, widened.
    """
    (take_step,) = plan_of(blueprint, mesh, "blocks").steps(True).values()

    def start():
        model = (narrow or blueprint)._new_model(jnp.dtype(blueprint.settings.param_dtype))
        drawn = arrays_of(model if narrow is None else with_wide_kernels(model))
        arrays = {name: drawn[name].astype(like.dtype) for name, like in blueprint.shapes.items()}
        return arrays, take_step.first_state(arrays)

    shardings = jax.tree.map(lambda x: x.sharding, (blueprint.shapes, take_step.state_shapes))
    with jax.set_mesh(mesh), jax.default_prng_impl("rbg"):
        return jax.jit(start, out_shardings=shardings).lower().compile


def random_row(job, document, seed):
    random, places = np.random.default_rng(seed), np.arange(job.length, dtype=np.int32)
    tokens = random.integers(0, 100_000, job.length, np.int32)
    if job.answer_share == 1:
        return Row(tokens=tokens, segment_ids=1 + places // document, trained=places >= 0)
    lengths = random.integers(SHORTEST_CHAT, LONGEST_CHAT, job.length)
    bounds = np.r_[0, lengths.cumsum()].clip(max=job.length)
    ids = np.searchsorted(bounds, places, side="right").astype(np.int32)
    trained = places >= bounds[ids] - job.answer_share * (bounds[ids] - bounds[ids - 1])
    return Row(tokens=tokens, segment_ids=ids, trained=trained)


def random_batch(job, feeder, document):
    rows = [functools.partial(random_row, job, document, seed) for seed in range(job.rows)]
    return feeder.batch(rows, 1)


class Stepper:
    """Holds one job's weights, which its levels share."""

    def __init__(self, start, checked, timed):
        self.arrays, self.state = start()
        self.checked, self.timed, self.expected, self.last = checked, timed, None, None

    def step(self, take_step, batch):
        if take_step is not self.last:  # It may want the moments on the host.
            shardings = jax.tree.map(lambda x: x.sharding, take_step.state_shapes)
            self.state, self.last = jax.device_put(self.state, shardings), take_step
        self.arrays, self.state, found = take_step(self.arrays, self.state, batch)
        return found

    def loss_and_norm(self, take_step):
        found = jax.device_get(self.step(take_step, self.checked))
        loss = float(found.means["loss"].total / found.means["loss"].size)
        return loss, float(found.figures["gradient_norm"])

    def checked_time(self, take_step, samples):
        loss, norm = self.loss_and_norm(take_step)
        self.expected = want_loss, want_norm = self.expected or (loss, norm)
        same_loss = math.isclose(loss, want_loss, rel_tol=LOSS_TOLERANCE)
        if not (same_loss and math.isclose(norm, want_norm, rel_tol=NORM_TOLERANCE)):
            raise SystemExit(f"Wrong result: loss and norm {loss, norm}, for {self.expected}.")
        elapsed = milliseconds(self.step, take_step, self.timed, samples=samples)
        return f"{elapsed:6.1f} ms, loss {loss:.4f}, norm {norm:.4f}"


def compiled_levels(job, blueprint, mesh, options):
    """The step at each level that fits, by the name to report it under."""
    steps = {}
    with (
        mock.patch.object(memory, "capacity", lambda _: job.gigabytes * 10**9),
        mock.patch.object(memory, "is_reserved", lambda _: True),
        mock.patch.dict(step._COMPILER_OPTIONS, options.xla),
    ):
        for remat in options.remat:
            began = time.perf_counter()
            try:
                fitted = fitted_steps(plan_of(blueprint, mesh, remat))
            except ValueError as refusal:
                report(f"--remat {remat}", str(refusal))
                continue
            name = f"--remat {remat}" + (
                "" if remat == str(fitted.choice) else f" ({fitted.choice})"
            )
            waited, (steps[name],) = time.perf_counter() - began, fitted.steps.values()
            report(name, f"plans {fitted.planned / 1e9:.1f} GB, compiled in {waited:.0f} s")
            if options.hlo:
                pathlib.Path(options.hlo).write_text(steps[name].program.as_text())
    return steps


def measure(job, mesh, options):
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor() as pool:
        blueprint = blueprint_of(job, folder, mesh)
        start = None if options.plan else pool.submit(compiled_start(blueprint, mesh))
        steps = compiled_levels(job, blueprint, mesh, options)
        if start is None:
            return
        feeder, start = plan_of(blueprint, mesh, "blocks").feeder(), start.result()
        checked, timed = (random_batch(job, feeder, n) for n in (LONGEST_CHECKED, job.length))
        wait_for_the_gpu()
        stepper = Stepper(start, checked, timed)
        for name, take_step in steps.items():
            report(name, stepper.checked_time(take_step, options.samples))
            if options.kernels:
                run = functools.partial(stepper.step, take_step, timed)
                report_profile(run, take_step.program, options.kernels)


def mesh_of_one_device(is_absent):
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")  # As the command does.
    if is_absent:
        jax.config.update("jax_platforms", "cpu")
    device = absent_h100s(1).devices.flat[0] if is_absent else jax.devices()[0]
    return jax.sharding.Mesh([[device]], (devices.DATA_AXIS, devices.CONTEXT_AXIS))


def compiler_option(text):
    name, value = text.split("=")
    return name, ast.literal_eval(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--remat", nargs="+", default=["auto"])
    parser.add_argument("--kernels", type=int, nargs="?", const=50, help="list the slowest")
    parser.add_argument("--plan", action="store_true", help="only compile, for an absent H100")
    parser.add_argument("--hlo", help="a file for the compiled program's text")
    parser.add_argument("--xla", type=compiler_option, nargs="+", default=[], help="NAME=VALUE")
    parser.add_argument("--samples", type=int, default=3)
    for name in "layers", "length", "gigabytes":
        parser.add_argument(f"--{name}", type=int, help="in place of the job's")
    parser.add_argument("--lora-targets")
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--quantize", choices=["fp8", "4bit"])
    options = parser.parse_args()
    changes = {name: x for name, x in vars(options).items() if name in Job._fields and x}

    mesh = mesh_of_one_device(is_absent=options.plan)
    device = mesh.devices.flat[0]
    # A plan is for another machine, whose host may have more memory than this one.
    any_host = mock.patch.object(memory, "check_offloaded_fits")
    with jax.set_mesh(mesh), any_host if options.plan else contextlib.nullcontext():
        for name in options.jobs:
            job = JOBS[name]._replace(**changes)
            print(f"\n{job} ({device.device_kind}, JAX {jax.__version__})", flush=True)
            measure(job, mesh, options)


if __name__ == "__main__":
    main()
