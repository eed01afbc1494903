"""SIGTERM and Ctrl-C, which must end a run after one and the same step in all its processes."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax
from jax.experimental import multihost_utils

StopAfter = Callable[[int], signal.Signals | None]


class Stopped(Exception):
    def __init__(self, number: signal.Signals, message: str) -> None:
        super().__init__(f"Stopped by {number.name} {message}")
        self._status = 128 + number

    def exit(self) -> NoReturn:
        if jax.process_index() == 0:
            print(f"jaxdsa: {self}", file=sys.stderr)
        sys.exit(self._status)


@contextlib.contextmanager
def deferred_signals() -> Iterator[StopAfter]:
    """Gives a function that every process calls after every step, to learn whether to stop."""
    is_alone = jax.process_count() == 1
    received: list[signal.Signals] = []

    def note(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # A second one does not wait.
            if not is_alone:
                signal.raise_signal(signal.SIGTERM)

    def stop_after(step: int) -> signal.Signals | None:
        if is_alone:
            return received[0] if received else None
        # JAX has taken SIGTERM for itself, and has all processes agree on a step.
        if not multihost_utils.reached_preemption_sync_point(step):
            return None
        return received[0] if received else signal.SIGTERM

    numbers = [signal.SIGINT, signal.SIGTERM] if is_alone else [signal.SIGINT]
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield stop_after
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
