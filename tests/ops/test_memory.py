"""What the compiler plans, and what the backward pass keeps. Nothing here runs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdsa
from jaxdsa import ContextParallel
from tests.layers.support import (
    INDEXERS,
    results_and_gradients,
    small_indexed,
    small_layer,
    small_v4,
)
from tests.support import EXCHANGES, XLA, cpu_mesh, primitives

HEADS, DIM, TOPK = 16, 128, 1024


def operation(name, path, tokens, **placement):
    """A function and the shapes of its arguments."""

    def array(*shape, dtype=path.dtype):
        return jax.ShapeDtypeStruct((1, tokens, *shape), dtype)

    options = {"implementation": path.implementation, **placement}
    indexer, teacher = (array(4, 64), array(64), array(4)), (array(HEADS, DIM), array(DIM))
    indices, loss = (
        array(TOPK, dtype=jnp.int32),
        functools.partial(jaxdsa.indexer_loss, scale=1, **options),
    )

    def gradient(function, count):
        return jax.value_and_grad(
            lambda *arrays: function(*arrays).astype(float).sum(), range(count)
        )

    if name == "warm-up layer":
        layer = small_layer(stage="warmup", dtype=path.dtype, **options)
        return functools.partial(results_and_gradients, layer), (array(20), array(20))
    return {
        "selection": (functools.partial(jaxdsa.indexer_topk, topk=TOPK, **options), indexer),
        "attention": (
            gradient(functools.partial(jaxdsa.sparse_mla, scale=1, **options), 2),
            (*teacher, indices),
        ),
        "dense attention": (
            gradient(functools.partial(jaxdsa.causal_attention, **options), 3),
            (teacher[0], array(2, DIM), array(2, DIM)),
        ),
        "sparse loss": (gradient(loss, 3), (*indexer, *teacher, indices)),
        "dense loss": (gradient(functools.partial(loss, dense=True), 3), (*indexer, *teacher)),
    }[name]


def temporary_bytes(name, path, tokens):
    function, arrays = operation(name, path, tokens)
    return jax.jit(function).lower(*arrays).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "name",
    ["selection", "attention", "dense attention", "sparse loss", "dense loss", "warm-up layer"],
)
@pytest.mark.slow
def test_temporaries_are_linear_in_the_tokens(path, name):
    short, medium, long = (temporary_bytes(name, path, tokens) for tokens in (6400, 32_000, 64_000))
    assert long <= 11 * short
    assert long <= 2.2 * medium


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek", "v4", *INDEXERS])
def test_a_sparse_layers_largest_array_is_linear_in_very_long_rows(path, kind):
    def new(**options):
        if kind in INDEXERS:
            indexer = dataclasses.replace(INDEXERS[kind], topk=192)
            return small_indexed(kind, changes={"indexer": indexer}, **options)
        small = functools.partial(small_v4, "sparse") if kind == "v4" else small_layer
        return small(changes={"index_topk": 192}, **options)

    layer = nnx.eval_shape(lambda: new(dtype=path.dtype, implementation=path.implementation))
    x = jax.ShapeDtypeStruct((1, 2**21, 20), path.dtype)
    steps = primitives(jax.jit(results_and_gradients).trace(layer, x, x).jaxpr)
    largest = max(getattr(y.aval, "size", 0) for step in steps for y in step.outvars)
    assert largest <= 2**21 * 64 * 128  # A token's heads, as the kernels pad them.


def test_attention_never_holds_all_gathered_keys_or_logits():
    every_logit = 64_000 * HEADS * TOPK * 4
    assert temporary_bytes("attention", XLA, 64_000) < every_logit


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_attention_keeps_its_inputs_its_output_and_the_lse(exchange):
    _, (query, kv, indices) = operation("attention", XLA, 64)
    cp = ContextParallel("cp", exchange=exchange)

    def pull_back(query, kv, indices):
        return jax.vjp(
            lambda *x: jaxdsa.sparse_mla(*x, indices, scale=1, value_dim=32, cp=cp), query, kv
        )[1]

    with jax.set_mesh(cpu_mesh(cp=4)):
        kept = [x.size for x in jax.tree.leaves(jax.eval_shape(pull_back, query, kv, indices))]
    sinks, out, lse = 4 * HEADS, 64 * HEADS * 32, 64 * HEADS
    assert np.sum(kept) == query.size + kv.size + indices.size + sinks + out + lse


@pytest.mark.gpu
def test_a_scan_that_keeps_a_kernels_result_runs_it_once():
    def one_layer(x, _):
        return jnp.tanh(jaxdsa.causal_attention(x, x, x)), None

    def total(x):
        return jax.lax.scan(one_layer, x, length=3)[0].sum(dtype=jnp.float32)

    x = jax.ShapeDtypeStruct((1, 256, 2, 128), jnp.bfloat16)
    lines = jax.jit(jax.grad(total)).lower(x).compile().as_text().splitlines()
    assert sum("custom-call(" in line and "dense_attention_forward" in line for line in lines) == 1
