"""The portable indexer's kernels in the interpreter."""

import jax
import numpy as np
import pytest

import jaxdsa
from jaxdsa import reference
from tests import step_support
from tests.grouped_support import check_block_maxima
from tests.kernels.interpreter import interpreting
from tests.support import (
    PORTABLE,
    assert_close,
    check_topk,
    in_float64,
    index_case,
    loss,
    loss_case,
    normal,
    segments,
)

pytestmark = pytest.mark.interpreted


@pytest.fixture(autouse=True)
def interpreter():
    with interpreting():
        yield


def test_selection_over_several_patches():
    ids = segments([9, -110, 12])
    check_topk(PORTABLE, index_case(PORTABLE, *ids.shape, heads=6, dim=136), ids, topk=5)


def test_fp8_selects_as_the_xla_path_does():
    inputs = normal(0, 1, 3, 2, 8), normal(1, 1, 300, 8), normal(2, 1, 3, 2)
    inputs = [x.astype(PORTABLE.dtype) for x in inputs]
    got, want = (
        jaxdsa.indexer_topk(*inputs, topk=33, fp8=True, implementation=implementation)
        for implementation in ("portable", "xla")
    )
    np.testing.assert_array_equal(got, want)


def test_the_maxima_of_blocks():
    check_block_maxima(PORTABLE, 3, 7, 3, 72)


def test_a_decoding_step():
    step_support.topk(PORTABLE, 0.02)


@pytest.mark.parametrize(
    ("sizes", "slots", "repeatable"), [((130, 100, 70, 128), 130, False), ((3, 24, 3, 8), 70, True)]
)
def test_sparse_loss(sizes, slots, repeatable):
    ids = segments([2, -1])
    indices = np.random.default_rng(0).integers(-1, 3, (1, 3, slots), np.int32)
    indices[0, 1, :64] = -1
    check_loss_given_the_lse(ids, sizes, indices, repeatable=repeatable)


def test_dense_loss():
    check_loss_given_the_lse(segments([70, -1, 2], [73]), (4, 72, 2, 8, (2,)), None)


def check_loss_given_the_lse(ids, sizes, indices, **options):
    """Then no attention kernel runs."""
    indexer, teacher, cotangent = loss_case(PORTABLE, ids, *sizes)
    arguments = indexer, (*teacher, indices, ids), cotangent
    lse = normal(0, *ids.shape, sizes[0])
    got = jax.jit(loss(jaxdsa, lse=lse, implementation="portable", **options))(*arguments)
    assert_close(got, in_float64(loss(reference, lse=lse), *arguments), PORTABLE.tolerance)
