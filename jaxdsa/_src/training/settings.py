"""What decides a run's losses, from its options and from the run that it resumes."""

import argparse
import dataclasses
import math
from typing import Any, NamedTuple

from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.layers.indexer.config import IndexerConfig
from jaxdsa._src.ops.implementation import kernels_run_here
from jaxdsa._src.parallel.layouts import length_multiple
from jaxdsa._src.training.batches import Cursor
from jaxdsa._src.training.presets import PRESETS

_ONLY_WITH_SOURCE = "revision", "random_weights", "lora", "rope_theta", "yarn", "sparse_topk"
_RETROFIT_WARMUP = 200
_STEPS_IN_EPOCH, _TOKENS_IN_STEP = 100, 32_768  # What a default batch aims at.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Saved with every checkpoint. All but `padded_to` are options. A size of 0 is still open."""

    model: str | None = None
    preset: str | None = None
    source: str | None = None
    revision: str | None = None
    random_weights: bool = False
    lora: int = 0
    param_dtype: str = "float32"
    rope_theta: float | None = None
    yarn: float | None = None
    mtp_depth: int = 0
    sparse_topk: int = 0
    sparse_block: int = 0
    seed: int = 0
    dense_steps: int = 0
    warmup_steps: int = 0
    steps: int = 0
    seq_len: int = 0
    batch_size: int = 0
    padded_to: int
    learning_rate: float
    indexer_learning_rate: float
    lr_warmup_steps: int | None = None
    weight_decay: float = 0.0
    clip: float = 1.0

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


def settings_for(
    options: argparse.Namespace, replicas: int, dtype: str, saved: Settings | None
) -> Settings:
    """A preset's sizes grow to fit the mesh. Given and saved ones are refused instead."""
    given = {name: getattr(options, name, None) for name in Settings.__annotations__}
    chosen = {name: value for name, value in given.items() if value is not None}
    multiple = length_multiple(options.layout, options.cp)
    padded_to = multiple if options.layout == "zigzag_per_document" else 1
    unit = replicas * options.accumulate
    if saved:
        _check_same_run(options, chosen, saved)
        settings = dataclasses.replace(saved, **chosen)
    else:
        for_source = "source" in chosen
        defaults = _for_source(chosen, dtype) if for_source else _for_preset(chosen, multiple, unit)
        settings = Settings(padded_to=padded_to, **defaults | chosen)
    for name in _ONLY_WITH_SOURCE if settings.source is None else ("model", "preset"):
        if getattr(settings, name):
            fault = "needs" if settings.source is None else "does not go with"
            raise ValueError(f"{_option(name)} {fault} --from.")
    if settings.sparse_block and not settings.sparse_topk:
        raise ValueError("--sparse-block needs --sparse-topk.")

    layout = f"the {options.layout} layout with --cp {options.cp}"
    sharers = f"{replicas} groups of devices" + f" with --accumulate {options.accumulate}" * (
        options.accumulate > 1
    )
    for option, size, divisor, reason in (
        ("--batch-size", settings.batch_size, unit, sharers),
        ("--seq-len", settings.seq_len, multiple, layout),
    ):
        if size % divisor:
            hint = f"{options.out} has {size}" if saved else f"try {size + -size % divisor}"
            raise ValueError(f"{option} must be a multiple of {divisor} for {reason}; {hint}.")
    if settings.padded_to % padded_to:
        raise ValueError(
            f"{options.out} pads documents to a multiple of {settings.padded_to}, and {layout} "
            f"needs {padded_to}. Resume with --layout zigzag."
        )
    return settings


def fitted_to_data(
    settings: Settings,
    options: argparse.Namespace,
    replicas: int,
    rows: Any,
    saved: Settings | None,
) -> Settings:
    """With the sizes that were still open."""
    batch_size, steps = settings.batch_size, settings.steps
    if not batch_size:
        wanted = max(min(rows.rows_in_epoch // _STEPS_IN_EPOCH, _TOKENS_IN_STEP // rows.length), 1)
        batch_size = wanted + -wanted % (replicas * options.accumulate)
    if options.epochs or not steps:
        steps = math.ceil((options.epochs or 1) * rows.rows_in_epoch / batch_size)
        if saved:
            _check_same_run(options, {"steps": steps}, saved)
    return dataclasses.replace(settings, seq_len=rows.length, batch_size=batch_size, steps=steps)


def _for_preset(chosen: dict[str, Any], multiple: int, unit: int) -> dict[str, Any]:
    model = chosen.get("model", "dsa")
    name = chosen.get("preset", "small" if kernels_run_here() else "tiny")
    check_choice(f"--preset for --model {model}", name, PRESETS[model])
    preset = PRESETS[model][name]
    rate = chosen.get("learning_rate", preset.learning_rate)
    return {
        "model": model,
        "preset": name,
        "steps": preset.steps,
        "seq_len": preset.length + -preset.length % multiple,
        "batch_size": preset.rows + -preset.rows % unit,
        "learning_rate": rate,
        "indexer_learning_rate": rate,
    }


def _for_source(chosen: dict[str, Any], dtype: str) -> dict[str, Any]:
    adapts, topk = chosen.get("lora"), chosen.get("sparse_topk")
    return {
        "learning_rate": 2e-4 if adapts or chosen.get("random_weights") else 2e-5,
        "indexer_learning_rate": 1e-3,
        "warmup_steps": _RETROFIT_WARMUP if topk else 0,
        # Saved as a number, so that the run keeps it whatever the default becomes.
        "sparse_block": IndexerConfig(topk=topk).block_size if topk else 0,
        # Frozen weights are rounded to that type for each product anyway.
        "param_dtype": "bfloat16" if adapts and dtype == "bfloat16" else "float32",
    }


def _option(name: str) -> str:
    return "--from" if name == "source" else f"--{name.replace('_', '-')}"


def _check_same_run(options: argparse.Namespace, chosen: dict[str, Any], saved: Settings) -> None:
    """A source may have moved: its revision says whether it is the same."""
    for name, new in chosen.items():
        old = getattr(saved, name)
        may_differ = saved.source and name in ("source", "revision")
        if new != old and not may_differ and not (name == "steps" and new > old):
            had = (
                f"no {_option(name)}"
                if old is None or old is False
                else f"{_option(name)} {old}, not {new}"
            )
            raise ValueError(
                f"{options.out} holds a run with {had}. "
                "Leave the option out to resume it, or choose another --out."
            )
