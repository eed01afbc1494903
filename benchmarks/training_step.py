"""A step of `jaxdsa train`, whose options this takes: when the first ends, and by kernel."""

import functools
import sys
import time

import jax
from common import announce, milliseconds, report, report_kernels

from jaxdsa._src.commands.cli import _parser
from jaxdsa._src.training.devices import start_mesh
from jaxdsa._src.training.loop import StageTrainer
from jaxdsa._src.training.run import _Run


def new_run(*arguments):
    options = _parser().parse_args(["train", *arguments])
    mesh = start_mesh(options)
    return _Run(options, mesh, None), mesh


def main():
    start = time.perf_counter()
    run, mesh = new_run(*sys.argv[1:])
    with jax.set_mesh(mesh):
        trainer = StageTrainer(run.model, "sparse", 100, run.preset.learning_rate)
        batch, _ = next(run.batcher.training(run.corpus, 0, run.cursor))
        first = jax.device_get(trainer.step(batch))["loss"].total
        waited = time.perf_counter() - start
        announce("a training step")
        report("until the first step has ended", f"{waited:8.1f} s")
        report("a step", f"{milliseconds(trainer.step, batch):8.1f} ms")
        step = functools.partial(trainer.step, batch)
        step.trace = step.lower = step  # Else the profiler wraps it in `jit`.
        report_kernels(step)
        if not trainer.step(batch)["loss"].total < first:
            raise SystemExit("The loss did not fall.")


if __name__ == "__main__":
    main()
