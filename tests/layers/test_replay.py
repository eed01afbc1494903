"""A selection that was recorded in one packing, and is replayed in another."""

import functools

import jax
import numpy as np
import pytest

import jaxdsa
from tests.layers.support import small_layer, small_v4
from tests.support import assert_close, normal, on_ranks, segments

X = normal(0, 1, 48, 20)
ALONE, PACKED = segments([28, -20]), segments([20, 28])
MOVED = np.roll(X, 20, axis=1)
call = jax.jit(lambda layer, x, ids, indices=None: layer(x, segment_ids=ids, indices=indices))
both_layers = pytest.mark.parametrize(
    ("new", "ratio"), [(small_layer, 1), (functools.partial(small_v4, "sparse"), 4)]
)


@both_layers
def test_no_index_leaves_the_document_or_passes_the_query(path, new, ratio):
    layer = new(dtype=path.dtype, implementation=path.implementation)
    every_row = np.tile(np.arange(48 // ratio, dtype=np.int32), (1, 48, 1))
    y, aux = call(layer, MOVED, PACKED, every_row)
    seen = (jaxdsa.token_coordinates(PACKED).position + 1) // ratio
    np.testing.assert_array_equal((aux.indices >= 0).sum(axis=-1), seen)
    others = np.where((np.arange(48) // 20 == 1)[:, None], MOVED, 1 - MOVED)
    np.testing.assert_array_equal(call(layer, others, PACKED, every_row)[0][0, 20:40], y[0, 20:40])


@both_layers
def test_positions_move_a_selection_and_the_checking_mode_finds_one_that_was_not(new, ratio):
    layer = new()
    want, aux = jax.device_get(call(layer, X, ALONE))
    stale = np.roll(aux.indices, 20, axis=1)
    positions = np.roll(jaxdsa.rows_to_positions(aux.indices, ALONE, compress_ratio=ratio), 20, 1)
    with jaxdsa.checking_mode():
        rows = jaxdsa.positions_to_rows(positions, PACKED, compress_ratio=ratio)
        assert_close(call(layer, MOVED, PACKED, rows)[0][:, 20:], want[:, :28], 2e-5)
    np.testing.assert_array_equal(rows, np.where(stale < 0, -1, stale + 20 // ratio))
    with pytest.raises(ValueError, match="outside the query's document"), jaxdsa.checking_mode():
        call(layer, MOVED, PACKED, stale)


def test_rows_and_positions_on_several_ranks():
    def both_ways(keys, ids, **placement):
        converters = jaxdsa.rows_to_positions, jaxdsa.positions_to_rows
        return [convert(keys, ids, **placement) for convert in converters]

    ids, keys = segments([2, -1, 3]), np.tile(np.int32([1, 4, -1]), (1, 6, 1))
    positions, rows = on_ranks(both_ways, jaxdsa.ContextParallel("cp"), 3, None, keys, ids)
    assert positions[0].T.tolist() == [[-1, 1, -1, -1, -1, -1], [-1, -1, -1, -1, 1, 1], [-1] * 6]
    assert rows[0].T.tolist() == [[-1, 1, -1, -1, 4, 4], [-1] * 6, [-1] * 6]
