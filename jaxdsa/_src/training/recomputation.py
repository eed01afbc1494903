"""A run's compiled steps, at the level of `--remat` that was given or that fits."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxdsa._src.layers.attention.base import Stage
from jaxdsa._src.models import auto_remat
from jaxdsa._src.models.remat import Remat, keeps_products
from jaxdsa._src.training import host_moments
from jaxdsa._src.training.costs import memory
from jaxdsa._src.training.devices import CONTEXT_AXIS
from jaxdsa._src.training.plan import REMAT, TrainingPlan
from jaxdsa._src.training.step import TrainingStep

_ON_HOST = ", and the optimiser's moments in the host's memory"


class Choice(NamedTuple):
    remat: str  # As the flag names it.
    moments_on_host: bool = False

    def __str__(self) -> str:
        return self.remat + (_ON_HOST if self.moments_on_host else "")


class FittedSteps(NamedTuple):
    steps: dict[Stage, TrainingStep]
    choice: Choice
    planned: int  # The most bytes that a stage needs on a device, or 0 if no step is left.
    # The choice in words, by the circumstances in which it was made. A checkpoint holds it.
    chosen: dict[str, str]


def fitted_steps(plan: TrainingPlan, note: Callable[[str], None] = lambda _: None) -> FittedSteps:
    """Compiles each stage that has steps left, and refuses a run that does not fit.

    A large model takes minutes for each level, so `note` is told when another one is tried.
    """
    room = auto_remat.least_of_processes(memory.room_on(plan.mesh, plan.cluster))
    rows = plan.rows_on_a_device
    circumstances = (
        f"{plan.setup} --remat {plan.remat}, {plan.micro_batches} x {rows} rows in "
        f"{memory.in_words(room)}"
    )
    before = "" if plan.saved is None else plan.saved.chosen_remat.get(circumstances, "")
    levels = _levels(plan, REMAT.get(before.removesuffix(_ON_HOST)))
    may_move = host_moments.is_possible(plan.mesh, plan.transformation)
    must_move = may_move and (before.endswith(_ON_HOST) or plan.held_bytes > room)

    fitted = _first_that_fits(plan, levels, room, must_move, note)
    if may_move and not must_move and room < fitted.planned <= room + plan.bytes_of_moments:
        fitted = _first_that_fits(plan, levels, room, True, note)

    choice = fitted.choice
    memory.check_step_fits(
        fitted.planned, room, rows, plan.micro_batches, choice.remat, plan.settings
    )
    if plan.cluster is None and (choice.remat == "offload" or choice.moments_on_host):
        for program in _programs(plan, fitted.steps):
            memory.check_offloaded_fits(program, plan.mesh)
    return fitted._replace(chosen={circumstances: str(choice)})


def _first_that_fits(
    plan: TrainingPlan,
    levels: list[Remat],
    room: int,
    moments_on_host: bool,
    note: Callable[[str], None],
) -> FittedSteps:
    tried: dict[Remat, dict[Stage, TrainingStep]] = {}

    def planned_at(level: Remat) -> int:
        if tried:
            note(f"the step needs too much memory; compiling it with --remat {_name_of(level)}")
        tried[level] = plan.steps(level, moments_on_host, room)
        return max(map(auto_remat.planned_bytes, _programs(plan, tried[level])), default=0)

    row_on_a_device = math.ceil(plan.settings.seq_len / plan.mesh.shape[CONTEXT_AXIS])
    level, planned = auto_remat.first_that_fits(
        levels,
        planned_at,
        plan.blueprint.abstract_model,
        tokens=plan.rows_on_a_device * row_on_a_device,
        held=plan.held_bytes - (plan.bytes_of_moments if moments_on_host else 0),
        room=room,
    )
    return FittedSteps(tried[level], Choice(_name_of(level), moments_on_host), planned, {})


def _name_of(level: Remat) -> str:
    return next(name for name, value in REMAT.items() if value == level)


def _programs(plan: TrainingPlan, steps: dict[Stage, TrainingStep]) -> list[jax.stages.Compiled]:
    stages = plan.blueprint.stages
    return [step.program for stage, step in steps.items() if plan.steps_done < stages[stage][-1]]


def _levels(plan: TrainingPlan, remembered: Remat | None) -> list[Remat]:
    if plan.remat != "auto":
        return [REMAT[plan.remat]]
    levels = auto_remat.levels_for(plan.blueprint.abstract_model)
    if plan.cluster is None and not memory.is_reserved(plan.mesh):
        levels = [level for level in levels if not keeps_products(level)]
    return levels[levels.index(remembered) :] if remembered in levels else levels
