import functools

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdsa
from jaxdsa import reference
from jaxdsa._src.ops.indexer_loss import patches
from jaxdsa._src.ops.indexer_loss.terms import Totals
from tests.support import (
    KERNELS_FP16,
    Path,
    assert_close,
    check_loss,
    golden,
    in_float64,
    loss,
    loss_case,
    normal,
    segments,
)

both_losses = pytest.mark.parametrize("kind", ["sparse", "dense"])


def selected(kind, indexer, segment_ids, topk=7):
    if kind == "dense":
        return None
    return np.asarray(reference.indexer_topk(*indexer, topk=topk, segment_ids=segment_ids))


def golden_inputs():
    data = golden("op_indexer_loss")
    ids = (segments(np.diff(data["cu_seqlens"])) * data["row_valid"]).astype(np.int32)
    return data, ids, [data[name][None] for name in ("index_q", "index_k", "index_w", "q", "kv")]


@both_losses
@pytest.mark.parametrize("module", [jaxdsa, reference], ids=["xla", "reference"])
def test_outside_values(module, kind):
    data, ids, arrays = golden_inputs()
    indices = module.indexer_topk(*arrays[:3], topk=data["topk_indices"].shape[1], segment_ids=ids)
    np.testing.assert_array_equal(indices[ids != 0], data["topk_indices"][ids[0] != 0])

    def mean(indexer):
        keys = {"dense": True} if kind == "dense" else {"indices": indices}
        losses = module.indexer_loss(
            *indexer, *arrays[3:], scale=float(data["scale"]), segment_ids=ids, **keys
        )
        return losses.sum() / (ids != 0).sum()

    want = data[f"loss_{kind}"], [data[f"loss_{kind}_grad/index_{name}"][None] for name in "qkw"]
    assert_close(jax.jit(jax.value_and_grad(mean))(arrays[:3]), want, 2e-5)


@both_losses
def test_outside_inputs_in_the_type_of_each_path(path, kind):
    data, ids, arrays = golden_inputs()
    arrays = [array.astype(path.dtype) for array in arrays]
    indices = data["topk_indices"][None] if kind == "sparse" else None
    check_loss(path, arrays[:3], arrays[3:], normal(0, *ids.shape), indices, ids)


@both_losses
@pytest.mark.parametrize(
    ("tokens", "topk", "sizes"),
    [(70, 77, (128, 576, 64, 128)), (131, 100, (5, 96, 32, 200)), (9, 4, (130, 512, 70, 128))],
)
def test_sizes_that_divide_nothing(path, kind, tokens, topk, sizes):
    ids = segments([tokens], [2, -3, tokens - 5])
    indexer, teacher, cotangent = loss_case(path, ids, *sizes)
    check_loss(path, indexer, teacher, cotangent, selected(kind, indexer, ids, topk), ids)


def test_a_document_longer_than_a_tile_of_keys(path):
    ids = segments([40, 1100])
    indexer, teacher, cotangent = loss_case(path, ids, heads=1, dim=2, index_heads=2, index_dim=2)
    check_loss(path, indexer, teacher, cotangent, None, ids)


@settings(max_examples=4)
@given(st.lists(st.integers(-9, 50), max_size=5), st.integers(2, 80), st.integers(0, 99))
def test_any_packing_and_any_indices(path, lengths, slots, seed):
    ids = segments([5, *lengths], [*lengths, 5])
    indices = np.random.default_rng(seed).integers(
        -2, ids.shape[1] + 2, (*ids.shape, slots), np.int32
    )
    check_loss(path, *loss_case(path, ids), indices, ids)


@both_losses
def test_padding_may_hold_nan(path, kind):
    ids = segments([100, -28], [-128])
    indexer, teacher, cotangent = loss_case(path, ids)
    indices = selected(kind, indexer, ids)
    want = check_loss(path, indexer, teacher, cotangent, indices, ids)
    for array in *indexer, *teacher, cotangent:
        array[ids == 0] = np.nan
    run = loss(jaxdsa, implementation=path.implementation)
    got = jax.device_get(jax.jit(run)(indexer, (*teacher, indices, ids), cotangent))
    assert_close(got, want, path.tolerance)
    assert not any(array[ids == 0].any() for array in jax.tree.leaves(got))


def test_a_given_lse_weighs_the_heads_and_the_attention_learns_nothing(path):
    ids = segments([30])
    indexer, teacher, cotangent = loss_case(path, ids)
    indices = selected("sparse", indexer, ids)
    sinks = np.float32([10, 0, -np.inf])
    _, lse = reference.sparse_mla(*teacher, indices, scale=0.2, sinks=sinks, return_lse=True)
    arguments = (*indexer, *teacher), (indices, ids), cotangent
    got = jax.jit(loss(jaxdsa, lse=lse, implementation=path.implementation))(*arguments)
    assert_close(got, in_float64(loss(reference, lse=np.asarray(lse)), *arguments), path.tolerance)
    chex.assert_trees_all_equal(got[1][3:], jax.tree.map(np.zeros_like, teacher))


@pytest.mark.parametrize(
    "half", [Path("xla", np.float16, 2**-9), pytest.param(KERNELS_FP16, marks=pytest.mark.gpu)]
)
def test_float16_keeps_small_cotangents(half):
    ids = segments([40])
    (query, key, weights), teacher, cotangent = loss_case(half, ids)
    # The products' gradients are then below float16's range, and the results within it.
    indexer = query * 1024, key * 1024, weights / 2**20
    check_loss(half, indexer, teacher, cotangent, selected("sparse", indexer, ids), ids)


@both_losses
def test_micro_batches_and_vmap(path, kind):
    ids = segments([20, -4], [3, 21], [-1, 9, 14])
    indexer, teacher, cotangent = loss_case(path, ids)
    indices = selected(kind, indexer, ids)
    want = check_loss(path, indexer, teacher, cotangent, indices, ids)
    rows = jax.tree.map(lambda x: x[:, None], (indexer, (*teacher, indices, ids), cotangent))
    run = loss(jaxdsa, implementation=path.implementation)
    for over_rows in jax.vmap, lambda f: functools.partial(jax.lax.map, f):
        got = jax.jit(over_rows(lambda row: run(*row)))(rows)
        assert_close(jax.tree.map(lambda x: x[:, 0], got), want, path.tolerance)


@both_losses
def test_a_shift_common_to_all_logits_changes_nothing(path, kind):
    ids = segments([30])
    indexer, teacher, cotangent = loss_case(path, ids)
    indices = selected(kind, indexer, ids)

    @jax.jit
    def run(lse):
        ours = loss(jaxdsa, lse=lse, implementation=path.implementation)
        return ours(indexer, (*teacher, indices, ids), cotangent)

    lse = np.tile(np.float32([0, 2, -1]), (1, 30, 1))
    want = in_float64(loss(reference, lse=lse), indexer, (*teacher, indices, ids), cotangent)
    for shift in 0, 1e4, 2**23:  # As with sinks that take nearly all the weight.
        assert_close(run(lse + np.float32(shift)), want, path.tolerance)


def test_totals_of_large_logs_merge_without_drift():
    target, guess = (np.round(8 * normal(seed, 5, 40)) / 8 for seed in range(2))
    want = Totals.of(target, guess).divergence
    assert_close(Totals.of(target - 1e4, guess + 1e4).divergence, want, 1e-6)
    halves = (Totals.of(target[:, x] - 1e4, guess[:, x] + 1e4) for x in np.s_[:9, 9:])
    # The halves' own logs are now rounded to 2^-10.
    assert_close(Totals.merge(*halves).divergence, want, 2**-10)


@pytest.mark.parametrize(("dense", "key_heads"), [(True, 2), (False, 3)])
def test_keys_with_heads(path, dense, key_heads):
    ids = segments([140, -3, 9], [1, 151])
    indexer, teacher, cotangent = loss_case(path, ids, heads=6, key_heads=(key_heads,))
    for x in *indexer, *teacher:
        x[ids == 0] = np.nan
    indices = None if dense else np.random.default_rng(0).integers(-1, 140, (2, 152, 7), np.int32)
    check_loss(path, indexer, teacher, cotangent, indices, ids)


def test_the_dense_loss_over_several_patches_that_divide_nothing(path, monkeypatch):
    monkeypatch.setattr(patches, "_SIDE", 128)
    ids = segments([290, -3, 8], [1, 100, 200])
    check_loss(path, *loss_case(path, ids, key_heads=(3,)), None, ids)
