"""A step of `jaxdsa train`, whose options this takes: when the first ends, and by kernel.

Its time has no input pipeline. Compare it with `tokens_per_second` in the command's metrics.
"""

import itertools
import sys
import time

import jax

from benchmarks.common.measuring import announce, milliseconds, report, report_kernels
from jaxdsa._src.commands.options import new_parser
from jaxdsa._src.training.batches import Cursor
from jaxdsa._src.training.devices import start_mesh
from jaxdsa._src.training.plan import Plan


def main():
    start = time.perf_counter()
    options = new_parser().parse_args(["train", *sys.argv[1:]])
    with jax.set_mesh(mesh := start_mesh(options)):
        plan = Plan(options, mesh, None)
        *_, trainer = plan.trainers.values()
        held = [plan.blueprint.first_arrays(plan.blueprint.shapes), trainer.first_state()]
        rows = itertools.islice(plan.rows.training(0, Cursor()), plan.settings.batch_size)
        batch = plan.feeder.batch([row for row, _ in rows], options.accumulate)

        def step():
            *held[:], found = trainer.step(*held, batch)
            return found.means["loss"].total

        first, waited = float(step()), time.perf_counter() - start
        announce("a training step")
        report("until the first step has ended", f"{waited:8.1f} s")
        report("a step", f"{milliseconds(step):8.1f} ms")
        step.trace = step.lower = step  # Else the profiler wraps it in `jit`.
        report_kernels(step)
        if not step() < first:
            raise SystemExit("The loss did not fall.")


if __name__ == "__main__":
    main()
