"""A decoding step has kernels of its own."""

import pytest

from tests import step_support as steps
from tests.support import KERNELS


@pytest.mark.slow
@pytest.mark.parametrize("check", steps.CHECKS)
def test_one_query_a_row(path, check):
    check(path, 7)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "widths"),
    [((16, 8), (128, 128)), ((8, 2), (256, 256)), ((64, 1), (64, 64)), ((71, 1), (64, 64))],
)
def test_published_heads(heads, widths):
    steps.dense(KERNELS, 3, heads, widths)


@pytest.mark.gpu
def test_a_published_indexer():
    steps.topk(KERNELS, 7, 2048, 64, 128)
