"""Whole models with `fp8=True`. `tests/ops/test_fp8.py` judges the product itself."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdsa
from jaxdsa._src.layers.common.narrow_kernel import narrow_kernels, with_wide_kernels
from jaxdsa._src.models.fp8 import projections_in_fp8
from jaxdsa._src.models.remat import POLICIES
from jaxdsa._src.ops.fp8 import FP8
from jaxdsa._src.training.step import _COMPILER_OPTIONS
from jaxdsa.nnx import add_lora, load_model, new_model
from tests.checkpoints.narrow_sources import published
from tests.fp8_support import compiled_for_an_h100
from tests.models.configs import FAMILIES, IDS, TOKENS, WHOLE_TILES, tiny_model, write_config
from tests.models.test_remat import abstract_llama, at_level, kept_by_three_layers, run
from tests.ops.test_fp8 import skip_without_fp8
from tests.support import assert_close, cpu_mesh, primitives

SMALL = {"num_hidden_layers": 2, "attention_bias": True}


def adapted_llama(folder, **options):
    """Its matrices learn too, so that one program has all three products and the adapters'."""
    model = tiny_model(folder, "llama", SMALL, **options)
    model = nnx.eval_shape(lambda model: add_lora(model, 2, rngs=nnx.Rngs(0)) or model, model)
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: np.float32(0.15 * random.standard_normal(x.shape)), model)


def errors(got, want):
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return [np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]


def test_gradients_are_near_and_documents_are_independent(tmp_path):
    model = adapted_llama(tmp_path, fp8=True)
    log_probs, gradients = at_level(model, True)
    is_first = (IDS[0, 0] == IDS) & (np.arange(len(IDS)) == 0)[:, None]
    beside_others, _ = at_level(model, True, np.where(is_first, TOKENS, 3))
    np.testing.assert_array_equal(beside_others[is_first], log_probs[is_first])

    model.fp8 = False
    found = errors(gradients, at_level(model, True)[1])
    assert np.median(found) > 0.02 and max(found) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "remat",
    [
        pytest.param(x, marks=() if x in (False, "elementwise") else pytest.mark.exhaustive)
        for x in (False, *POLICIES)
        if x is not True
    ],
)
def test_every_level_gives_the_same(tmp_path, remat):
    model = adapted_llama(tmp_path, fp8=True)
    assert_close(at_level(model, remat), at_level(model, True), 1e-4)


@pytest.mark.slow
def test_a_mesh_gives_what_one_device_does(tmp_path):
    want = at_level(adapted_llama(tmp_path, fp8=True), True)
    with jax.set_mesh(cpu_mesh(data=2, cp=2)):
        cp = jaxdsa.ContextParallel("cp", batch_axis="data")
        model = adapted_llama(tmp_path, cp=cp, fsdp_axis=("data", "cp"), fp8=True)
        log_probs, gradients = at_level(model, "elementwise", *jaxdsa.to_layout((TOKENS, IDS), 2))
    # Each device has its own scale for a matrix's gradient, so other small terms underflow.
    assert_close((jaxdsa.from_layout(np.asarray(log_probs), 2), gradients), want, 1e-3)


@pytest.mark.exhaustive
def test_split_heads_are_as_near_to_float32(tmp_path):
    """Each device scales its own part of a row, so it rounds otherwise than one device would."""
    _, want = at_level(adapted_llama(tmp_path), True)
    with jax.set_mesh(cpu_mesh(explicit=True, cp=2, heads=2)):
        cp = jaxdsa.ContextParallel("cp", head_axis="heads")
        model = adapted_llama(tmp_path, cp=cp, fp8=True)
        _, gradients = at_level(model, "elementwise", *jaxdsa.to_layout((TOKENS, IDS), 2))
    found = errors(jax.device_get(gradients), want)
    assert np.median(found) > 0.02 and max(found) < 0.2


def test_a_shared_input_is_kept_once_and_a_level_keeps_only_scales_more(tmp_path):
    model = abstract_llama(tmp_path, dtype="bfloat16", fp8=True)
    rounded = [x.shape[4] for x in kept_by_three_layers(model, False) if x.dtype == FP8]
    assert sorted(rounded) == [24, 24, 24, 56]

    def width(fp8):
        model.fp8 = fp8
        return sum(math.prod(x.shape[4:]) for x in kept_by_three_layers(model, "elementwise"))

    assert width(True) == width(False) + 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_products_in_fp8(tmp_path, family):
    source = write_config(tmp_path, family)
    model = nnx.eval_shape(lambda: new_model(source, rngs=nnx.Rngs(0), fp8=True))
    model.remat = "elementwise"
    steps = primitives(run.trace(model, TOKENS, IDS).jaxpr)
    assert any(x.primitive.name == "dot_general" and x.invars[0].aval.dtype == FP8 for x in steps)


@pytest.mark.parametrize(
    ("family", "changes", "wanted"),
    [
        ("deepseek_v32", {}, "q_a q_b kv_a_with_mqa o gate up down"),
        ("deepseek_v4", {}, "q_a q_b kv o_b gate up down"),
        ("qwen3_next", {"hidden_size": 40}, "q k v z o gate up down"),
    ],
)
def test_routers_indexers_and_small_projections_are_left_out(tmp_path, family, changes, wanted):
    source = write_config(tmp_path, family, **changes)
    model = nnx.eval_shape(lambda: new_model(source, rngs=nnx.Rngs(0)))
    names = {x for stack in model.stacks for b in stack.blocks for x in projections_in_fp8(b)}
    assert {x.rpartition(".")[2].replace("_proj", "") for x in names} == set(wanted.split())
    assert all(x.count(".") == 1 or "experts." in x for x in names)


def test_decoding_does_not_round(tmp_path):
    model = abstract_llama(tmp_path, fp8=True)
    step = jax.make_jaxpr(lambda model: model.extend(TOKENS, model.init_cache(len(TOKENS), 64))[0])
    assert "f8" not in str(step(model))


def test_float16_is_refused(tmp_path):
    with pytest.raises(ValueError, match="fp8=True does not go with float16"):
        abstract_llama(tmp_path, dtype=jnp.float16, fp8=True)


@pytest.mark.slow
def test_narrow_weights_give_what_their_wide_twins_do(tmp_path):
    source = published(tmp_path, "qwen3", "fp8")
    narrow = load_model(source, quantize="published", fp8=True)
    assert narrow_kernels(narrow)
    add_lora(narrow, 2, rngs=nnx.Rngs(0))

    @jax.jit
    def gradients(model):
        def loss(model):
            return model.log_probs(TOKENS, segment_ids=IDS)[0].sum()

        return nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)

    assert_close(gradients(narrow), gradients(with_wide_kernels(narrow)), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_kernels_and_matrix_units_stay_near_float32(tmp_path, family):
    skip_without_fp8()

    def gradients(**options):
        model = tiny_model(tmp_path, family, WHOLE_TILES, **options)
        model = jax.tree.map(lambda x: 0.2 * x if x.ndim > 2 else x, model)
        model.remat = "elementwise"
        return run(model, TOKENS, IDS, routes=routes)

    routes = None
    _, aux, wanted = gradients(dtype="float32", implementation="xla")
    routes = aux.routes
    assert max(errors(gradients(dtype="bfloat16", fp8=True)[2], wanted)) < 0.3


@pytest.mark.assembled
def test_the_compiler_gives_each_product_to_cublas_and_transposes_no_stack(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 3, "head_dim": 64}
    source = write_config(tmp_path, "llama", **sizes)

    def new():
        options = {"dtype": "bfloat16", "param_dtype": "bfloat16", "implementation": "xla"}
        model = new_model(source, rngs=nnx.Rngs(0), fp8=True, **options)
        add_lora(model, 16, rngs=nnx.Rngs(0))
        model.remat = "elementwise"
        return model

    passes = jax.grad(lambda model, tokens: model.log_probs(tokens)[0].sum())
    arguments = nnx.eval_shape(new), np.zeros((1, 64), np.int32)
    text = compiled_for_an_h100(passes, _COMPILER_OPTIONS, *arguments)
    products = [line for line in text.splitlines() if '"__cublas$lt$matmul$f8"' in line]
    assert len(products) == 3 * 7
    assert sum('"beta":1' in line for line in products) == 2 * 7  # These add an adapter's term.
    stacks = re.findall(r"bf16\[(?:1,)?3,(?:256,384|384,256)\]\{([\d,]+)\}", text)
    assert set(stacks) <= {"2,1,0", "3,2,1,0"} and "bf16[384,3,256]" not in text
