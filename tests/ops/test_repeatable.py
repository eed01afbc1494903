"""`repeatable=True` is right, and gives the same bits every time. A CPU always does."""

import functools

import jax
import numpy as np
import pytest

import jaxdsa
from tests.delta_support import both_kinds, compiled_passes, delta_case
from tests.support import (
    KERNELS,
    KERNELS_FP16,
    XLA,
    Path,
    assert_same_bits,
    attention,
    attention_case,
    check_attention,
    check_loss,
    loss,
    loss_case,
    segments,
)

gpu = pytest.mark.gpu
# In float32, no later rounding hides the order of a sum.
both_paths = pytest.mark.parametrize("path", [XLA, KERNELS], ids=["xla", "kernels"])


@pytest.mark.parametrize(
    ("heads", "slots", "widths"), [(3, 130, (576, 512)), (96, 70, (200, 40)), (192, 9, (200, 40))]
)
def test_attention_is_right(path, heads, slots, widths):
    case = attention_case(path, 5, heads, slots, widths, rows=77, batch=2)
    check_attention(path, *case, repeatable=True)


@pytest.mark.parametrize("dense", [False, True])
def test_the_loss_is_right(path, dense):
    ids = segments([9, -2, 60])
    indices = None if dense else np.random.default_rng(0).integers(-1, 71, (1, 71, 67), np.int32)
    check_loss(path, *loss_case(path, ids, index_heads=70), indices, ids, repeatable=True)


@pytest.mark.parametrize(
    "half", [Path("xla", np.float16, 2**-9), pytest.param(KERNELS_FP16, marks=gpu)]
)
def test_float16_keeps_updates_that_count_only_in_their_sum(half):
    ids = segments([3000])
    (query, key, weights), teacher, _ = loss_case(half, ids)
    query, weights, *teacher = (
        np.repeat(x[:, :1], 3000, axis=1) for x in (query, weights, *teacher)
    )
    indices, tiny = np.tile(np.int32([0, 1]), (1, 3000, 1)), np.full(ids.shape, 2e-3, np.float32)
    indexer = query, key * 1024, weights / 1024
    check_loss(half, indexer, teacher, tiny, indices, ids, repeatable=True)


@gpu
@both_paths
@pytest.mark.parametrize("heads", [2, 96])
def test_attention_repeats_when_every_query_selects_one_key(path, heads):
    inputs, indices, cotangent, options = attention_case(path, 4096, heads, 70, rows=300)
    indices[..., 0] = 0
    run = attention(jaxdsa, implementation=path.implementation, repeatable=True, **options)
    assert_same_bits(jax.jit(run), inputs, (indices,), cotangent)


@gpu
@both_paths
def test_the_loss_repeats(path):
    ids = segments([2048])
    indexer, teacher, cotangent = loss_case(path, ids)
    indices = np.random.default_rng(0).integers(0, 500, (1, 2048, 70), np.int32)
    run = loss(jaxdsa, implementation=path.implementation, repeatable=True)
    assert_same_bits(jax.jit(run), indexer, (*teacher, indices, ids), cotangent)


@gpu
@both_kinds
def test_the_delta_rule_always_repeats(kind):
    case = delta_case(KERNELS, kind, segments([700, 1, -9, 1300]), (2, 8), (128, 128), "softplus")
    assert_same_bits(functools.partial(compiled_passes, implementation="mosaic_gpu"), case)
