import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdsa
from jaxdsa import ContextParallel
from jaxdsa._src.layers.feed_forward import mlp
from jaxdsa.nnx import add_lora, load_model, new_model, save_model
from tests.models.configs import (
    FAMILIES,
    IDS,
    TOKENS,
    results_and_gradients,
    tiny_model,
    write_config,
)
from tests.support import assert_close, cpu_mesh, exhaustive, primitives

run = jax.jit(results_and_gradients, static_argnames="with_indexers")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def abstract(folder, family, changes=None, **options):
    source = write_config(folder, family, **changes or {})
    return nnx.eval_shape(lambda: new_model(source, rngs=nnx.Rngs(0), **options))


def test_log_probs_and_their_gradients_are_those_of_the_logits(tmp_path):
    model = tiny_model(tmp_path, "llama")
    counted = np.pad((IDS[:, 1:] == IDS[:, :-1]) & (IDS[:, 1:] != 0), ((0, 0), (0, 1)))

    def from_logits(model):
        logits, _ = model(TOKENS, segment_ids=IDS)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, np.roll(TOKENS, -1, 1))
        return (losses * counted).sum(), -losses * counted

    want = jax.jit(jax.grad(from_logits, has_aux=True))(model)
    log_probs, _, gradients = run(model, np.where(IDS, TOKENS, -100), IDS)
    assert_close((gradients, log_probs), want, 2e-5)
    assert [x.shape for x in jax.tree.leaves(model)].count((37, 24)) == 1  # They are tied.


@pytest.mark.parametrize("where", [None, np.ones((1, 32_768), bool)], ids=["all", "where"])
def test_log_probs_never_hold_all_logits(tmp_path, where):
    model = abstract(tmp_path, "llama", {"vocab_size": 248_320})
    tokens = jax.ShapeDtypeStruct((1, 32_768), jnp.int32)
    steps = primitives(run.trace(model, tokens, tokens, where=where).jaxpr)
    assert max(x.aval.size for step in steps for x in step.outvars) < 1.01 * 2**29


def test_the_program_does_not_grow_with_depth(tmp_path):
    def steps(layers):
        changes = {"num_hidden_layers": layers, "layer_types": None}
        traced = run.trace(abstract(tmp_path, "qwen3_next", changes), TOKENS, IDS)
        return len(list(primitives(traced.jaxpr)))

    assert steps(8) == steps(48)


def test_recomputation_keeps_routes_and_selections(tmp_path):
    def choices(remat):
        model = abstract(tmp_path, "deepseek_v32")
        model.remat = remat
        names = [step.primitive.name for step in primitives(run.trace(model, TOKENS, IDS).jaxpr)]
        return names.count("top_k"), names.count("dot_general")

    kept, blocks, everything = map(choices, (False, True, "all"))
    assert kept[0] == blocks[0] == everything[0] and kept[1] < blocks[1] < everything[1]


def test_long_rows_pass_the_mlp_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(mlp, "_MOST_HIDDEN_ENTRIES", 130)
    stacked = tiny_model(tmp_path, "llama", {"intermediate_size": 13}).stacks[0].blocks[0].mlp
    layer = jax.tree.map(lambda x: x[0], stacked)
    x = np.random.default_rng(0).standard_normal((*IDS.shape, 24), np.float32)

    def passes(call):
        return jax.jit(jax.value_and_grad(lambda *both: jnp.sin(call(*both)).sum(), (0, 1)))

    pieces = passes(lambda layer, x: layer(x, np.ones_like(IDS), None))
    shapes = {
        y.aval.shape for step in primitives(pieces.trace(layer, x).jaxpr) for y in step.outvars
    }
    assert {shape for shape in shapes if shape[-1:] == (13,) and 24 not in shape[-2:]} == {(10, 13)}
    assert_close(pieces(layer, x), passes(mlp.Mlp._apply)(layer, x), 2e-5)


def test_statistics_leave_padding_out_and_choices_replay(tmp_path):
    model = tiny_model(tmp_path, "glm_moe_dsa")
    forward = jax.jit(lambda model, **given: model.log_probs(TOKENS, segment_ids=IDS, **given))
    _, aux = jax.device_get(forward(model))
    assert aux.indices.shape == (2, *IDS.shape, 4) and aux.routes.shape == (4, *IDS.shape, 3)
    assert (aux.routes[:, IDS == 0] == -1).all()
    for routes, counts in zip(aux.routes, aux.expert_counts, strict=True):
        np.testing.assert_array_equal(np.bincount(routes[IDS != 0].ravel(), minlength=8), counts)

    other = jax.tree.map(lambda x: np.flip(x, -1).copy(), model)
    assert (forward(other)[1].routes != aux.routes).any()
    _, replayed = forward(other, indices=aux.indices, routes=aux.routes)
    np.testing.assert_array_equal(replayed.routes, aux.routes)
    np.testing.assert_array_equal(replayed.indices, aux.indices)


def test_even_scores_have_a_balance_loss_of_one(tmp_path):
    model = tiny_model(tmp_path, "qwen3_moe")
    model.stacks[1].blocks[0].mlp.gate.kernel.set_value(np.zeros((1, 24, 4), np.float32))
    loss = jax.jit(lambda model: model(TOKENS, segment_ids=IDS)[1].balance_loss)(model)
    np.testing.assert_allclose(loss, [1], rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "explicit", "expert_axis", "head_axis"),
    [
        ("qwen3_moe", True, "cp", None),
        exhaustive("qwen3_5_moe_text", False, "data", "model"),
        slow("glm_moe_dsa", True, "model", "model"),
        exhaustive("deepseek_v4", False, "cp", None),
        exhaustive("kimi_linear", False, "cp", None),
        exhaustive("qwen3_next", True, "cp", None),
        exhaustive("deepseek_v3", False, "data", None),
        exhaustive("deepseek_v32", False, "cp", "model"),
        exhaustive("glm5_next_text", True, "cp", None),
        exhaustive("hy_v4", False, "data", "model"),
        exhaustive("qwen4_text", True, None, None),
        exhaustive("minimax_m3_vl_text", True, "cp", "model"),
        slow("llama", True, None, "model"),
        exhaustive("qwen3", False, None, None),
        exhaustive("qwen3_5_text", False, None, None),
    ],
)
def test_a_sharded_model_equals_one_device(tmp_path, family, explicit, expert_axis, head_axis):
    alone = tiny_model(tmp_path, family)
    save_model(alone, tmp_path / "whole")
    cp = ContextParallel("cp", batch_axis="data", head_axis=head_axis, expert_axis=expert_axis)
    with jax.set_mesh(cpu_mesh(explicit, data=2, cp=2, model=2)):
        model = load_model(tmp_path / "whole", cp=cp, fsdp_axis=("data", "cp"))
        stored = jax.device_put(jaxdsa.to_layout((TOKENS, IDS), 2), jax.P("data", "cp"))
        log_probs, aux, gradients = run(model, *stored)
        save_model(model, tmp_path / "again")
    want = run(alone, TOKENS, IDS)
    got = (
        jaxdsa.from_layout(np.asarray(log_probs), 2),
        aux.expert_counts,
        jax.tree.leaves(gradients),
    )
    assert_close(got, (want[0], want[1].expert_counts, jax.tree.leaves(want[2])), 1e-4)
    for tree in model, gradients:
        last = tree.stacks[-1].blocks[-1].mlp
        kernel = (last.experts if expert_axis else last).down_proj.kernel[...]
        shard = kernel.addressable_shards[0].data
        assert (1 + bool(expert_axis)) * shard.shape[1] == kernel.shape[1]
        assert 4 * shard.size <= kernel.size
    assert_close(*(jax.tree.leaves(x) for x in (load_model(tmp_path / "again"), alone)), 0)


@pytest.mark.slow
def test_the_worst_routing_over_four_ranks_drops_nothing(tmp_path):
    """Every choice is for the first rank's experts, which is more than its usual room."""
    changes = {"num_experts": 8, "mlp_only_layers": [], "num_hidden_layers": 1}
    tokens, ids = np.resize(TOKENS, (1, 1024)), np.ones((1, 1024), np.int32)
    routes = np.resize(np.int32([0, 1]), (1, 1, 1024, 2))

    def adapted(**options):
        model = tiny_model(tmp_path, "qwen3_moe", changes, **options)
        add_lora(model, 2, rngs=nnx.Rngs(0), targets=r"mlp\.experts\.\w+")
        return jax.tree.map(lambda x: np.asarray(x) + np.float32(0.05), model)

    want = run(adapted(), tokens, ids, routes=routes)
    with jax.set_mesh(cpu_mesh(cp=4)):
        cp = ContextParallel("cp", layout="contiguous", expert_axis="cp")
        got = run(adapted(cp=cp), tokens, ids, routes=routes)
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 1e-4)


@pytest.mark.slow
def test_adapters_on_every_projection_start_idle_and_merge(tmp_path):
    model = tiny_model(tmp_path, "deepseek_v3", param_dtype=jnp.bfloat16)
    forward = jax.jit(lambda model: model(TOKENS, segment_ids=IDS)[0])
    before = forward(model)
    add_lora(model, 2, rngs=nnx.Rngs(0), targets=".*")
    assert_close(forward(model), before, 2e-5)
    nnx.update(model, jax.tree.map(lambda x: np.asarray(x) + 0.1, nnx.state(model, nnx.LoRAParam)))
    save_model(model, tmp_path / "merged", dtype=jnp.float32)
    assert np.abs(forward(model) - before).max() > 0.1
    assert_close(forward(load_model(tmp_path / "merged")), forward(model), 1e-4)
    with pytest.raises(ValueError, match="has adapters already"):
        add_lora(model, 2, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": TOKENS + 9}, "tokens must be from 0 to 36"),
        ({"tokens": np.float32(TOKENS)}, "tokens must have some integer type"),
        ({"routes": np.zeros((2, *IDS.shape, 2), int)}, re.escape("begins (1, 2, 24)")),
    ],
)
def test_bad_input(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(tmp_path, "qwen3_moe")(**{"tokens": TOKENS} | arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_are_as_accurate_as_the_xla_path(tmp_path, family):
    ways = ("float32", "xla"), ("bfloat16", "mosaic_gpu"), ("bfloat16", "xla")
    exact, *rounded = (tiny_model(tmp_path, family, dtype=x, implementation=y) for x, y in ways)
    ids, squares = np.tile(IDS, (1, 40)), 0
    # Some gradients are one number, whose error on one batch is an accident.
    for tokens in np.random.default_rng(0).integers(0, 37, (32, *ids.shape)):
        _, aux, want = run(exact, tokens, ids)
        found = [run(x, tokens, ids, indices=aux.indices, routes=aux.routes)[2] for x in rounded]
        by_tensor = zip(*jax.device_get([jax.tree.leaves(x) for x in (want, *found)]), strict=True)
        squares += np.array([[np.square(x - y).sum() for x in xs] for y, *xs in by_tensor])
    names = (jax.tree_util.keystr(name) for name, _ in jax.tree.leaves_with_path(want))
    errors = dict(zip(names, np.sqrt(squares), strict=True))
    assert not {name: x for name, x in errors.items() if not x[0] <= 2 * x[1]}
