import dataclasses
import functools
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdsa
from jaxdsa import ContextParallel
from jaxdsa._src.layers.kinds import new_layer
from jaxdsa._src.models.families import family_and_fields
from jaxdsa.nnx import GatedDeltaNet, GatedDeltaNetConfig, KimiDeltaAttentionConfig, load_layer
from tests.delta_support import both_kinds
from tests.layers.support import (
    DELTA_CONFIGS,
    check_on_ranks,
    packed,
    results_and_gradients,
    small_delta,
)
from tests.support import DATA, XLA, assert_close, cpu_mesh, golden, normal, primitives, segments

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
run = jax.jit(results_and_gradients)


@pytest.mark.parametrize(
    "case",
    ["gdn_layer_qwen3_next", "gdn_layer_qwen3_5", "kda_layer_kimi_linear", "kda_layer_glm5_next"],
)
def test_outside_values(precise_path, case):
    path, data = precise_path, golden(case)
    layer = load_layer(DATA / case, dtype=path.dtype, implementation=path.implementation)
    for kind, lengths in ("", [112]), ("packed.", np.diff(data["cu_seqlens"])):
        y, aux, d_x, gradients = run(layer, data["x"], data["dy"], segments(lengths))
        want = {}
        family, _ = family_and_fields(json.loads((DATA / case / "config.json").read_text()))
        for stored in family.attention_tensors(layer.config, gradients):
            tensor = data[f"{kind}grad.{stored.names[0]}"]
            want |= {name: stored.part(name, tensor, gradients) for name in stored.parameters}
        assert_close(
            (y, d_x, gradients), (data[kind + "y"], data[kind + "dx"], want), path.tolerance
        )
        assert aux == (None, None, None)


@both_kinds
def test_each_document_is_alone_and_padding_may_hold_nan(precise_path, kind):
    """The last two documents share an id, and one token of padding is all that parts them."""
    layer = small_delta(kind, dtype=precise_path.dtype, implementation=precise_path.implementation)
    numbers = segments([1, 63, 65, 2, -1, 4, -2])
    alone = np.int32(numbers == np.int32([1, 2, 3, 4, 6])[:, None])
    ids = np.concatenate([np.minimum(numbers, 4), alone])
    x, cotangent = (normal(seed, 1, ids.shape[1], 20) for seed in (0, 1))
    y, _, d_x, gradients = run(layer, np.where(ids[..., None], x, np.nan), cotangent, ids)
    assert_close((y[0], d_x[0]), (y[1:].sum(axis=0), d_x[1:].sum(axis=0)), precise_path.tolerance)
    assert not y[ids == 0].any() and not d_x[ids == 0].any()
    chex.assert_tree_all_finite(gradients)


@pytest.mark.parametrize(
    ("kind", "ranks", "layout", "lengths", "tokens"),
    [
        ("gdn", 2, "zigzag", [7, 2, 7], 16),
        slow("kda", 8, "zigzag", [16, 7, 2, 7], 16),  # A halo comes from three other ranks.
        slow("gdn", 3, "contiguous", [1, 2, 7, 22, 45, 3], 48),
        slow("kda", 4, "zigzag_per_document", [1, 2, 7, 22, 45, 3], 48),
    ],
)
def test_every_rank_equals_one_device(precise_path, kind, ranks, layout, lengths, tokens):
    cp = ContextParallel("cp", layout=layout)
    check_on_ranks(precise_path, functools.partial(small_delta, kind), cp, ranks, lengths, tokens)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "explicit"), [("gdn", True), ("kda", False)])
def test_data_head_and_context_axes(kind, explicit):
    cp = ContextParallel("cp", layout="zigzag_per_document", batch_axis="data", head_axis="heads")
    arrays, offsets = packed([30, 3, 41], 48, 2, cp.layout)
    layout = {"num_shards": 2, "layout": cp.layout, "document_offsets": offsets}
    with jax.set_mesh(cpu_mesh(explicit, data=2, heads=2, cp=2)):
        stored = jax.device_put(jaxdsa.to_layout(arrays, **layout), jax.P("data", "cp"))
        layer = small_delta(kind, cp=cp)
        *tokens, gradients = jax.device_get(run(layer, *stored, document_offsets=offsets))
    got = *jaxdsa.from_layout(tokens, **layout), gradients
    assert_close(got, run(small_delta(kind), *arrays), XLA.tolerance)


def test_only_halos_of_the_input_and_summaries_travel():
    x = jax.ShapeDtypeStruct((1, 4096, 20), "float32")
    with jax.set_mesh(cpu_mesh(cp=4)):
        layer = small_delta("kda", cp=ContextParallel("cp"))
        steps = list(primitives(jax.make_jaxpr(results_and_gradients)(layer, x, x)))
    halos = {step.invars[0].aval.shape for step in steps if step.primitive.name == "ppermute"}
    assert halos == {(1, 6, 20), (1, 6)}  # Three tokens for each of two pieces.
    assert sum(step.primitive.name == "all_gather" for step in steps) == 2


@both_kinds
def test_nothing_wide_is_kept_in_float32(kind):
    layer, x = small_delta(kind, dtype=jnp.bfloat16), jnp.ones((1, 500, 20), jnp.bfloat16)
    kept = jax.eval_shape(lambda *x: jax.vjp(lambda layer, x: layer(x)[0], *x)[1], layer, x)
    assert max(x.size for x in jax.tree.leaves(kept) if x.dtype == "float32") <= 500 * 4


def test_a_convolution_of_one_token():
    layer = small_delta("gdn", changes={"linear_conv_kernel_dim": 1}, cp=ContextParallel("cp"))
    with jax.set_mesh(cpu_mesh(cp=2)):
        assert jax.eval_shape(layer, np.ones((1, 8, 20)))[0].shape == (1, 8, 20)


def test_the_published_sizes():
    def count(config):
        layer = nnx.eval_shape(lambda: new_layer(config, rngs=nnx.Rngs(0)))
        return sum(x.size for x in jax.tree.leaves(layer))

    projections, taps = 2048 * (12_288 + 64 + 4096), 8192 * 4
    assert count(GatedDeltaNetConfig.qwen3_next()) == projections + taps + 2 * 32 + 128
    projections, taps = 2304 * (4 * 4096 + 2 * 128 + 32) + 2 * 128 * 4096, 3 * 4096 * 4
    assert count(KimiDeltaAttentionConfig.kimi_linear()) == projections + taps + 32 + 4096 + 128


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gdn", {"linear_num_key_heads": 3}, "must divide the 4 value heads, got 3"),
        ("gdn", {"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim must be a Python integer"),
        ("kda", {"gate_lower_bound": -6.0}, "gate_lower_bound must be None, or"),
    ],
)
def test_bad_sizes(kind, changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(DELTA_CONFIGS[kind], **changes)


def test_another_layers_config_and_too_few_key_heads():
    with pytest.raises(ValueError, match="config must be a GatedDeltaNetConfig"):
        GatedDeltaNet(DELTA_CONFIGS["kda"], rngs=nnx.Rngs(0))
    layer = small_delta("gdn", cp=ContextParallel("cp", head_axis="heads"))
    with jax.set_mesh(cpu_mesh(cp=2, heads=4)), pytest.raises(ValueError, match="2 key heads"):
        layer(np.ones((1, 8, 20)))
