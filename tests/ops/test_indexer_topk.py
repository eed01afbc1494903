import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdsa
from tests.support import check_topk, index_case, normal, segments, whole_numbers


def scored_by(path, scores):
    """Inputs under which every query gives key s exactly `scores[s]`, a whole number below 2^24."""
    digits = np.stack([scores & 0xFF, scores & 0xFF00, scores & 0xFF0000], axis=-1)
    ones = np.ones((1, len(scores), 1, 3), path.dtype)
    return ones, digits[None].astype(path.dtype), np.ones(ones.shape[:3], np.float32)


@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "topk"),
    [
        *[(1, 1, 1, 1), (65, 5, 24, 72), (700, 32, 128, 512), (450, 64, 256, 33)],
        pytest.param(2500, 3, 72, 1024, marks=pytest.mark.slow),
    ],
)
def test_sizes_that_divide_nothing(path, tokens, heads, dim, topk):
    check_topk(path, index_case(path, 2, tokens, heads, dim), topk=topk)


@settings(max_examples=6)
@given(
    st.lists(st.integers(-30, 200), max_size=6), st.integers(1, 70), st.sampled_from([1, 1, 4, 7])
)
def test_any_packing(path, lengths, topk, ratio):
    ids = segments([9, *lengths], [*lengths[::-1], 9])
    inputs = index_case(path, *ids.shape, rows=ids.shape[1] // ratio)
    check_topk(path, inputs, ids, topk=topk, compress_ratio=ratio)


def test_both_zeros_tie_and_the_lower_row_wins(path):
    query, key, weights = index_case(path, 1, 256, heads=1)
    weights[:, ::2] = -1
    got = check_topk(path, (-np.abs(query), np.abs(key), weights), topk=64)
    np.testing.assert_array_equal(got[0, 63:], np.tile(np.arange(64), (193, 1)))


def test_scores_that_differ_in_their_last_bits(path):
    length = 16_384 if path.implementation != "xla" else 2600
    scores = 2**23 + np.random.default_rng(0).integers(0, 1024, length)
    got = jaxdsa.indexer_topk(
        *scored_by(path, scores), topk=2048, implementation=path.implementation
    )
    for token in 2047, 2048, 2500, length - 1:
        best = np.argsort(-scores[: token + 1], kind="stable")[:2048]
        np.testing.assert_array_equal(got[0, token], np.sort(best))


def test_fewer_keys_than_topk(path):
    got = check_topk(path, index_case(path, 1, 10), segments([3, 5, -2]), topk=4)
    assert got[0, 2:5].tolist() == [[0, 1, 2, -1], [3, -1, -1, -1], [3, 4, -1, -1]]
    assert (got[0, 8:] == -1).all()


def test_a_repeated_id_is_a_new_document(path):
    got = check_topk(path, index_case(path, 1, 5), np.int32([[1, 1, 0, 1, 1]]), topk=2)
    assert got[0].tolist() == [[0, -1], [0, 1], [-1, -1], [3, -1], [3, 4]]


@pytest.mark.parametrize(("ratio", "rows"), [(4, [0, 1, 32]), (128, [0, 0, 1])])
def test_incomplete_groups_give_no_key(path, ratio, rows):
    inputs = index_case(path, 1, 139, rows=139 // ratio)
    got = check_topk(path, inputs, segments([3, 6, 130]), topk=40, compress_ratio=ratio)
    assert (got[0, [2, 8, 138]] >= 0).sum(axis=1).tolist() == rows


def test_padding_may_hold_nan(path):
    inputs, ids = index_case(path, 1, 128), segments([100, -28])
    want = check_topk(path, inputs, ids, topk=9)
    for array in inputs:
        array[:, 100:] = np.nan
    got = jaxdsa.indexer_topk(*inputs, topk=9, segment_ids=ids, implementation=path.implementation)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("fp8", [False, True])
def test_scores_that_are_not_finite_still_give_distinct_visible_rows(path, fp8):
    query, key, weights = index_case(path, 1, 90)
    key[0, ::3], key[0, 1::7], query[0, 50], weights[0, 60], weights[0, 61] = (
        np.nan,
        np.inf,
        np.nan,
        np.inf,
        -np.inf,
    )
    options = {"topk": 16, "fp8": fp8, "implementation": path.implementation}
    got = np.asarray(
        jaxdsa.indexer_topk(query, key, weights, segment_ids=segments([20, 70]), **options)
    )
    for token, rows in enumerate(got[0]):
        first = 0 if token < 20 else 20
        chosen, rest = np.split(rows, [min(16, token - first + 1)])
        assert (np.diff(chosen) > 0).all() and first <= chosen[0] and chosen[-1] <= token
        assert (rest == -1).all()


@pytest.mark.parametrize(("fp8", "least"), [(False, 0.999), (True, 0.95)])
def test_recall_of_real_valued_scores(path, fp8, least):
    query, key = normal(0, 1, 500, 8, 96, dtype=path.dtype), normal(1, 1, 500, 96, dtype=path.dtype)
    key[..., 0] *= 8  # An outlying channel.
    weights = normal(2, 1, 500, 8)
    run = functools.partial(jaxdsa.indexer_topk, fp8=fp8, implementation=path.implementation)
    got = np.asarray(run(query, key, weights, topk=64))
    want = np.asarray(jaxdsa.reference.indexer_topk(query, key, weights, topk=64))
    assert (got[0, 64:, :, None] == want[0, 64:, None]).any(axis=-1).mean() >= least


def test_vmap_with_shared_keys(path):
    query, key, weights = index_case(path, 3, 21)
    want = check_topk(path, (query, key[[0, 0, 0]], weights), topk=5)
    run = functools.partial(jaxdsa.indexer_topk, topk=5, implementation=path.implementation)
    got = jax.vmap(run, (0, None, 0))(query[:, None], key[:1], weights[:, None])
    np.testing.assert_array_equal(got[:, 0], want)


@pytest.mark.parametrize("ratio", [1, 4])
def test_a_few_queries_against_a_longer_row(path, ratio):
    ids, first = segments([40, 30], [9, 58, -3]), np.array([67, 8])
    query, key = (
        whole_numbers(n, 2, *x, 8, dtype=path.dtype)
        for n, x in enumerate([(70, 3), (70 // ratio,)])
    )
    weights, own = (
        whole_numbers(2, 2, 70, 3, dtype=path.dtype),
        ([[0], [1]], first[:, None] + [0, 1, 2]),
    )
    options = {"topk": 5, "segment_ids": ids, "compress_ratio": ratio}
    select = jax.jit(
        functools.partial(jaxdsa.indexer_topk, **options, implementation=path.implementation)
    )
    want = np.asarray(select(query, key, weights))
    np.testing.assert_array_equal(
        select(query[own], key, weights[own], first_query=first), want[own]
    )
    if ratio == 1:
        np.testing.assert_array_equal(select(query[:, -3:], key, weights[:, -3:]), want[:, -3:])
