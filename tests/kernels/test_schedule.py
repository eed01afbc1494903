"""What a dense kernel's blocks visit."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdsa._src.sequence.documents import visible_rows
from jaxdsa._src.sequence.selection import as_mask
from tests.support import needs_new_jax

pytestmark = needs_new_jax


@jax.jit
def planned(ids, window):
    from jaxdsa._src.kernels.common.dense.schedule import Schedule, transposed_ranges

    start, stop = (bound[0] for bound in visible_rows(ids))
    ranges = jax.numpy.maximum(start, stop - window), stop
    both = ranges, transposed_ranges(ranges, len(start))
    return [(as_mask(x, len(start)), Schedule.of(x, 64).blocks) for x in both]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 500)), min_size=1, max_size=6),
    st.integers(1, 1100),
)
def test_blocks_visit_the_tiles_they_see_and_mask_all_that_are_not_full(runs, window):
    ids = np.resize(np.repeat(*np.int32(runs).T), (1, 1024))
    by_query, by_key = jax.device_get(planned(ids, window))
    np.testing.assert_array_equal(by_query[0], by_key[0].T)
    for mask, blocks in by_query, by_key:
        assert sorted(blocks[:, 0]) == list(range(8))
        assert (np.diff(blocks[:, 2] - blocks[:, 1]) <= 0).all()
        for block, first, end, low, high in blocks:
            tiles = mask.reshape(8, 128, 16, 64)[block].swapaxes(0, 1)
            seen = np.flatnonzero(tiles.any(axis=(1, 2)))
            assert (first, end - 1) == ((seen[0], seen[-1]) if len(seen) else (0, 0))
            assert list(np.flatnonzero(tiles.all(axis=(1, 2)))) == list(range(low, high))
