"""Writing to a checkpoint's folder, so that no interruption leaves one that loads wrongly."""

import contextlib
import os
import pathlib
import shutil
import signal
import stat
import threading
import types
from collections.abc import Iterator, Mapping

import filelock
import jax
import numpy as np

from jaxdsa._src.checkpoints.folders import ADAPTER_CONFIG, CONFIG, draft_of, is_unfinished
from jaxdsa._src.checkpoints.tensors.entries import Entry

_LOCK, _STAGING = ".jaxdsa-lock", ".jaxdsa-unfinished"

Tensors = Mapping[Entry, np.ndarray]


def check_destination(folder: pathlib.Path, *, is_new: bool, advice: str = "") -> None:
    place = folder.resolve()
    if any(x.name == "snapshots" and x.parent.name.startswith("models--") for x in place.parents):
        raise ValueError(
            f"{folder} is in the Hugging Face cache, where the published name would load the "
            "change from then on. "
            + (advice or "Pass it as source=, and save to a folder of your own.")
        )
    if (
        is_new
        and place.exists()
        and (place.is_file() or set(os.listdir(place)) - {_LOCK, _STAGING})
    ):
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
            for entry, values in tensors.items():
                _overwrite(entry._replace(file=draft_of(entry.file)), values)
            for shard in shards:
                shutil.copymode(shard, draft_of(shard))
            if len(shards) == 1:
                draft_of(shards[0]).replace(shards[0])
            else:  # From here on, the save is finished rather than undone.
                (folder / CONFIG).replace(draft_of(folder / CONFIG))
                finish_save(folder)
        finally:
            finish_save(folder)
            _remove_drafts(folder)


def finish_save(folder: pathlib.Path) -> None:
    if is_unfinished(folder):
        for draft in [*folder.glob(".*.safetensors.new"), draft_of(folder / CONFIG)]:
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
        for entry, values in tensors.items():
            _overwrite(entry._replace(file=staging / entry.file.name), values)


@contextlib.contextmanager
def new_folder(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives a place for the files, and moves them to `folder` if no exception is raised.

    That place is inside `folder`, which may be a mount point or the current directory.
    """
    named, folder = folder, folder.resolve()
    staging, existed = folder / _STAGING, folder.exists()
    with _sigterm_unwinds(), contextlib.ExitStack() as cleanup:
        if not existed:
            cleanup.callback(_remove_if_empty, folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(locked(folder, waits=False))
            # Another save may have ended since the caller checked.
            check_destination(folder, is_new=True, advice="Another save has filled it.")
            shutil.rmtree(staging, ignore_errors=True)  # A save that was killed leaves this.
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            staging.mkdir()
            yield staging
            # The config comes last, since nothing loads a folder without it.
            for path in sorted(staging.iterdir(), key=lambda x: x.name in (CONFIG, ADAPTER_CONFIG)):
                path.replace(folder / path.name)
        except OSError as error:
            raise OSError(f"Nothing was saved to {named}: {error}") from error


@contextlib.contextmanager
def locked(folder: pathlib.Path, *, waits: bool) -> Iterator[None]:
    """Only one save at a time may write to a folder. The system frees a killed save's lock."""
    lock = filelock.FileLock(folder / _LOCK, timeout=-1 if waits else 0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"Another save to {folder} is under way. Choose another folder.") from None
    try:
        yield
    finally:
        (folder / _LOCK).unlink(missing_ok=True)
        lock.release()


def _remove_if_empty(folder: pathlib.Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _copy(source: str | pathlib.Path, target: str | pathlib.Path) -> None:
    """No more readable than its source at any time, and writable by its owner."""
    mode = stat.S_IMODE(os.stat(source).st_mode) | stat.S_IWUSR
    pathlib.Path(target).touch(mode)
    os.chmod(target, mode)
    shutil.copyfile(source, target)


def _overwrite(entry: Entry, values: np.ndarray) -> None:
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

    def leave(number: int, _: types.FrameType | None) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
