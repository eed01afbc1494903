"""What the pictures show, read back from their artists."""

import jax
import numpy as np
import pytest
from matplotlib import pyplot

from jaxdsa import plot, reference
from tests.delta_support import both_kinds, delta_case
from tests.support import XLA, assert_close, segments


@pytest.fixture
def ax():
    figure, ax = pyplot.subplots()
    yield ax
    figure.canvas.draw()
    pyplot.close(figure)


def test_selection_with_compressed_rows(ax):
    indices = np.int32(
        [[[-1, -1]] * 7, [[-1, -1], [0, -1], [0, -1], [-1, -1], [1, -1], [1, -1], [1, 2]]]
    )
    assert plot.selection(indices, segments([7], [3, 4]), compress_ratio=2, row=1, ax=ax) is ax
    np.testing.assert_array_equal(
        ax.images[0].get_array(), (indices[1, ..., None] == range(3)).any(1)
    )
    across, down = (lines.get_segments()[0][0] for lines in ax.collections)
    assert (across[1], down[0]) == (3, 1)


def test_a_long_selection_is_drawn_in_bins(ax):
    plot.selection(np.arange(100_003)[None, :, None], ax=ax)
    shares = ax.images[0].get_array()
    np.testing.assert_allclose(shares, np.diag([1 / 196] * 510 + [1 / 43]))


@pytest.mark.parametrize(("layout", "work"), [("zigzag", [1, 1]), ("contiguous", [0.56, 1.44])])
def test_a_layouts_work(ax, layout, work):
    assert plot.layout(segments([8]), 2, layout=layout, ax=ax) is ax
    assert [float(label.get_text()) for label in ax.child_axes[0].get_yticklabels()] == work
    spans = [tuple(path.get_extents().intervalx) for path in ax.collections[0].get_paths()]
    assert spans == ([(0, 2), (6, 8)] if layout == "zigzag" else [(0, 4)])


def test_residuals_count_a_shared_array_once(ax):
    def function(x):
        y = jax.numpy.exp(x)
        return y * y * x

    assert plot.residuals(function, jax.ShapeDtypeStruct((10**9,), "float32"), ax=ax) is ax
    assert [bar.get_width() for bar in ax.patches] == [8e9, 4e9]
    assert ax.get_yticklabels()[0].get_text() == "2 of float32 [1000000000]"


@both_kinds
def test_a_delta_state(ax, kind):
    ids = segments([12], [-1, 4, -2, 5])
    gate = "plain" if kind == "gdn" else "bounded"
    inputs = delta_case(XLA, kind, ids, heads=(2, 4), gate=gate).inputs
    query = inputs.pop("query")
    assert plot.delta_state(**inputs, segment_ids=ids, row=1, head=2, ax=ax) is ax
    for token in 0, 6, 11:
        until = np.where(np.arange(12) <= token, ids, 0)
        _, state = reference.gated_delta_rule(
            query, **inputs, segment_ids=until, return_final_state=True
        )
        shown = ax.images[0].get_array()[:, token]
        assert_close(np.asarray(shown), np.linalg.norm(state[1, 2], axis=-1), XLA.tolerance)


def test_bad_input_opens_no_figure():
    pyplot.close("all")
    with pytest.raises(ValueError, match=r"indices must have shape \[B, T, K\]"):
        plot.selection(np.zeros((4, 2), int))
    with pytest.raises(ValueError, match="row must be below 1"):
        plot.layout(segments([8]), 2, row=1)
    with pytest.raises(ValueError, match="multiple of 6"):
        plot.layout(segments([8]), 3)
    assert not pyplot.get_fignums()
