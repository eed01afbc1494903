"""Rows on disk, made once for all runs and processes that read the same data."""

import contextlib
import os
import pathlib
from collections.abc import Callable

import filelock

from jaxdsa._src.data.building.length import RowShape
from jaxdsa._src.data.row_file import DamagedRows, RowFile, RowWriter, Summary


def cache_folder(given: str | os.PathLike[str] | None) -> pathlib.Path:
    default = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxdsa")
    return pathlib.Path(given or default).expanduser()


def cached_rows(
    cache: pathlib.Path, key: str, shape: RowShape, build: Callable[[RowWriter], Summary]
) -> RowFile:
    """`build` runs only if the cache has no sound rows. One process runs it, and the others wait.

    `key` is a hash of all that decides the rows, apart from their length.
    """
    folder = cache / "rows"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)  # Tokens tell as much as the text does.
        return _open_or_build(folder, key, shape, build)
    except OSError as error:
        raise ValueError(
            f"{folder}: the rows cannot be kept here ({error.strerror or error}). --cache names "
            "another folder."
        ) from None


def _open_or_build(
    folder: pathlib.Path, key: str, shape: RowShape, build: Callable[[RowWriter], Summary]
) -> RowFile:
    # A run that chose its length by default resumes with that length given, and finds these rows.
    request = "given" if shape.seq_len else f"default-{shape.longest}-{shape.multiple}"
    pattern = f"{key}-{shape.seq_len}-*.rows" if shape.seq_len else f"{key}-*-{request}.rows"

    def candidates() -> dict[pathlib.Path, int]:
        return {path: path.stat().st_ino for path in sorted(folder.glob(pattern))}

    while True:
        # Checking takes long, so it happens outside the lock, in all processes at once.
        seen = candidates()
        for path in seen:
            with contextlib.suppress(DamagedRows):
                return RowFile(path, key)
        with filelock.FileLock(folder / f"{key}.lock", mode=0o600):
            if candidates() == seen:  # Otherwise another process has just made the rows.
                draft = folder / f"{key}.draft"  # That of a killed process is overwritten.
                try:
                    length = _write(draft, key, build)
                    path = draft.replace(folder / f"{key}-{length}-{request}.rows")
                finally:
                    draft.unlink(missing_ok=True)
                return RowFile(path, key)


def _write(path: pathlib.Path, key: str, build: Callable[[RowWriter], Summary]) -> int:
    """Returns the length of the rows."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        writer = RowWriter(file, key, path.parent)
        summary = build(writer)
        writer.finish(summary)
    return summary.length
