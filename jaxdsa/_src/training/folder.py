"""The folder of `--out`: Orbax checkpoints, and metrics as JSON Lines."""

import contextlib
import dataclasses
import json
import logging
import os
import pathlib
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

import filelock
import jax
import orbax.checkpoint as ocp

from jaxdsa._src.models.config import ModelConfig
from jaxdsa._src.training import format_1
from jaxdsa._src.training.batches import Cursor
from jaxdsa._src.training.settings import Progress, Settings

FORMAT = 2
_MARKER, _CHECKPOINTS, _METRICS = "jaxdsa.json", "checkpoints", "metrics.jsonl"


class _StorageError(OSError):
    pass


class RunFolder:
    """Changes nothing that was stored until `resume_at` is called."""

    def __init__(
        self, path: pathlib.Path, manager: ocp.CheckpointManager, tensorboard: bool
    ) -> None:
        self._path, self._manager, self._wants_board = path, manager, tensorboard
        self._board: Any = None
        self._last_line: dict[str, Any] = {}
        self._saving: int | None = None

    def progress(self) -> Progress | None:
        if (step := self._manager.latest_step()) is None:
            return None
        with self._reading(step):
            run = self._description(step)
            stored = (
                run["settings"] if "format" in run else format_1.migrated_settings(run["settings"])
            )
            settings, cursor = Settings(**stored), Cursor(**run["cursor"])
            return Progress(
                settings, run["text"], step, cursor, run.get("save_every"), run.get("setup")
            )

    def restore(self, step: int, wanted: Any, config: ModelConfig) -> Any:
        """Reads the arrays that `wanted` has shapes for, each device its own shards."""

        def read(shapes: Any) -> Any:
            placed = ocp.checkpoint_utils.construct_restore_args(shapes)
            arrays = ocp.args.PyTreeRestore(shapes, restore_args=placed, partial_restore=True)
            return self._manager.restore(step, args=ocp.args.Composite(arrays=arrays))["arrays"]

        with self._reading(step):
            is_current = "format" in self._description(step)
            return read(wanted) if is_current else format_1.migrated_arrays(config, wanted, read)

    def save(self, progress: Progress, arrays: Any) -> None:
        run = {
            "format": FORMAT,
            "settings": dataclasses.asdict(progress.settings),
            "text": progress.text_digest,
            "cursor": progress.cursor._asdict(),
            "save_every": progress.save_every,
            "setup": progress.setup,
        }
        items = {"run": ocp.args.JsonSave(run), "arrays": ocp.args.PyTreeSave(arrays)}
        self.wait_for_save()
        self._saving = progress.step
        with self._writing():
            if jax.process_index() == 0 and _format_of(self._path) != FORMAT:
                _write_marker(self._path)
            self._manager.save(progress.step, args=ocp.args.Composite(**items), force=True)

    def check_save(self) -> None:
        """Raises if the save that runs in the background has failed. It does not wait."""
        if self._saving is not None and not self._manager.is_saving_in_progress():
            self.wait_for_save()

    def wait_for_save(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()
        self._saving = None

    def resume_at(self, step: int) -> None:
        """Drops the metrics of the steps that will run again, and a line that was cut short."""
        if jax.process_index() > 0:
            return
        with (self._path / _METRICS).open("a+b") as file:
            kept = file.seek(0)
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):
                    break
                try:
                    if line.strip():
                        if (record := json.loads(line))["step"] > step:
                            break
                        self._last_line = record
                except (ValueError, KeyError, TypeError):
                    raise ValueError(f"{file.name}, line {number}: not a step's metrics.") from None
                kept += len(line)
            file.truncate(kept)
        if self._wants_board:
            from tensorboardX import SummaryWriter

            self._board = SummaryWriter(str(self._path / "tensorboard"), purge_step=step + 1)

    def record(self, lines: list[dict[str, Any]]) -> None:
        """A finished run that is started again has its held-out line already."""
        repeated = all(self._last_line.get(key) == lines[-1][key] for key in ("step", "stage"))
        if jax.process_index() == 0 and not repeated:
            with (self._path / _METRICS).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)
            for line in lines if self._board else ():
                group = "held_out" if line["stage"] == "held_out" else "train"
                for name in line.keys() - {"step", "stage"}:
                    self._board.add_scalar(f"{group}/{name}", line[name], line["step"])

    def close_board(self) -> None:
        if self._board:
            self._board.close()

    def _description(self, step: int) -> Any:
        return self._manager.restore(step, args=ocp.args.Composite(run=ocp.args.JsonRestore()))[
            "run"
        ]

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types, `Exception` too.
            raise _StorageError(
                f"{self._path / _CHECKPOINTS / str(step)} cannot be read ({_reason(error)}). "
                "Move it away to resume from the one before."
            ) from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise _StorageError(
                f"Step {self._saving} could not be saved in {self._path} ({_reason(error)}). "
                "Earlier checkpoints are whole."
            ) from error


def _reason(error: BaseException) -> str:
    """The first cause, on one line and without TensorStore's dump of its whole request."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
    text = ": ".join(re.split(": (?=Error )", text)[-2:])  # Each of its layers adds a clause.
    return " ".join(f"{type(error).__name__}: {text}".split())


@contextlib.contextmanager
def _failures_reported_once() -> Iterator[None]:
    """Each of Orbax's tasks and threads would print a traceback for the failure that is raised."""
    with contextlib.ExitStack() as restore:
        for module, hook in (sys, "unraisablehook"), (threading, "excepthook"):
            restore.callback(setattr, module, hook, getattr(module, hook))
            setattr(module, hook, lambda _: None)
        for logger in map(logging.getLogger, ["absl", "asyncio"]):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        except _StorageError:
            restore.pop_all()  # The other tasks outlive this block.
            raise


@contextlib.contextmanager
def open_folder(path: pathlib.Path, *, tensorboard: bool) -> Iterator[RunFolder]:
    """On leaving, waits for a save that is under way."""
    path.mkdir(parents=True, exist_ok=True)
    _check_is_ours(path)
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:
            try:
                stack.enter_context(filelock.FileLock(path / ".lock", timeout=0))
            except filelock.Timeout:
                raise ValueError(f"Another run is writing to {path}.") from None
            if not (path / _MARKER).exists():
                _write_marker(path)
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        manager = ocp.CheckpointManager(path.resolve() / _CHECKPOINTS, options=options)
        stack.enter_context(_failures_reported_once())
        folder = RunFolder(path, stack.enter_context(manager), tensorboard)
        stack.callback(folder.close_board)
        yield folder
        folder.wait_for_save()


@contextlib.contextmanager
def read_folder(path: pathlib.Path) -> Iterator[RunFolder]:
    """It writes nothing, so the run may go on meanwhile."""
    if not is_run(path):
        raise ValueError(f"{path} is not the --out of a run: it has no {_MARKER}.")
    _check_is_ours(path)
    options = ocp.CheckpointManagerOptions(read_only=True, create=False, save_interval_steps=0)
    with (
        _failures_reported_once(),
        ocp.CheckpointManager(path.resolve() / _CHECKPOINTS, options=options) as manager,
    ):
        yield RunFolder(path, manager, tensorboard=False)


def is_run(path: pathlib.Path) -> bool:
    return (path / _MARKER).exists()


def _write_marker(path: pathlib.Path) -> None:
    draft = path / f".{_MARKER}"
    draft.write_text(json.dumps({"format": FORMAT}) + "\n")
    os.replace(draft, path / _MARKER)


def _check_is_ours(path: pathlib.Path) -> None:
    # In this order, since another process writes the marker first.
    taken = [name for name in (_CHECKPOINTS, _METRICS) if (path / name).exists()]
    if not (path / _MARKER).exists():
        if taken:
            raise ValueError(f"{path} holds {taken[0]}, but no {_MARKER}. Choose another --out.")
        return
    if (version := _format_of(path)) not in range(1, FORMAT + 1):
        raise ValueError(
            f"{path} has format {version!r}, and this jaxdsa reads up to {FORMAT}. Upgrade."
        )


def _format_of(path: pathlib.Path) -> Any:
    try:
        return json.loads((path / _MARKER).read_bytes())["format"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path / _MARKER} does not name a format.") from None
