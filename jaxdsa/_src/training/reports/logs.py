"""Where a run's metrics are kept: `metrics.jsonl`, TensorBoard, and Weights & Biases."""

import dataclasses
import json
import pathlib
import secrets
from collections.abc import Sequence
from typing import Protocol

import jax

from jaxdsa._src.base.extras import check_installed
from jaxdsa._src.checkpoints.runs.formats import METRICS
from jaxdsa._src.checkpoints.runs.settings import Settings
from jaxdsa._src.training.config import Config
from jaxdsa._src.training.reports.meter import Metrics


def check_loggers_installed(config: Config) -> None:
    if config.tensorboard:
        check_installed("--tensorboard", "tensorboard", "tensorboardX")
    if config.wandb:
        check_installed("--wandb", "wandb", "wandb")


class _Dashboard(Protocol):
    def add(self, step: int, scalars: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class MetricsLog:
    """Only the first process writes. Lines past the step `done` are dropped, as those run again."""

    def __init__(self, config: Config, settings: Settings, done: int) -> None:
        self.lines: list[Metrics] = []
        self._file: pathlib.Path | None = None
        self._dashboards: list[_Dashboard] = []
        if config.out is None or jax.process_index() > 0:
            return
        run = pathlib.Path(config.out)
        self._file = run / METRICS
        self.lines = _kept_lines(self._file, done)
        if config.tensorboard:
            self._dashboards.append(_TensorBoard(run, done))
        if config.wandb:
            self._dashboards.append(_WeightsAndBiases(run, settings))

    def record(self, lines: Sequence[Metrics]) -> None:
        if self.lines and all(self.lines[-1].get(x) == lines[-1][x] for x in ("step", "stage")):
            return  # A finished run that is started again has its held-out line already.
        self.lines += lines
        if self._file is not None:
            with self._file.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)
        for line in lines:
            group = "held_out" if line["stage"] == "held_out" else "train"
            scalars = {f"{group}/{x}": line[x] for x in line if x not in ("step", "stage")}
            for dashboard in self._dashboards:
                dashboard.add(line["step"], scalars)

    def close(self) -> None:
        for dashboard in self._dashboards:
            dashboard.close()


def _kept_lines(path: pathlib.Path, done: int) -> list[Metrics]:
    """Cuts the file after them. A run that was killed may have left half a line."""
    lines = []
    with path.open("a+b") as file:
        kept_bytes = file.seek(0)
        for number, text in enumerate(file, start=1):
            if not text.endswith(b"\n"):
                break
            if text.strip():
                try:
                    line = json.loads(text)
                    if line["step"] > done:
                        break
                except (ValueError, KeyError, TypeError):
                    raise ValueError(f"{path}, line {number}: not a step's metrics.") from None
                lines.append(line)
            kept_bytes += len(text)
        file.truncate(kept_bytes)
    return lines


class _TensorBoard:
    def __init__(self, run: pathlib.Path, done: int) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=done + 1)

    def add(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """The project, the account and offline mode come from wandb's own settings."""

    def __init__(self, run: pathlib.Path, settings: Settings) -> None:
        import wandb

        id_file = run / "wandb" / "run_id"  # So that a resumed run goes on in the same charts.
        if not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(secrets.token_hex(8))
        try:
            self._run = wandb.init(
                dir=run,
                id=id_file.read_text(),
                resume="allow",
                config=dataclasses.asdict(settings),
                allow_val_change=True,
                # The console shows a document of the user's data, which must not leave the machine.
                settings=wandb.Settings(console="off", save_code=False),
            )
        except wandb.Error as error:
            raise ValueError(f"--wandb could not start: {error}") from None
        # wandb's own step may only rise, but a resumed run repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def close(self) -> None:
        self._run.finish()
