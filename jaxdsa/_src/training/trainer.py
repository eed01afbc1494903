"""`train`: a run's stages, from its first step to its held-out loss."""

import contextlib
import dataclasses
import functools
import itertools
import math
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import optax

from jaxdsa._src.checkpoints.runs.blueprint import Arrays
from jaxdsa._src.checkpoints.runs.reading import SavedStep, newest_step
from jaxdsa._src.checkpoints.runs.settings import PlaceInData, Progress
from jaxdsa._src.layers.attention.base import Stage
from jaxdsa._src.models.model import LanguageModel
from jaxdsa._src.training import devices
from jaxdsa._src.training.config import Config
from jaxdsa._src.training.costs import memory
from jaxdsa._src.training.costs.gpus import peak_flops
from jaxdsa._src.training.earlier_runs import with_runs_copied
from jaxdsa._src.training.kernel_check import check_untried_kernels
from jaxdsa._src.training.objectives.loss import Objective
from jaxdsa._src.training.objectives.method import NoRows
from jaxdsa._src.training.objectives.rewards import RewardFunction
from jaxdsa._src.training.optimizer import CUSTOM_STATE, Custom, State
from jaxdsa._src.training.plan import TrainingPlan, make_plan
from jaxdsa._src.training.recomputation import FittedSteps, fitted_steps
from jaxdsa._src.training.reports import summary
from jaxdsa._src.training.reports.logs import MetricsLog, check_loggers_installed
from jaxdsa._src.training.reports.meter import Meter, Metrics
from jaxdsa._src.training.reports.reporter import ProgressBar, Reporter
from jaxdsa._src.training.reports.sample import sample
from jaxdsa._src.training.step import Evaluator

if TYPE_CHECKING:
    from jaxdsa._src.training.saving import Saver

_STEPS_BETWEEN_READINGS = 5  # Each reading makes the host wait for the device.
_STEPS_BETWEEN_SAVES, _STEPS_BETWEEN_EVALUATIONS = 200, 100


class Result(NamedTuple):
    """What `train` returns.

    Attributes:
      model: After the last step, with its adapters. It needs no mesh, and its weights stay where
        they were trained.
      metrics: The lines of `metrics.jsonl`, from the run's first step on.
    """

    model: LanguageModel
    metrics: list[Metrics]


def train(
    config: Config,
    *,
    objective: Objective | None = None,
    optimizer: optax.GradientTransformation | None = None,
    rewards: Sequence[RewardFunction] = (),
    on_step: Callable[[Metrics], object] | None = None,
    reporter: Reporter | None = None,
) -> Result:
    """Does what `jaxdsa train` does. If `config.out` holds a run, that run is resumed.

    Args:
      config: The options.
      objective: A function of the model and a `Batch` that returns a `Loss`. By default, the
        cross-entropy of the next token.
      optimizer: In place of the built-in one, with its schedule and clipping. It is given a
        dictionary of float32 parameters by name, and starts afresh in each stage.
      rewards: For `objective="grpo"`: functions, after any that `config.reward` names.
      on_step: Called after each step with its metrics. The device waits for it.
      reporter: Is told what the run does, and may stop it. By default, a `ProgressBar`.
    """
    if not isinstance(config, Config):
        raise ValueError(f"config must be a jaxdsa.training.Config, got {type(config).__name__}.")
    check_loggers_installed(config)
    with contextlib.ExitStack() as stack:
        mesh = devices.training_mesh(config)
        stack.enter_context(devices.cached_programs(config.cache))
        stack.enter_context(jax.set_mesh(mesh))
        reporter = reporter or ProgressBar()
        saver = None
        if config.out is not None:
            from jaxdsa._src.training.saving import open_for_saving  # Orbax is slow to import.

            saver = stack.enter_context(open_for_saving(pathlib.Path(config.out)))

        no_step = contextlib.nullcontext()
        with no_step if config.out is None else newest_step(pathlib.Path(config.out)) as saved:
            progress = None if saved is None else saved.progress
            if saved is None:
                config = with_runs_copied(config)
            plan = make_plan(
                config,
                mesh,
                progress,
                objective,
                optimizer,
                rewards=rewards,
                shows_progress=reporter.shows_bars,
            )
            stack.enter_context(jax.set_mesh(plan.mesh))
            summary.announce(plan, reporter)
            check_untried_kernels(plan.blueprint, config.cache, reporter.note)
            trainer = _Trainer(plan, saved, saver, reporter, on_step)
        with contextlib.closing(MetricsLog(config, plan.settings, trainer.step)) as log:
            trainer.run(log)
    return Result(trainer.model_for_the_caller(), log.lines)


class _Trainer:
    def __init__(
        self,
        plan: TrainingPlan,
        saved: SavedStep | None,
        saver: "Saver | None",
        reporter: Reporter,
        on_step: Callable[[Metrics], object] | None,
    ) -> None:
        self.plan, self.saver, self.reporter, self.on_step = plan, saver, reporter, on_step
        self.step = self.saved_step = plan.steps_done
        self.cursor, self.feeder = plan.first_row, plan.feeder()
        in_checkpoint = {} if saved is None else plan.blueprint.learning()
        missing = [name for name in plan.blueprint.shapes if name not in in_checkpoint]
        with plan.blueprint.reading_first_arrays(missing) as first_arrays:
            fitted = fitted_steps(plan, reporter.note)
            self._report_memory(fitted)
            self.arrays: Arrays = first_arrays()
        self.stages, self.steps = plan.blueprint.stages, fitted.steps
        self.chosen_remat = fitted.chosen
        self.evaluator = Evaluator(plan.blueprint, plan.objective, self.feeder, plan.method)

        remembered = None if saved is None else saved.progress.save_every
        self.save_every = plan.config.save_every or remembered or _STEPS_BETWEEN_SAVES
        self.eval_every = plan.config.eval_every
        if self.eval_every is None and plan.settings.source is not None:
            self.eval_every = _STEPS_BETWEEN_EVALUATIONS

        self.state: State | None = None  # Of the present stage's optimiser.
        if saved is not None:
            learnt, self.state = self._restored(saved)
            self.arrays |= learnt
        if plan.method.teacher is not None:
            self.arrays |= plan.method.teacher.first_arrays()
        plan.method.start(plan, self.arrays, reporter)

    def run(self, log: MetricsLog) -> None:
        *_, last_stage = self.stages
        if self.eval_every and not self.step:
            self._report_held_out(log, last_stage, "before training")
        with self.reporter.training():
            for stage in self.steps:
                if stage == "warmup" and self.step < self.stages[stage][0]:
                    self._report_selection("before the warm-up")
                self._train_stage(stage, log)
                self.state = None
                if "warmup" in self.stages and stage != "dense":
                    self._report_selection(
                        "after the warm-up" if stage == "warmup" else "at the end"
                    )
        if means := self._evaluate(last_stage):
            log.record([{"step": self.step, "stage": "held_out", **means}])
            for line in summary.final_losses(self.plan, means):
                self.reporter.note(line)
        if self.plan.config.sample_tokens and self.plan.settings.objective != "grpo":
            self.reporter.note(sample(self.plan, self.arrays))

    def model_for_the_caller(self) -> LanguageModel:
        """Without the run's layout, so that it takes tokens in their natural order."""
        blueprint, arrays = self.plan.blueprint, self.arrays
        options = dataclasses.replace(blueprint.options, cp=None, fsdp_axes=())
        if self.plan.mesh.size == 1:
            arrays = jax.device_put(arrays, self.plan.mesh.devices.flat[0])
        return dataclasses.replace(blueprint, options=options).model(arrays, "sparse")

    def _restored(self, saved: SavedStep) -> tuple[Arrays, State]:
        blueprint, shapes = self.plan.blueprint, next(iter(self.steps.values())).state_shapes
        if self.plan.transformation is not None:
            Custom.check_same_state(shapes, saved.shapes_of(CUSTOM_STATE))
        state = saved.restore({"parameters": blueprint.changing()} | shapes, blueprint.config)
        return state.pop("parameters"), state

    def _train_stage(self, stage: Stage, log: MetricsLog) -> None:
        plan, numbers, take_step = self.plan, self.stages[stage], self.steps[stage]
        if not (left := range(self.step + 1, numbers.stop)):
            return
        self.state = self.state or take_step.first_state(self.arrays)
        rows = plan.inputs.dataset.training(plan.settings.seed, self.cursor)
        label = summary.label_of(plan, stage)
        peak = peak_flops(plan.mesh.devices.flat[0].device_kind)
        meter = Meter(label, None if peak is None else peak * plan.mesh.size)

        with (
            self.reporter.stage(label, steps=len(numbers), done=len(numbers) - len(left)),
            self._saving_if_rows_fail(),
        ):
            for step in left:
                meter.start_clock()
                taken = list(itertools.islice(rows, plan.settings.batch_size))
                made, figures = plan.method.rows([row for row, _ in taken], self.arrays, step)
                batch, reports = self.feeder.batch(made, plan.micro_batches), []
                for _ in range(plan.settings.num_iterations):
                    self.arrays, self.state, report = take_step(self.arrays, self.state, batch)
                    reports.append(report)
                self.step, (_, self.cursor) = step, taken[-1]
                meter.add(step, reports, figures)
                if self.saver is not None:
                    self.saver.check()

                stop = self.reporter.reason_to_stop(step)
                is_last = stop is not None or step == numbers[-1]
                saves = is_last or step % self.save_every == 0
                evaluates = self.eval_every is not None and step % self.eval_every == 0
                # A method that has figures to report has waited for the device anyway.
                is_due = bool(figures) or (step - left[0]) % _STEPS_BETWEEN_READINGS == 0
                # Reading raises if a loss is not finite, so no such step is ever saved.
                if saves or evaluates or is_due or self.on_step is not None:
                    self._report_steps(meter.read(), log)
                if evaluates and stop is None and step < plan.settings.last_step:
                    self._report_held_out(log, stage, f"after step {step}")
                if saves:
                    self._save(waits=is_last)
                if stop is not None:
                    raise stop

    @contextlib.contextmanager
    def _saving_if_rows_fail(self) -> Iterator[None]:
        """Such a method's steps are read one by one, so the last is known to be finite."""
        try:
            yield
        except NoRows:
            if self.step > self.saved_step:
                self._save(waits=True)
            elif self.saver is not None:
                self.saver.wait()
            raise

    def _save(self, *, waits: bool) -> None:
        if self.saver is None:
            return
        plan, dataset = self.plan, self.plan.inputs.dataset
        place = PlaceInData(*self.cursor, dataset.rows_in_epoch, dataset.digest)
        progress = Progress(
            plan.settings, self.step, place, self.save_every, plan.setup, self.chosen_remat
        )
        parameters = {name: self.arrays[name] for name in plan.blueprint.changing()}
        assert self.state is not None
        self.saver.start(progress, {"parameters": parameters} | self.state)
        self.saved_step = self.step
        if waits:
            self.saver.wait()

    def _evaluate(self, stage: Stage) -> dict[str, float]:
        """Empty if nothing is held out."""
        dataset = self.plan.inputs.dataset
        if not dataset.held_out_rows:
            return {}
        measure = functools.partial(self.evaluator, self.arrays, stage)
        means = self.plan.method.evaluate(dataset.held_out(), self.arrays, self.step, measure)
        if not math.isfinite(means["loss"]):
            raise FloatingPointError(f"The held-out loss is not finite after step {self.step}.")
        return means

    def _report_memory(self, fitted: FittedSteps) -> None:
        if fitted.planned:
            planned, room = map(memory.in_words, (fitted.planned, memory.capacity(self.plan.mesh)))
            self.reporter.note(
                f"memory: {planned} of each device's {room}, with --remat {fitted.choice}"
            )

    def _report_steps(self, lines: list[Metrics], log: MetricsLog) -> None:
        log.record(lines)
        self.reporter.steps(lines)
        if self.on_step is not None:
            for line in lines:
                self.on_step(dict(line))

    def _report_held_out(self, log: MetricsLog, stage: Stage, when: str) -> None:
        if means := self._evaluate(stage):
            log.record([{"step": self.step, "stage": "held_out", **means}])
            self.reporter.note(f"held-out loss {when}: {summary.loss_in_words(self.plan, means)}")

    def _report_selection(self, when: str) -> None:
        if not (dense := self._evaluate("warmup")):
            return
        self.reporter.note(summary.captured_share(dense, when))
        if self.plan.settings.sparse_topk:
            *_, last_stage = self.stages  # Its program is compiled already.
            sparse = self._evaluate(last_stage)
            name = "cross_entropy" if self.plan.settings.objective == "distill" else "loss"
            self.reporter.note(
                f"held-out {name} {when}: {sparse[name]:.4f} sparse, {dense[name]:.4f} dense"
            )
