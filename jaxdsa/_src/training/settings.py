"""What decides a run's losses, from its options and from the run that it resumes."""

import argparse
import dataclasses
from typing import NamedTuple

from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.ops.implementation import kernels_run_here
from jaxdsa._src.parallel.layouts import length_multiple
from jaxdsa._src.training.batches import Cursor
from jaxdsa._src.training.presets import PRESETS


@dataclasses.dataclass(frozen=True)
class Settings:
    """Saved with every checkpoint. All but the last are options of the same name."""

    model: str
    preset: str
    mtp_depth: int
    seed: int
    dense_steps: int
    warmup_steps: int
    steps: int
    seq_len: int
    batch_size: int
    padded_to: int

    @property
    def last_step(self) -> int:
        return self.dense_steps + self.warmup_steps + self.steps


class Progress(NamedTuple):
    """All of a checkpoint but its arrays."""

    settings: Settings
    text_digest: str
    step: int
    cursor: Cursor
    # A checkpoint may lack these two.
    save_every: int | None
    setup: str | None  # The options that may change, as they would be typed.


def settings_for(options: argparse.Namespace, replicas: int, saved: Settings | None) -> Settings:
    """The preset's sizes grow to fit the mesh. Given and saved ones are refused instead."""
    if saved:
        _check_same_run(options, saved)
    given = {name: getattr(options, name, None) for name in Settings.__annotations__}
    chosen = {name: value for name, value in given.items() if value is not None}
    if saved:
        chosen = dataclasses.asdict(saved) | chosen
    model = chosen.get("model", "dsa")
    name = chosen.get("preset", "small" if kernels_run_here() else "tiny")
    check_choice(f"--preset for --model {model}", name, PRESETS[model])
    preset, multiple = PRESETS[model][name], length_multiple(options.layout, options.cp)
    padded_to = multiple if options.layout == "zigzag_per_document" else 1
    defaults = Settings(
        model,
        name,
        mtp_depth=0,
        seed=0,
        dense_steps=0,
        warmup_steps=0,
        steps=preset.steps,
        seq_len=preset.length + -preset.length % multiple,
        batch_size=preset.rows + -preset.rows % replicas,
        padded_to=padded_to,
    )
    settings = dataclasses.replace(defaults, **chosen)

    layout = f"the {options.layout} layout with --cp {options.cp}"
    for option, size, unit, reason in (
        ("--batch-size", settings.batch_size, replicas, f"--dp {replicas}"),
        ("--seq-len", settings.seq_len, multiple, layout),
    ):
        if size % unit:
            hint = f"{options.out} has {size}" if saved else f"try {size + -size % unit}"
            raise ValueError(f"{option} must be a multiple of {unit} for {reason}; {hint}.")
    if settings.padded_to % padded_to:
        raise ValueError(
            f"{options.out} pads documents to a multiple of {settings.padded_to}, and {layout} "
            f"needs {padded_to}. Resume with --layout zigzag."
        )
    return settings


def _check_same_run(options: argparse.Namespace, saved: Settings) -> None:
    for name, old in dataclasses.asdict(saved).items():
        new = getattr(options, name, None)
        if new not in (None, old) and not (name == "steps" and new > old):
            raise ValueError(
                f"{options.out} holds a run with --{name.replace('_', '-')} {old}, not {new}. "
                "Leave the option out to resume it, or choose another --out."
            )
