"""A stage's progress bar, and its lines of metrics."""

import math
import sys
import time
from typing import Any

import jax
from tqdm import tqdm

from jaxdsa._src.training.loop import Report
from jaxdsa._src.training.objective import values_of


class Meter:
    """Collects the steps' reports, and shows them when they are read."""

    def __init__(self, label: str, steps: range, done: int, peak: float | None) -> None:
        self._label, self._peak = label, peak
        self._pending: dict[int, Report] = {}
        self._since: float | None = None
        self.bar = tqdm(
            desc=label,
            total=len(steps),
            initial=done,
            bar_format="{desc}: {bar} {n}/{total} {remaining}{postfix}",
            ncols=None if sys.stderr.isatty() else 0,  # A log has no width to cut the line to.
            disable=jax.process_index() > 0,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )

    def start_clock(self) -> None:
        """Unless it runs. Reading stops it, so saves and evaluations do not count."""
        self._since = self._since or time.perf_counter()

    def add(self, step: int, report: Report) -> None:
        self._pending[step] = report

    def read(self) -> list[dict[str, Any]]:
        """A line of metrics for each step since the last reading. Waits for the device."""
        reports = jax.device_get(self._pending)
        elapsed = time.perf_counter() - (self._since or 0)
        speed = {"tokens_per_second": sum(int(x.tokens) for x in reports.values()) / elapsed}
        if self._peak:
            speed["peak_share"] = (
                sum(float(x.flops) for x in reports.values()) / elapsed / self._peak
            )
        lines: list[dict[str, Any]] = []
        for step, report in reports.items():
            means, figures = values_of(report.means), jax.tree.map(float, report.figures)
            for name, found in ("loss", means), ("gradient", figures):
                if not math.isfinite(sum(found.values())):
                    raise FloatingPointError(f"The {name} is not finite at step {step}.")
            lines.append({"step": step, "stage": self._label, **means, **figures, **speed})
        shown = {"loss": f"{means['loss']:.3f}", "norm": f"{figures['gradient_norm']:.3g}"}
        shown["tokens/s"] = f"{speed['tokens_per_second']:,.0f}"
        if self._peak:
            shown["peak"] = f"{speed['peak_share']:.0%}"
        # Last, since a narrow terminal cuts the line.
        shown |= {name: f"{value:.3f}" for name, value in means.items() if name != "random"}
        self._pending, self._since = {}, None
        self.bar.set_postfix(shown, refresh=False)
        self.bar.update(len(lines))
        return lines
