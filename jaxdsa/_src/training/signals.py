"""SIGTERM and Ctrl-C, which must end a run after one and the same step in all its processes."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

StopAfter = Callable[[int], signal.Signals | None]


class Stopped(Exception):
    def __init__(self, number: signal.Signals, message: str) -> None:
        super().__init__(f"Stopped by {number.name} {message}")
        self.status = 128 + number


@contextlib.contextmanager
def deferred_signals() -> Iterator[StopAfter]:
    """Gives a function that every process calls after every step, to learn whether to stop."""
    several, received = jax.process_count() > 1, []

    def note(number: int, _: Any) -> None:
        received.append(signal.Signals(number))
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # A second one does not wait.
            if several:
                signal.raise_signal(signal.SIGTERM)

    def stop_after(step: int) -> signal.Signals | None:
        if not several:
            return received[0] if received else None
        # JAX has taken SIGTERM for itself, and has all processes agree on a step.
        agreed = multihost_utils.reached_preemption_sync_point(step)
        return (*received, signal.SIGTERM)[0] if agreed else None

    numbers = [signal.SIGINT] if several else [signal.SIGINT, signal.SIGTERM]
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield stop_after
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
