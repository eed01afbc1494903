"""Sizes at which 32-bit offsets overflow, or at which the kernels take many launches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsa
from jaxdsa import reference
from tests.delta_support import Case, assert_passes_close, both_kinds, both_passes, expected
from tests.dense_support import dense_attention
from tests.support import (
    KERNELS,
    assert_close,
    attention,
    attention_case,
    check_attention,
    loss,
    segments,
)

# Each takes much of the GPU's memory, so `--dist loadgroup` runs them one after another.
pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def whole_numbers(seed, shape, dtype=jnp.bfloat16):
    """From -3 to 3, made on the device without temporaries."""
    mixed = jnp.uint32(seed)
    for axis in range(len(shape)):
        mixed = (mixed + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)) * np.uint32(2654435761)
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(2246822519)
    return ((mixed >> 20).astype(jnp.int32) % 7 - 3).astype(dtype)


def best_rows(query, key, weights, first, token, topk):
    products = jnp.einsum(
        "ge,se->gs", query[0, token], key[0, first : token + 1], preferred_element_type="float32"
    )
    scores = np.asarray(weights[0, token].astype("float32") @ jax.nn.relu(products))
    return first + np.sort(np.argsort(0 - scores, kind="stable")[:topk])


@pytest.mark.parametrize("heads", [64, 128])
def test_attention_and_loss_with_queries_past_two_to_the_31(heads):
    tokens, rows, last = 29_184 * 128 // heads + 3, 300, np.s_[:, -40:]
    query, kv = whole_numbers(0, (1, tokens, heads, 576)), whole_numbers(1, (1, rows, 576))
    # The last tokens have rows of their own, so the reference needs no others.
    indices = np.random.default_rng(0).integers(0, 200, (1, tokens, 130), np.int32)
    indices[last] = 200 + indices[last] // 2
    cotangent = (
        whole_numbers(2, (1, tokens, heads, 512)),
        whole_numbers(3, (1, tokens, heads), jnp.float32),
    )

    def tail(tree):
        return jax.tree.map(lambda x: x[:, 200:] if x.shape[1] == rows else x[last], tree)

    def check(ours, theirs, *arguments):
        got = jax.jit(lambda *arguments: tail(ours(*arguments)))(*arguments)
        few = jax.tree.map(lambda x: x if x.shape[1] == rows else x[last], arguments)
        assert_close(got, tail(jax.jit(theirs)(*few)), KERNELS.tolerance)

    options, kernels = {"scale": 0.01, "value_dim": 512}, {"implementation": "mosaic_gpu"}
    check(
        attention(jaxdsa, **options, **kernels),
        attention(reference, **options),
        (query, kv, None),
        (indices,),
        cotangent,
    )
    indexer = (
        whole_numbers(4, (1, tokens, 64, 128)),
        whole_numbers(5, (1, rows, 128)),
        cotangent[1][..., :64] / 512,
    )
    check(
        loss(jaxdsa, **kernels),
        loss(reference),
        indexer,
        (query, kv, indices, None),
        cotangent[1][..., 0],
    )


@pytest.mark.parametrize("heads", [3, 96])
def test_attention_with_keys_past_two_to_the_31(heads):
    rows = 2**31 // 576 + 100
    query, kv = whole_numbers(0, (1, 5, heads, 576)), whole_numbers(1, (1, rows, 576))
    indices = np.random.default_rng(0).integers(0, 90, (1, 5, 70), np.int32)
    cotangent, options = (query[..., :512], query[..., 0]), {"scale": 0.01, "value_dim": 512}
    ours = jax.jit(attention(jaxdsa, implementation="mosaic_gpu", **options))
    results, (d_query, d_kv, _) = ours((query, kv, None), (indices + rows - 90,), cotangent)
    want = jax.jit(attention(reference, **options))(
        (query, kv[:, -90:], None), (indices,), cotangent
    )
    assert_close((results, (d_query, d_kv[:, -90:], None)), want, KERNELS.tolerance)


@pytest.mark.parametrize(("heads", "dim"), [(3, 512), (96, 576), (130, 576)])
def test_attention_to_more_rows_than_the_cache_holds(heads, dim):
    """With more blocks than SMs, so that some wait for others."""
    check_attention(KERNELS, *attention_case(KERNELS, 171, heads, 301, (dim, 512), rows=30_011))


def test_selection_in_one_long_document():
    tokens = 524_288
    inputs = (
        whole_numbers(0, (1, tokens, 32, 128)),
        whole_numbers(1, (1, tokens, 128)),
        whole_numbers(2, (1, tokens, 32)),
    )
    got = jaxdsa.indexer_topk(*inputs, topk=2048, implementation="mosaic_gpu")
    for token in 5000, 300_001, tokens - 1:
        np.testing.assert_array_equal(got[0, token], best_rows(*inputs, 0, token, 2048))


@pytest.mark.hopper
def test_fp8_queries_of_three_times_two_to_the_30_bytes():
    from jaxdsa._src.kernels.sm90.indexer.backend import TOPK

    tokens, fp8 = 3 * 2**17, jnp.float8_e4m3fn
    # From -1 to 1, so that even the short sums of the FP8 matrix units are exact.
    query, key = (
        jax.jit(lambda s=s: jnp.sign(whole_numbers(len(s), s)).astype(fp8))()
        for s in [(1, tokens, 64, 128), (1, tokens, 128)]
    )
    weights, rows = whole_numbers(2, (1, tokens, 64)), jnp.arange(tokens)[None]
    select = jax.jit(functools.partial(TOPK.select, topk=100))
    got = select(query, key, weights, None, (rows // 1024 * 1024, rows + 1), rows, None).rows
    tail = (x[:, -1024:].astype(jnp.bfloat16) for x in (query, key, weights))
    np.testing.assert_array_equal(got[0, -1], tokens - 1024 + best_rows(*tail, 0, 1023, 100))


@both_kinds
def test_the_delta_rule_past_two_to_the_31(kind):
    """The states of all chunks pass 2^31 elements. The last document is judged."""
    tokens, heads, last = 2**17 + 64, 64, 150
    shape, ids = (1, tokens, heads, 128), np.int32(np.arange(tokens)[None] >= tokens - last) + 1

    def new_case():
        query, key, value, d_out = (whole_numbers(seed, shape) for seed in range(4))
        gate = -jnp.abs(whole_numbers(4, shape[: 3 + (kind == "kda")])) / 128
        beta = jnp.abs(whole_numbers(5, shape[:3], jnp.float32)) / 4
        inputs = {"query": query, "key": key, "value": value, "log_decay": gate, "beta": beta}
        return Case(inputs, ids, (d_out, whole_numbers(6, (1, heads, 128, 128), jnp.float32)))

    def tail(tree):
        tree = jax.tree.map(lambda x: x[:, -last:] if x.shape[1] == tokens else x, tree)
        return jax.tree.map(lambda x: x[:, -2:] if x.shape[1] == heads else x[:, :, -2:], tree)

    case = jax.jit(new_case)()
    got = jax.jit(lambda case: tail(both_passes(case, implementation="mosaic_gpu")))(case)
    few = tail(case._replace(segment_ids=None))
    assert_passes_close(jax.device_get(got), expected(few), KERNELS.tolerance)


@pytest.mark.parametrize("repeatable", [False, True])
def test_causal_attention_with_queries_past_two_to_the_31(repeatable):
    tokens, last = 131_072 + 256, np.s_[:, -200:]
    query, d_out = (whole_numbers(seed, (1, tokens, 128, 128)) for seed in range(2))
    key, value = (whole_numbers(seed, (1, tokens, 2, 128)) for seed in range(2, 4))
    # The last tokens are a document of their own, so the reference needs no others.
    ids = segments([1000] * 131 + [128, 200])
    cotangent = d_out, whole_numbers(4, (1, tokens, 128), jnp.float32)
    arguments = (query, key, value, None), (ids,), cotangent

    def tail(tree):
        return jax.tree.map(lambda x: x[last], tree)

    ours = dense_attention(jaxdsa, scale=0.01, repeatable=repeatable, implementation="mosaic_gpu")
    got = jax.jit(lambda *arguments: tail(ours(*arguments)))(*arguments)
    want = jax.jit(dense_attention(reference, scale=0.01))(*tail(arguments))
    assert_close(got, want, KERNELS.tolerance)
