"""What the pictures share."""

from typing import Any

import numpy as np

from jaxdsa._src.base.checks import check_integer

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes as Axes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jaxdsa.plot needs Matplotlib: pip install matplotlib") from error

MOST_PIXELS = 512  # Along an axis. Longer ones are drawn in bins.
MOST_BOUNDARIES = 100  # More lines than this would hide the picture.
BOUNDARY_COLOUR = "tab:red"


def axes_or_new(ax: Axes | None, width: float, height: float) -> Axes:
    return ax or pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def check_below(name: str, number: Any, count: int) -> int:
    if check_integer(name, number, minimum=0) >= count:
        raise ValueError(f"{name} must be below {count}, got {number}.")
    return int(number)


def boundaries(segment_ids: Any) -> np.ndarray:
    """The tokens of one row at which a document or padding begins, but for the first."""
    changes = np.flatnonzero(np.diff(segment_ids)) + 1
    return changes if len(changes) <= MOST_BOUNDARIES else changes[:0]
