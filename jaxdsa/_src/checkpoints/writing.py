"""Changing a checkpoint's tensors, so that no interruption leaves one that loads wrongly."""

import contextlib
import os
import pathlib
import shutil
import signal
import stat
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdsa._src.checkpoints.files import Entry, draft_of, is_unfinished

_CONFIG, _STAGING = "config.json", ".jaxdsa-unfinished"

Tensors = Mapping[Entry, np.ndarray]


def check_destination(folder: pathlib.Path, *, is_new: bool, advice: str = "") -> None:
    place = folder.resolve()
    if any(x.name == "snapshots" and x.parent.name.startswith("models--") for x in place.parents):
        raise ValueError(
            f"{folder} is in the Hugging Face cache, where the published name would load the "
            "change from then on. "
            + (advice or "Pass it as source=, and save to a folder of your own.")
        )
    if is_new and place.exists() and (place.is_file() or set(os.listdir(place)) - {_STAGING}):
        advice = advice or "To change the checkpoint in it, drop source=."
        raise ValueError(f"{folder} is not empty. {advice}")
    if not is_new and not place.exists():
        raise ValueError(f"There is no {folder}. Pass source=, the checkpoint to start from.")


def replace_tensors(folder: pathlib.Path, tensors: Tensors) -> None:
    """Changes copies of the shards and renames those, which leaves the targets of links alone."""
    shards = sorted({entry.file for entry in tensors})
    with _sigterm_unwinds():
        try:
            _remove_drafts(folder)
            for shard in shards:
                _copy(shard, draft_of(shard))
            _overwrite(
                {entry._replace(file=draft_of(entry.file)): x for entry, x in tensors.items()}
            )
            for shard in shards:
                shutil.copymode(shard, draft_of(shard))
            if len(shards) == 1:
                draft_of(shards[0]).replace(shards[0])
            else:  # From here on, the save is finished rather than undone.
                (folder / _CONFIG).replace(draft_of(folder / _CONFIG))
                finish_save(folder)
        finally:
            finish_save(folder)
            _remove_drafts(folder)


def finish_save(folder: pathlib.Path) -> None:
    if is_unfinished(folder):
        for draft in [*folder.glob(".*.safetensors.new"), draft_of(folder / _CONFIG)]:
            draft.replace(folder / draft.name[1:].removesuffix(".new"))


def copy_with_tensors(source: pathlib.Path, folder: pathlib.Path, tensors: Tensors) -> None:
    def left_out(parent: str, names: list[str]) -> list[str]:
        return [
            x for x in names if x[0] == "." or pathlib.Path(parent, x).resolve() == folder.resolve()
        ]

    with new_folder(folder) as staging:
        shutil.copytree(source, staging, ignore=left_out, copy_function=_copy, dirs_exist_ok=True)
        for path in staging, *staging.rglob("*/"):
            path.chmod(path.stat().st_mode | stat.S_IWUSR)
        _overwrite({at._replace(file=staging / at.file.name): x for at, x in tensors.items()})


@contextlib.contextmanager
def new_folder(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Files are staged inside `folder`, which may be a mount point or the current directory."""
    folder = folder.resolve()
    staging, existed = folder / _STAGING, folder.exists()
    with _sigterm_unwinds():
        try:
            shutil.rmtree(staging, ignore_errors=True)  # Of a save that was killed.
            staging.mkdir(parents=True)
            yield staging
            for path in sorted(staging.iterdir(), key=lambda path: path.name == _CONFIG):
                path.replace(folder / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            if not existed:
                with contextlib.suppress(OSError):  # It holds the result.
                    folder.rmdir()


def _copy(source: Any, target: Any) -> None:
    """No more readable than its source at any time, and writable by its owner."""
    mode = stat.S_IMODE(os.stat(source).st_mode) | stat.S_IWUSR
    pathlib.Path(target).touch(mode)
    os.chmod(target, mode)
    shutil.copyfile(source, target)


def _overwrite(tensors: Tensors) -> None:
    for entry, values in tensors.items():
        with entry.file.open("r+b") as stream:
            stream.seek(entry.offset)
            stream.write(values.tobytes())
            stream.flush()
            os.fsync(stream.fileno())


def _remove_drafts(folder: pathlib.Path) -> None:
    for draft in folder.glob(".*.safetensors.new"):
        draft.unlink()


@contextlib.contextmanager
def _sigterm_unwinds() -> Iterator[None]:
    """By default SIGTERM ends Python at once, and no `finally` runs."""
    is_main = threading.current_thread() is threading.main_thread()
    # In several processes JAX has a handler of its own, which Python does not see.
    if (
        not is_main
        or jax.distributed.is_initialized()
        or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    ):
        yield
        return

    def leave(number: int, _: Any) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
