"""Portable dense attention, experts and the reading of streams, in the interpreter."""

import numpy as np
import pytest

from tests import step_support as steps
from tests.dense_support import check_dense, check_masked, dense_case
from tests.elementwise_support import check_reading
from tests.experts_support import check_experts
from tests.kernels.interpreter import interpreting
from tests.support import PORTABLE, segments

pytestmark = pytest.mark.interpreted


@pytest.fixture(autouse=True)
def interpreter():
    with interpreting():
        yield


@pytest.mark.parametrize(
    ("heads", "widths"), [((2, 1), (128, 128)), ((1, 1), (24, 80)), ((2, 1), (136, 256))]
)
def test_causal_attention(heads, widths):
    ids = segments([140, -2, 9])
    check_dense(PORTABLE, ids, *dense_case(PORTABLE, ids, heads, widths))


def test_a_mask_within_the_ranges():
    check_masked(PORTABLE, 70, 200, (192, 128))


def test_a_decoding_step():
    steps.dense(PORTABLE, 1)


def test_reading_streams():
    check_reading(PORTABLE, (1, 70, 2, 100), 32, np.float32)


def test_experts():
    check_experts(PORTABLE, np.int32([[3, 0], [3, -1]] * 70), 256, 64)


@pytest.mark.parametrize(
    "format", ["nvfp4", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("fp8", "mxfp4"))]
)
def test_narrow_experts(format):
    routes = np.int32([[3, 0], [3, -1], [3, -1]] * 24)
    check_experts(PORTABLE, routes, 192, 134, biases=True, format=format, in_stack=True)
