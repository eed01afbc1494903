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

from jaxdsa._src.training.batches import Cursor
from jaxdsa._src.training.settings import Progress, Settings

FORMAT = 1
_MARKER, _CHECKPOINTS, _METRICS = "jaxdsa.json", "checkpoints", "metrics.jsonl"


class _StorageError(OSError):
    pass


class RunFolder:
    """Changes nothing that was stored until `resume_at` is called."""

    def __init__(self, path: pathlib.Path, manager: ocp.CheckpointManager) -> None:
        self._path, self._manager = path, manager
        self._last_line: dict[str, Any] = {}
        self._saving: int | None = None

    def progress(self) -> Progress | None:
        if (step := self._manager.latest_step()) is None:
            return None
        with self._reading(step):
            wanted = ocp.args.Composite(run=ocp.args.JsonRestore())
            run = self._manager.restore(step, args=wanted)["run"]
            settings, cursor = Settings(**run["settings"]), Cursor(**run["cursor"])
            return Progress(
                settings, run["text"], step, cursor, run.get("save_every"), run.get("setup")
            )

    def restore(self, step: int, like: Any) -> Any:
        """Places each array as its counterpart in `like` is placed."""
        shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, like)
        with self._reading(step):
            wanted = ocp.args.Composite(arrays=ocp.args.StandardRestore(shapes))
            return self._manager.restore(step, args=wanted)["arrays"]

    def save(self, progress: Progress, arrays: Any) -> None:
        run = {
            "settings": dataclasses.asdict(progress.settings),
            "text": progress.text_digest,
            "cursor": progress.cursor._asdict(),
            "save_every": progress.save_every,
            "setup": progress.setup,
        }
        items = {"run": ocp.args.JsonSave(run), "arrays": ocp.args.StandardSave(arrays)}
        self.wait_for_save()
        self._saving = progress.step
        with self._writing():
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

    def record(self, lines: list[dict[str, Any]]) -> None:
        """A finished run that is started again has its held-out line already."""
        repeated = all(self._last_line.get(key) == lines[-1][key] for key in ("step", "stage"))
        if jax.process_index() == 0 and not repeated:
            with (self._path / _METRICS).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)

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
def open_folder(path: pathlib.Path) -> Iterator[RunFolder]:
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
                draft = path / f".{_MARKER}"
                draft.write_text(json.dumps({"format": FORMAT}) + "\n")
                os.replace(draft, path / _MARKER)
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        manager = ocp.CheckpointManager(path.resolve() / _CHECKPOINTS, options=options)
        stack.enter_context(_failures_reported_once())
        folder = RunFolder(path, stack.enter_context(manager))
        yield folder
        folder.wait_for_save()


def _check_is_ours(path: pathlib.Path) -> None:
    # In this order, since another process writes the marker first.
    taken = [name for name in (_CHECKPOINTS, _METRICS) if (path / name).exists()]
    if not (path / _MARKER).exists():
        if taken:
            raise ValueError(f"{path} holds {taken[0]}, but no {_MARKER}. Choose another --out.")
        return
    try:
        version = json.loads((path / _MARKER).read_bytes())["format"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path / _MARKER} does not name a format.") from None
    if version != FORMAT:
        raise ValueError(f"{path} has format {version!r}, and this jaxdsa reads {FORMAT}. Upgrade.")
