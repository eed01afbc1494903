"""A checkpoint that cannot be read or written is one line, and not a traceback for each task."""

import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import Iterator

from jaxdsa._src.checkpoints.runs.formats import StorageError


@contextlib.contextmanager
def storage_errors_reported_once() -> Iterator[None]:
    """Orbax hands its threads' failures to the caller, and prints them too. Others still print."""
    report = threading.excepthook

    def report_unless_from_orbax(failure: threading.ExceptHookArgs) -> None:
        frames = traceback.walk_tb(failure.exc_traceback)
        if not any(frame.f_globals.get("__name__", "").startswith("orbax.") for frame, _ in frames):
            report(failure)

    with contextlib.ExitStack() as restore:
        restore.callback(setattr, threading, "excepthook", report)
        threading.excepthook = report_unless_from_orbax
        for logger in map(logging.getLogger, ["absl", "asyncio"]):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        except StorageError:
            # The command ends now, and the tasks beside the one that failed are left unfinished.
            restore.pop_all()
            sys.unraisablehook = lambda _: None
            raise
