import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdsa
from jaxdsa.nnx import AttentionAux, DeepSeekSparseAttentionConfig
from tests.layers.support import CONFIG, by_name, results_and_gradients, small_layer
from tests.support import assert_close, normal, primitives, segments

IDS = segments([9, -2, 19], [1, 25, -4])
X, COTANGENT = normal(0, 2, 30, 20), normal(1, 2, 30, 20)
run = jax.jit(results_and_gradients)
call = jax.jit(lambda layer, x, **arguments: layer(x, **arguments))


def layer_on(path, **options):
    return small_layer(dtype=path.dtype, implementation=path.implementation, **options)


def test_a_document_gives_what_it_gives_alone():
    y, aux = call(small_layer(), X, segment_ids=IDS)
    alone, alone_aux = call(small_layer(), X[:1, 11:])
    assert_close((y[:1, 11:], aux.indexer_loss[:1, 11:]), (alone, alone_aux.indexer_loss), 2e-5)


@pytest.mark.parametrize("stage", ["sparse", "warmup"])
def test_padding_may_hold_nan(path, stage):
    layer, padding = layer_on(path, stage=stage), IDS == 0
    y, aux, d_x, _ = got = run(layer, np.where(padding[..., None], np.nan, X), COTANGENT, IDS)
    assert_close(got, run(layer, X, COTANGENT, IDS), path.tolerance)
    assert not (y[padding].any() or d_x[padding].any() or aux.indexer_loss[padding].any())
    assert (aux.indices[padding] == -1).all()

    y, aux, *gradients = run(layer, X, COTANGENT, 0 * IDS)
    assert not any(array.any() for array in jax.tree.leaves((y, aux.indexer_loss, gradients)))


@pytest.mark.parametrize("tokens", [30, 700])
@pytest.mark.slow
def test_the_warm_up_is_dense_and_trains_only_the_indexer(path, tokens):
    x, cotangent, ids = (
        normal(0, 1, tokens, 20),
        normal(1, 1, tokens, 20),
        segments([7, tokens - 7]),
    )
    y, aux, d_x, gradients = run(layer_on(path, stage="warmup"), x, cotangent, ids)
    everything = layer_on(path, changes={"index_topk": tokens + 7})
    dense_y, dense_aux, dense_d_x, dense_gradients = run(everything, x, cotangent, ids)
    plain = run(layer_on(path, stage="dense"), x, cotangent, ids)
    want = {
        name: value * (not name.startswith("indexer")) for name, value in dense_gradients.items()
    }
    assert_close(plain, (dense_y, AttentionAux(), dense_d_x, want), path.tolerance)
    want = {name: value * name.startswith("indexer") for name, value in dense_gradients.items()}
    got = y, aux.indexer_loss, d_x, gradients
    assert_close(got, (dense_y, dense_aux.indexer_loss, dense_d_x, want), path.tolerance)


def test_the_captured_share():
    layer = small_layer(stage="warmup")
    layer.q_b_proj.kernel[...] *= 0  # All keys then have the same weight.
    seen = jaxdsa.token_coordinates(IDS).position + 1
    want = np.where(IDS != 0, np.minimum(CONFIG.index_topk / seen, 1), 0)
    assert_close(call(layer, X, segment_ids=IDS)[1].captured, want, 2e-5)


def test_a_frozen_indexer_selects_but_computes_no_loss():
    y, aux, _, gradients = run(small_layer(stage="frozen"), X, COTANGENT, IDS)
    want, want_aux = call(small_layer(), X, segment_ids=IDS)
    assert_close((y, aux), (want, AttentionAux(want_aux.indices)), 2e-5)
    assert not any(value.any() for name, value in gradients.items() if name.startswith("indexer"))


def test_shared_and_replayed_indices(path):
    owner, sharer = layer_on(path), layer_on(path, changes={"has_indexer": False})
    assert not any(name.startswith("indexer") for name in by_name(sharer))
    y, aux = call(owner, X, segment_ids=IDS)
    assert_close(
        call(sharer, X, segment_ids=IDS, indices=aux.indices), (y, AttentionAux()), path.tolerance
    )

    recorded = call(layer_on(path, seed=1), X, segment_ids=IDS)[1].indices
    assert (recorded != aux.indices).any()

    def replay(row):
        x, ids, indices = (array[None] for array in row)
        return jax.tree.map(lambda array: array[0], owner(x, segment_ids=ids, indices=indices))

    replayed, replayed_aux = jax.lax.map(replay, (X, IDS, recorded))
    np.testing.assert_array_equal(replayed_aux.indices, recorded)
    assert_close(replayed, call(sharer, X, segment_ids=IDS, indices=recorded)[0], path.tolerance)


def test_positions_turn_queries_and_keys_alike():
    positions = jaxdsa.token_coordinates(IDS).position
    y, _ = call(small_layer(), X, segment_ids=IDS)
    assert_close(call(small_layer(), X, segment_ids=IDS, positions=positions + 5)[0], y, 2e-5)
    assert (
        np.abs(call(small_layer(), X, segment_ids=IDS, positions=2 * positions)[0] - y).max() > 0.01
    )


def test_new_packings_compile_nothing(path):
    traced = jax.jit(chex.assert_max_traces(results_and_gradients, n=1))
    layer, x, random = layer_on(path), jnp.asarray(normal(0, 1, 256, 20)), np.random.default_rng(0)
    chex.clear_trace_counter()
    for documents in range(1, 21):
        ids = np.sort(random.integers(0, documents + 1, (1, 256), np.int32))
        with jax.transfer_guard_device_to_host("disallow"):
            results = traced(layer, x, x, ids)
        chex.assert_tree_all_finite(results)
    assert "callback" not in traced.lower(layer, x, x, ids).as_text()


def test_the_remat_policy_neither_selects_nor_attends_again(path):
    layers = jax.tree.map(
        lambda *each: jnp.stack(each), *(layer_on(path, seed=seed) for seed in range(2))
    )

    def gradient(wrap):
        def block(x, layer):
            y, aux = layer(x, segment_ids=IDS)
            return x + y, aux.indexer_loss.sum()

        def objective(layers):
            y, losses = jax.lax.scan(wrap(block), X, layers)
            return (y * COTANGENT).sum() + losses.sum()

        return jax.jit(jax.grad(objective))

    def work(function):
        steps = primitives(function.trace(layers).jaxpr)
        # The XLA path selects with `top_k` and takes a `log` at the end of each softmax.
        return sorted(
            step.primitive.name
            for step in steps
            if step.primitive.name in ("top_k", "log", "custom_vmap_call")
        )

    plain, kept = (
        gradient(lambda f: f),
        gradient(lambda f: jax.checkpoint(f, policy=jaxdsa.remat_policy)),
    )
    assert work(kept) == work(plain)
    assert len(work(gradient(jax.checkpoint))) > len(work(plain))
    want = by_name(plain(layers))
    assert all(value.any() for value in want.values())
    assert_close(by_name(kept(layers)), want, path.tolerance)


def test_the_latent_norms_take_their_epsilon_from_the_config():
    for changes, want in ({}, 1e-6), ({"latent_norm_eps": 1e-5}, 1e-5):
        layer = small_layer(changes=changes)
        norms = layer.q_a_layernorm, layer.kv_a_layernorm, layer.indexer.k_norm
        assert [norm.epsilon for norm in norms] == [want, want, 1e-6]


def test_presets():
    config = DeepSeekSparseAttentionConfig
    assert config.deepseek_v32().softmax_scale == pytest.approx(0.135234, abs=1e-6)
    assert config.glm_5().softmax_scale == 0.0625
    assert [layer for layer in range(12) if config.glm_5_2(layer).has_indexer] == [0, 1, 2, 6, 10]
    assert config.glm_5_2(78).has_indexer


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: small_layer()(X[..., :3]), r"\[B, T, 20\]"),
        (lambda: small_layer()(X, positions=X[..., 0]), "positions must have some integer type"),
        (lambda: small_layer(changes={"has_indexer": False})(X), "no indexer"),
        (lambda: small_layer(stage="cold"), "'sparse', 'warmup', 'frozen'"),
        (lambda: small_layer(kernel_metadata={"out_sharding": {}}), "'q_a_proj'"),
        (lambda: dataclasses.replace(CONFIG, qk_rope_head_dim=3), "must be even"),
        (lambda: dataclasses.replace(CONFIG, index_topk=0), "index_topk"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_nnx_transforms_train_it():
    layer = small_layer()
    optimizer = nnx.Optimizer(layer, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        loss, gradients = nnx.value_and_grad(lambda layer: layer(X)[1].indexer_loss.mean())(layer)
        optimizer.update(layer, gradients)
        return loss

    losses = [step(layer, optimizer) for _ in range(40)]
    assert losses[-1] < losses[0] / 2
