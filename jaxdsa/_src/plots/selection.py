"""Selected keys against queries."""

from typing import Any

import numpy as np

from jaxdsa._src.base.checks import Shapes, check_integer
from jaxdsa._src.parallel.context import checked_segment_ids
from jaxdsa._src.plots import canvas
from jaxdsa._src.plots.canvas import Axes
from jaxdsa._src.sequence.documents import ends_group


def selection(
    indices: Any,
    segment_ids: Any = None,
    *,
    compress_ratio: int = 1,
    row: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Which keys each query selected. Past 512 tokens, a pixel shows the selected share of a bin.

    Args:
      indices: [B, T, K], with the queries in original order (see `from_layout`).
      segment_ids: [B, T]. Lines mark up to 100 boundaries of documents.
      compress_ratio: Tokens for each key row, as in `indexer_topk`.
      row: The batch row to draw.
      ax: Where to draw.
    """
    Shapes().check("indices", indices, "B T K", "integer")
    ratio = check_integer("compress_ratio", compress_ratio)
    row = canvas.check_below("row", row, len(indices))
    ids = np.asarray(checked_segment_ids(segment_ids, indices))[row]
    indices, tokens = np.asarray(indices)[row], len(ids)
    keys = max(tokens // ratio, int(indices.max()) + 1, 1)
    height, width = (-(-size // canvas.MOST_PIXELS) for size in (tokens, keys))
    keys_in_bin = np.diff(np.r_[0:keys:width, keys])
    shares = [
        np.bincount(part[part >= 0] // width, minlength=len(keys_in_bin)) / len(part) / keys_in_bin
        for part in np.split(indices, range(height, tokens, height))
    ]

    ax = canvas.axes_or_new(ax, 6, 5.4)
    extent = 0, len(keys_in_bin) * width, len(shares) * height, 0
    image = ax.imshow(shares, "Blues", vmin=0, extent=extent, aspect="auto")
    if max(tokens, keys) <= canvas.MOST_PIXELS // 2:  # Else this could drop a thin line.
        image.set_interpolation("nearest")
    if height * width > 1:
        image.set_clim(0, np.quantile(np.r_[np.extract(shares, shares), 1], 0.9))
        ax.figure.colorbar(image, ax=ax, label="share selected", extend="max")
    starts = canvas.boundaries(ids)
    rows_before = np.cumsum(ends_group(ids[None], ratio))[starts - 1] if ratio > 1 else starts
    style: dict[str, Any] = {"colors": canvas.BOUNDARY_COLOUR, "linewidths": 0.8}
    if len(starts):
        ax.hlines(starts, 0, keys, label="document boundary", **style)
        ax.vlines(rows_before, 0, tokens, **style)
        ax.legend(loc="upper right")
    label = "key" if ratio == 1 else f"compressed key, of {ratio} tokens"
    ax.set(title="Selected keys", xlabel=label, ylabel="query", xlim=(0, keys), ylim=(tokens, 0))
    return ax
