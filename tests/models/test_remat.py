import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdsa
from jaxdsa._src.layers.common.parts import Parts
from jaxdsa._src.layers.common.streams import StreamsConfig
from jaxdsa._src.models.remat import POLICIES
from jaxdsa.nnx import add_lora, new_model
from tests.models.configs import IDS, TOKENS, results_and_gradients, tiny_model, write_config
from tests.support import assert_close, cpu_mesh, exhaustive, primitives

run = jax.jit(results_and_gradients)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def at_level(model, remat, tokens=TOKENS, ids=IDS):
    model.remat = remat
    log_probs, _, gradients = run(model, tokens, ids)
    return log_probs, jax.tree.leaves(gradients)


def abstract_llama(folder, adapted=False, **options):
    source = write_config(folder, "llama", num_hidden_layers=3, intermediate_size=56)

    def new():
        model = new_model(source, rngs=nnx.Rngs(0), **options)
        if adapted:
            add_lora(model, 5, rngs=nnx.Rngs(0))
        return model

    return nnx.eval_shape(new)


def kept_by_three_layers(model, remat):
    """The arrays that the backward pass keeps for each layer and token."""
    model.remat = remat

    def pull_back(model):
        return jax.vjp(lambda model: model.log_probs(TOKENS, segment_ids=IDS)[0], model)[1]

    kept = jax.tree.leaves(jax.eval_shape(pull_back, model))
    return [x for x in kept if x.shape[:4] == (1, 3, *IDS.shape)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "levels"),
    [
        ("llama", [False, *POLICIES]),
        exhaustive("qwen3_next", ["elementwise"]),
        exhaustive("gemma3_text", ["elementwise", "mlp"]),
        ("deepseek_v32", ["elementwise"]),
    ],
)
def test_every_level_gives_the_same_results_and_gradients(tmp_path, family, levels):
    model = tiny_model(tmp_path, family)
    if family == "llama":
        add_lora(model, 2, rngs=nnx.Rngs(0))
        random = np.random.default_rng(0)
        model = jax.tree.map(lambda x: np.float32(0.3 * random.standard_normal(x.shape)), model)
    want = at_level(model, True)
    for remat in levels:
        assert_close(at_level(model, remat), want, 1e-4)


@pytest.mark.slow
def test_offloading_stacks_nothing_in_two_loops_at_once(tmp_path):
    """XLA's GPU compiler fails on that."""
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    changes = {"num_hidden_layers": 6, "layer_types": kinds}
    model = tiny_model(
        tmp_path, "qwen3", changes | {"use_sliding_window": True, "sliding_window": 5}
    )
    assert [(x.run.repeats, x.run.period[0][1]) for x in model.stacks] == [(2, 2)]
    want = at_level(model, True)
    assert_close(at_level(model, "offload"), want, 1e-4)
    made = [
        y.aval for step in primitives(run.trace(model, TOKENS, IDS).jaxpr) for y in step.outvars
    ]
    states = {x.shape[:-3] for x in made if getattr(x, "shape", ())[-3:] == (*IDS.shape, 24)}
    assert (2,) in states and (2, 2) not in states


@pytest.mark.slow
def test_kept_products_on_a_mesh_equal_one_device(tmp_path):
    want = at_level(tiny_model(tmp_path, "llama"), True)
    with jax.set_mesh(cpu_mesh(data=2, cp=2)):
        cp = jaxdsa.ContextParallel("cp", batch_axis="data")
        model = tiny_model(tmp_path, "llama", cp=cp, fsdp_axis=("data", "cp"))
        log_probs, gradients = at_level(model, "elementwise", *jaxdsa.to_layout((TOKENS, IDS), 2))
    assert_close((jaxdsa.from_layout(np.asarray(log_probs), 2), gradients), want, 1e-4)


@pytest.mark.slow
def test_matrices_that_are_cast_once_get_the_same_gradients(tmp_path):
    model = tiny_model(tmp_path, "llama", dtype="float16")
    got, want = at_level(model, "elementwise"), at_level(model, True)
    assert all(x.dtype == jnp.float32 for x in (*got[1], *jax.tree.leaves(model)))
    assert_close(got, want, 1e-2)


@pytest.mark.parametrize("adapted", [False, slow(True)])
def test_a_level_keeps_each_product_once_and_nothing_else(tmp_path, adapted):
    model = abstract_llama(tmp_path, adapted, dtype="bfloat16")
    attention, narrow = model.config.blocks[0].attention, 5 if adapted else 0

    def width(remat):
        return sum(math.prod(x.shape[4:]) for x in kept_by_three_layers(model, remat))

    heads = attention.num_attention_heads + 2 * attention.num_key_value_heads
    without_adapters = model.config.hidden_size + attention.num_attention_heads * (
        attention.head_dim + 1
    )
    blocks, mlp, elementwise = map(width, (True, "mlp", "elementwise"))
    assert blocks == without_adapters + 7 * narrow
    assert mlp - blocks == heads * attention.head_dim + model.config.hidden_size
    assert elementwise - mlp == 2 * 56


def test_offloading_keeps_the_inputs_on_the_host_and_nothing_else(tmp_path):
    model = abstract_llama(tmp_path)
    model.remat = "offload"
    traced = run.trace(model, TOKENS, IDS)
    made = [y.aval for step in traced.jaxpr.eqns for y in step.outvars]
    kept = [x for x in made if x.shape[:4] == (1, 3, *IDS.shape)]
    assert [x.memory_space for x in kept] == [jax.memory.Space.Host]


def test_a_scan_keeps_residual_streams_once_under_cp():
    config = StreamsConfig(
        hidden_size=64, hc_mult=4, hc_sinkhorn_iters=2, hc_eps=1e-6, rms_norm_eps=1e-6
    )
    connection = config.new(Parts(jnp.bfloat16, jnp.float32, nnx.Rngs(0), {}, 1e-6))
    streams = jax.ShapeDtypeStruct((1, 16, 4, 64), jnp.bfloat16)

    def layer(streams, _):
        x, write = connection.read(streams, jaxdsa.ContextParallel("cp"), None)
        return write(x), None

    def pull_back(streams):
        return jax.vjp(lambda x: jax.lax.scan(layer, x, length=3)[0], streams)[1]

    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("cp",))):
        kept = jax.tree.leaves(jax.eval_shape(pull_back, streams))
    assert [x.shape for x in kept].count((3, *streams.shape)) == 1


def test_without_remat_no_state_is_kept_in_float32(tmp_path):
    model = abstract_llama(tmp_path, dtype="bfloat16")
    kept = kept_by_three_layers(model, False)
    wide = [x for x in kept if x.shape[4:] in ((model.config.hidden_size,), (56,))]
    assert wide and all(x.dtype.itemsize <= 2 for x in wide)


def test_a_kept_product_stands_behind_a_barrier(tmp_path):
    """XLA's GPU compiler would else run it twice."""
    model = abstract_llama(tmp_path)
    model.remat = "elementwise"
    steps = list(primitives(jax.make_jaxpr(lambda model: model(TOKENS)[0])(model)))
    maker = {y: step.primitive.name for step in steps for y in step.outvars}
    named = [step for step in steps if step.params.get("name") == "jaxdsa_product"]
    assert [maker[step.invars[0]] for step in named] == ["optimization_barrier"] * 6
