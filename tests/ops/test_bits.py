"""Packed masks against plain ones."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdsa._src.sequence import bits

ROWS, COLUMNS, SLOTS = 64, 101, 70


@jax.jit
def forms_of(lists, ranges, mask):
    words = bits.of_lists(lists, ranges, COLUMNS)
    turned = bits.unpack(bits.transpose(words), np.arange(ROWS))[:, :COLUMNS]
    return words, bits.pack(mask), bits.unpack(words, np.arange(COLUMNS)), turned


@settings(max_examples=20)
@given(st.integers(0, 2**31))
def test_whole_and_partial_lists_pack_unpack_and_transpose(seed):
    random = np.random.default_rng(seed)
    start, stop = np.sort(random.integers(0, COLUMNS + 1, (2, 2, ROWS), np.int32), axis=0)
    lists, mask = np.full((2, ROWS, SLOTS), -1, np.int32), np.zeros((2, ROWS, COLUMNS), bool)
    for row in np.ndindex(2, ROWS):
        seen = np.arange(start[row], stop[row])
        kept = seen[random.random(len(seen)) < random.choice([0.5, 0.98, 1])][:SLOTS]
        lists[row][: len(kept)], mask[row][kept] = kept, True

    words, packed, unpacked, turned = forms_of(lists, (start, stop), mask)
    np.testing.assert_array_equal(words, packed)
    np.testing.assert_array_equal(unpacked, mask)
    np.testing.assert_array_equal(turned, mask.mT)
