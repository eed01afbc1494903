"""A layout's tokens and work on each rank."""

from typing import Any

import numpy as np
from matplotlib import colormaps

from jaxdsa._src.parallel.context import token_coordinates
from jaxdsa._src.parallel.layouts import LayoutName, to_layout
from jaxdsa._src.plots import canvas
from jaxdsa._src.plots.canvas import Axes

_COLOURS = np.delete(colormaps["tab10"](range(10)), 7, axis=0)  # Its grey would look like padding.
_PADDING_COLOUR = 0.85, 0.85, 0.85, 1
_MOST_LABELS = 16


def layout(
    segment_ids: Any,
    num_shards: int,
    *,
    layout: LayoutName = "zigzag",
    document_offsets: Any = None,
    row: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The tokens that each rank holds, coloured by document, and its work against the mean.

    Work counts the keys that a rank's queries see, which is what the indexer scores.

    Args:
      segment_ids: [B, T], in original order. Padding is grey.
      num_shards: The size of the context axis.
      layout: As in `ContextParallel`.
      document_offsets: [B, capacity + 1], for `"zigzag_per_document"`.
      row: The batch row to draw.
      ax: Where to draw.
    """
    coordinates = token_coordinates(segment_ids)
    row = canvas.check_below("row", row, len(segment_ids))
    document, position = (np.asarray(x)[row] for x in coordinates)
    tokens = len(document)
    rows = np.broadcast_to(np.arange(tokens), segment_ids.shape)
    held = np.asarray(to_layout(rows, num_shards, layout=layout, document_offsets=document_offsets))
    held = held[row].reshape(num_shards, -1)
    work = np.where(document >= 0, position + 1.0, 0)[held].sum(axis=1)
    work /= work.mean() or 1

    ax = canvas.axes_or_new(ax, 9, 1.4 + 0.28 * min(num_shards, _MOST_LABELS))
    for rank, own in enumerate(held):
        breaks = np.flatnonzero((np.diff(own) != 1) | (np.diff(document[own]) != 0)) + 1
        starts, sizes = own[np.r_[0, breaks]], np.diff(np.r_[0, breaks, len(own)])
        numbers = document[starts, None]
        colours = np.where(numbers < 0, _PADDING_COLOUR, _COLOURS[numbers[:, 0] % len(_COLOURS)])
        ax.broken_barh(list(zip(starts, sizes, strict=True)), (rank - 0.4, 0.8), facecolors=colours)
    labelled = range(0, num_shards, -(-num_shards // _MOST_LABELS))
    ax.set(xlim=(0, tokens), ylim=(num_shards - 0.5, -0.5), yticks=labelled, ylabel="rank")
    ax.set(xlabel="token, in original order; colours are documents")
    ax.set_title(f"{layout}: the busiest rank has {work.max():.2f} times the mean work")
    ax.locator_params("x", nbins=6, integer=True)
    right = ax.secondary_yaxis("right", ylabel="work / mean")
    right.set_yticks(labelled, [f"{work[rank]:.2f}" for rank in labelled])
    return ax
