"""`jaxdsa train`: its stages, from the first step to the held-out loss."""

import argparse
import contextlib
import itertools
import math
from typing import TYPE_CHECKING

import jax

from jaxdsa._src.layers.attention.base import Stage
from jaxdsa._src.training import memory
from jaxdsa._src.training.batches import Cursor
from jaxdsa._src.training.blueprint import Arrays
from jaxdsa._src.training.data.byte_rows import ByteRows
from jaxdsa._src.training.devices import cached_programs, start_mesh
from jaxdsa._src.training.flops import peak_flops
from jaxdsa._src.training.loop import Evaluator
from jaxdsa._src.training.meter import Meter
from jaxdsa._src.training.optimizer import State
from jaxdsa._src.training.origin import check_installed
from jaxdsa._src.training.plan import Plan, say
from jaxdsa._src.training.settings import Progress
from jaxdsa._src.training.signals import StopAfter, Stopped, deferred_signals
from jaxdsa._src.training.speech import sample

if TYPE_CHECKING:
    from jaxdsa._src.training.folder import RunFolder

_STEPS_BETWEEN_READINGS = 5  # Each reading makes the host wait for the device.


def run_training(options: argparse.Namespace) -> None:
    for name in "save_every", "tensorboard":
        if getattr(options, name) and not options.out:
            raise ValueError(f"--{name.replace('_', '-')} needs --out.")
    if options.tensorboard:
        check_installed("--tensorboard", "tensorboard", "tensorboardX")
    with contextlib.ExitStack() as stack:
        stack.enter_context(cached_programs(options.cache))
        mesh, folder = start_mesh(options), None
        if options.out:
            from jaxdsa._src.training.folder import open_folder  # Orbax takes a second to import.

            folder = stack.enter_context(open_folder(options.out, tensorboard=options.tensorboard))
        with jax.set_mesh(mesh):
            run = _Run(Plan(options, mesh, folder.progress() if folder else None), folder)
            with deferred_signals() as stop_after:
                run.train(stop_after)
            run.report_held_out()
            if options.sample_tokens:
                run.report_sample(options.sample_tokens)


class _Run:
    def __init__(self, plan: Plan, folder: "RunFolder | None") -> None:
        self.plan, self.folder, saved, blueprint = plan, folder, plan.saved, plan.blueprint
        self.step, self.cursor = (saved.step, saved.cursor) if saved else (0, Cursor())
        self.save_every = plan.options.save_every or (saved.save_every if saved else None) or 200
        self.eval_every = plan.options.eval_every or (100 if plan.settings.source else None)
        self._evaluator = Evaluator(blueprint, plan.feeder)
        self.state: State = {}
        restored: Arrays = {}
        if folder and saved:
            trainer = next(iter(plan.trainers.values()))
            wanted = {"parameters": blueprint.learning()} | trainer.state_shapes
            self.state = folder.restore(saved.step, wanted, blueprint.config)
            restored = self.state.pop("parameters")
        self.arrays = restored | blueprint.first_arrays(
            [x for x in blueprint.shapes if x not in restored]
        )
        if folder:
            folder.resume_at(self.step)

    def train(self, stop_after: StopAfter) -> None:
        stages = self.plan.blueprint.stages
        if self.eval_every and not self.step:
            say(f"held-out loss before training: {self._held_out([*stages][-1])['loss']:.4f}")
        for stage in self.plan.trainers:
            if stage == "warmup" and self.step < stages[stage][0]:
                self._report_selection("before the warm-up")
            self._train_stage(stage, stages[stage], stop_after)
            if "warmup" in stages and stage != "dense":
                self._report_selection("after the warm-up" if stage == "warmup" else "at the end")

    def report_held_out(self) -> None:
        means, rows = self._held_out([*self.plan.blueprint.stages][-1]), self.plan.rows
        for depth in range(1, self.plan.settings.mtp_depth + 1):
            say(f"multi-token loss at depth {depth}: {means[f'mtp{depth}']:.4f}")
        unit = "token"
        if isinstance(rows, ByteRows):
            say(f"byte entropy: {rows.corpus.byte_entropy():.4f} nats")
            unit = "byte"
        bits = means["loss"] / math.log(2)
        say(f"held-out loss: {means['loss']:.4f} nats ({bits:.3f} bits) per {unit}")

    def report_sample(self, count: int) -> None:
        plan = self.plan
        if 2.5 * memory.held_bytes(plan.blueprint.shapes) > memory.capacity(plan.mesh):
            say("sample: none, since a second copy of the weights may not fit")
            return
        model, row = plan.blueprint.model(self.arrays), next(plan.rows.held_out(1))()
        say(sample(model, row, count, plan.options.trust_remote_code))

    def _train_stage(self, stage: Stage, steps: range, stop_after: StopAfter) -> None:
        plan, folder, trainer = self.plan, self.folder, self.plan.trainers[stage]
        if not (left := range(self.step + 1, steps.stop)):
            self.state = {}
            return
        self.state = self.state or trainer.first_state()
        rows = plan.rows.training(plan.settings.seed, self.cursor)
        peak = peak_flops(plan.mesh.devices.flat[0].device_kind)
        label = "train" if not plan.blueprint.selects else "sparse" if stage == "frozen" else stage
        meter = Meter(label, steps, len(steps) - len(left), peak and peak * plan.mesh.size)
        with meter.bar:
            for step in left:
                meter.start_clock()
                taken, cursors = zip(*itertools.islice(rows, plan.settings.batch_size), strict=True)
                batch = plan.feeder.batch(taken, plan.options.accumulate)
                self.arrays, self.state, report = trainer.step(self.arrays, self.state, batch)
                meter.add(step, report)
                self.step, self.cursor, stop = step, cursors[-1], stop_after(step)
                saves = stop or step % self.save_every == 0 or step == steps[-1]
                evaluates = self.eval_every and step % self.eval_every == 0
                if folder:
                    folder.check_save()
                if not (saves or evaluates) and (step - left[0]) % _STEPS_BETWEEN_READINGS:
                    continue
                lines = meter.read()
                if folder:
                    folder.record(lines)
                if evaluates and not stop and step < plan.settings.last_step:
                    loss = self._held_out(stage)["loss"]
                    say(f"held-out loss after step {step}: {loss:.4f}")
                if folder and saves:
                    self._save(folder, waits=bool(stop) or step == steps[-1])
                if stop:
                    saved = f"It is saved in {plan.options.out}: run the same command to resume."
                    outcome = saved if folder else "Nothing is saved without --out."
                    raise Stopped(stop, f"after step {step}. {outcome}")
        self.state = {}

    def _save(self, folder: "RunFolder", *, waits: bool) -> None:
        plan = self.plan
        place = plan.rows.digest, self.step, self.cursor
        parameters = {name: self.arrays[name] for name in plan.blueprint.learning()}
        progress = Progress(plan.settings, *place, self.save_every, plan.setup)
        folder.save(progress, {"parameters": parameters} | self.state)
        if waits:
            folder.wait_for_save()

    def _evaluate(self, stage: Stage) -> dict[str, float]:
        rows = self.plan.rows.held_out(self.plan.settings.batch_size)
        means = self._evaluator(self.arrays, stage, rows)
        if not math.isfinite(means["loss"]):
            raise FloatingPointError(f"The held-out loss is not finite after step {self.step}.")
        return means

    def _held_out(self, stage: Stage) -> dict[str, float]:
        means = self._evaluate(stage)
        if self.folder:
            self.folder.record([{"step": self.step, "stage": "held_out", **means}])
        return means

    def _report_selection(self, when: str) -> None:
        means = self._evaluate("warmup")
        if means["random"]:
            say(f"captured share {when}: {means['captured']:.3f} (random: {means['random']:.3f})")
        else:
            say(f"captured share {when}: 1 (no held-out piece is longer than the selection)")
        if self.plan.settings.sparse_topk:
            sparse = self._evaluate("frozen")["loss"]
            say(f"held-out loss {when}: {sparse:.4f} sparse, {means['loss']:.4f} dense")
