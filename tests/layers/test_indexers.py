"""Grouped and latent attention with an indexer, which selects rows or blocks."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdsa import ContextParallel
from jaxdsa.nnx import IndexerConfig
from tests.layers.support import (
    DENSE_CONFIGS,
    INDEXERS,
    by_name,
    check_on_ranks,
    results_and_gradients,
    small_dense,
    small_indexed,
)
from tests.support import XLA, assert_close, cpu_mesh, normal, segments

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
run = jax.jit(results_and_gradients)
IDS = segments([20, 2, -3, 7], [32])
X, COTANGENT = normal(0, 2, 32, 20), normal(1, 2, 32, 20)
_PLAIN = {"qk_norm": None, "attn_output_gate": False}


def exact_loss(layer, x, indices):
    """Each token's KL in one document, from all pairs. Without `indices` it is the dense one."""
    config, module, tokens = layer.config, layer.indexer, x.shape[1]
    size, lists, row = config.indexer.block_size, config.indexer.lists, jnp.arange(tokens)
    query, key = (
        config.rotary(part(x).reshape(1, tokens, -1, config.head_dim), row[None])[0].astype(float)
        for part in (layer.q_proj, layer.k_proj)
    )
    logits = config.softmax_scale * jnp.einsum("thd,shd->ths", query, key.repeat(2, axis=1))
    block = jnp.arange(tokens // size)
    ranked = (block < (row[:, None] + 1) // size)[:, None]
    if indices is not None:
        ranked &= (indices[0].reshape(tokens, lists, -1, 1) == block).any(axis=2)
    in_tail = (row >= (row[:, None] + 1) // size * size) & (row <= row[:, None])
    sees = (ranked.repeat(size, axis=2) | in_tail[:, None]).repeat(4 // ranked.shape[1], axis=1)
    mass = jax.nn.softmax(logits, where=sees).reshape(tokens, lists, -1, len(block), size)
    mass = jax.lax.stop_gradient(mass.sum(axis=(2, 4))) * ranked
    target = mass / jnp.maximum(mass.sum(axis=2, keepdims=True), 1e-30)

    index_query, weights = module.queries(x, None, row[None])
    offers = module.offer(x, row[None]).reshape(1, len(block), size, -1)
    products = jnp.einsum(
        "tge,s...e->tgs...", index_query[0], module.keys(offers, block[None] * size)[0]
    )
    weighted = products.max(axis=3) if lists > 1 else jax.nn.relu(products)
    weighted = weighted.astype(float)  # float16 would lose the guards against empty sums
    scores = (weighted * weights[0, ..., None]).reshape(tokens, lists, -1, len(block)).sum(axis=2)
    guess = jax.nn.log_softmax(jnp.where(ranked, scores, -1e9))
    return (jax.scipy.special.xlogy(target, target) - target * guess).sum(axis=2).mean(axis=1)


@pytest.mark.parametrize(
    ("kind", "stage"),
    [("blocks", "warmup"), slow("rows", "sparse"), slow("max", "sparse"), slow("max", "warmup")],
)
def test_the_loss_is_deepseeks_over_the_blocks(precise_path, kind, stage):
    options = {"dtype": precise_path.dtype, "implementation": precise_path.implementation}
    layer, x = small_indexed(kind, changes=_PLAIN, stage=stage, **options), X[:1, :30]
    _, aux, d_x, gradients = run(layer, x, 0 * x)

    def total(layer):
        loss = exact_loss(
            layer, x.astype(precise_path.dtype), None if stage == "warmup" else aux.indices
        )
        return loss.sum(), loss

    wanted, loss = jax.jit(jax.grad(total, has_aux=True))(layer)
    assert not np.any(d_x) and np.min(loss[-5:]) > 0
    assert_close(
        (aux.indexer_loss[0], gradients), (loss, by_name(wanted)), 10 * precise_path.tolerance
    )


@pytest.mark.parametrize("kind", [slow("blocks"), slow("latent")])
def test_selecting_everything_is_the_dense_layer(precise_path, kind):
    options = {"dtype": precise_path.dtype, "implementation": precise_path.implementation}
    changes = {"indexer": dataclasses.replace(INDEXERS[kind], topk=33)}
    sparse, warming, dense = (
        run(small_indexed(kind, changes=changes, stage=stage, **options), X, COTANGENT, IDS)
        for stage in ("sparse", "warmup", "dense")
    )
    gradients = {name: (warming if "indexer" in name else dense)[3][name] for name in dense[3]}
    want = dense[0], warming[1].indexer_loss, dense[2], gradients
    assert_close(
        (sparse[0], sparse[1].indexer_loss, *sparse[2:]), want, 10 * precise_path.tolerance
    )
    assert_close(warming[1].captured, np.float32(IDS != 0), 10 * precise_path.tolerance)
    assert not any(np.any(x) for name, x in warming[3].items() if "indexer" not in name)


@pytest.mark.parametrize(
    ("kind", "stage", "layout", "exchange"),
    [
        slow("max", "warmup", "zigzag_per_document", "streaming"),
        slow("latent", "sparse", "contiguous", "streaming"),
    ],
)
def test_blocks_that_span_ranks(precise_path, kind, stage, layout, exchange):
    new, cp = (
        functools.partial(small_indexed, kind, stage=stage),
        ContextParallel("cp", layout=layout, exchange=exchange),
    )
    check_on_ranks(precise_path, new, cp, 2, [25, 2, 7, 1], 48)


@pytest.mark.parametrize(
    ("kind", "stage", "exchange"),
    [slow("blocks", "warmup", "ring"), slow("rows", "sparse", "streaming")],
)
def test_the_loss_when_ranks_split_both_tokens_and_key_heads(kind, stage, exchange):
    """The indexer's keys go round the ring beside keys that differ along the head axis."""
    cp = ContextParallel("cp", layout="contiguous", exchange=exchange, head_axis="heads")
    want = run(small_indexed(kind, stage=stage), X, COTANGENT, IDS)
    layer = jax.device_get(small_indexed(kind, stage=stage, cp=cp))
    with jax.set_mesh(cpu_mesh(cp=2, heads=2)):
        got = jax.device_get(run(layer, X, COTANGENT, IDS))
    assert_close(got, want, XLA.tolerance)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: IndexerConfig(topk=10, block_size=4), "divide its topk of 10"),
        (lambda: IndexerConfig(topk=512, block_size=256), "at most 128"),
        (lambda: IndexerConfig(topk=4, head_dim=3), "must be even"),
        (lambda: small_indexed("rows", changes={"sliding_window": 4}), "but not both"),
        (
            lambda: dataclasses.replace(DENSE_CONFIGS["latent"], indexer=8),
            "must be a .*IndexerConfig",
        ),
        (lambda: small_dense("grouped")(X, indices=IDS[..., None]), "has no indexer: drop indices"),
        (lambda: small_indexed("max")(X, indices=IDS[..., None]), "must hold 2 equal lists"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_default_block_leaves_sixteen_to_select():
    sizes = [IndexerConfig(topk=topk).block_size for topk in (8, 64, 100, 1000, 2048, 8192)]
    assert sizes == [1, 4, 4, 8, 128, 128]
