"""The metrics of a run of `jaxdsa train`."""

import json
import os
import pathlib

from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.plots import canvas
from jaxdsa._src.plots.canvas import Axes


def run(folder: str | os.PathLike[str], *, metric: str = "loss", ax: Axes | None = None) -> Axes:
    """A metric against the step, with a line for each stage and points for the held-out data.

    Args:
      folder: The `--out` of `jaxdsa train`. The run may still be going.
      metric: A field of its `metrics.jsonl`, such as `"gradient_norm"` or `"tokens_per_second"`.
      ax: Where to draw.
    """
    file = pathlib.Path(folder).expanduser() / "metrics.jsonl"
    *whole, _ = file.read_bytes().split(b"\n") if file.is_file() else [b""]
    if not (lines := [json.loads(line) for line in whole if line.strip()]):
        raise ValueError(f"{folder} holds no metrics of a run.")
    names = {name: None for line in lines for name in line if name not in ("step", "stage")}
    check_choice("metric", metric, names)
    ax = canvas.axes_or_new(ax, 7, 3.5)
    for stage in dict.fromkeys(line["stage"] for line in lines if metric in line):
        points = [(x["step"], x[metric]) for x in lines if x["stage"] == stage and metric in x]
        held_out = {"marker": "o", "color": "black", "linestyle": ":", "zorder": 3}
        style: dict = (
            held_out if stage == "held_out" else {"marker": "." if len(points) == 1 else ""}
        )
        ax.plot(*zip(*points, strict=True), label=stage.replace("_", " "), **style)
    ax.set(xlabel="step", ylabel=metric.replace("_", " "))
    ax.legend()
    return ax
