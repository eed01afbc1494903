"""A decoding step has kernels of its own."""

import functools

import jax
import numpy as np
import pytest

import jaxdsa
from tests import step_support as steps
from tests.grouped_support import check_grouped_step
from tests.support import KERNELS, PORTABLE, index_case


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
@pytest.mark.parametrize(
    ("size", "batch", "heads", "widths"),
    [(20, 2, 128, (576, 512)), (3, 3, 70, (300, 250)), (1, 2, 3, (72, 40)), (20, 16, 3, (72, 40))],
)
def test_a_portable_step_of_sparse_mla(size, batch, heads, widths):
    """The last has too many tiles for the GPU to take them all at once."""
    steps.mixed(PORTABLE, size, batch, heads, widths)


@pytest.mark.gpu
def test_a_published_indexer():
    steps.topk(KERNELS, 7, 2048, 64, 128)


@pytest.mark.gpu
def test_a_step_in_fp8_selects_as_two_queries_do():
    query, key, weights = index_case(KERNELS, 2, 2, 64, 128, 30_000)
    select = jax.jit(functools.partial(jaxdsa.indexer_topk, topk=2048, fp8=True))
    alone, both = select(query[:, 1:], key, weights[:, 1:]), select(query, key, weights)
    assert np.mean([np.isin(x[0], y[1]) for x, y in zip(alone, both, strict=True)]) > 0.999


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "heads", "widths", "size", "slots"),
    [(1, (32, 4), (128, 128), 1, 2048), (9, (6, 2), (72, 136), 4, 300)],
)
def test_a_portable_step_of_grouped_heads(batch, heads, widths, size, slots):
    check_grouped_step(PORTABLE, batch, heads, widths, size, slots)
