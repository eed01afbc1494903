"""Lowering for eight H100s needs neither a GPU nor CUDA, and finds errors of layout and typing."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxdsa
from jaxdsa import ContextParallel
from jaxdsa._src.layers.common.parts import Parts
from jaxdsa._src.layers.common.streams import StreamsConfig
from jaxdsa._src.layers.kinds import new_layer
from jaxdsa.nnx import (
    CompressedSparseAttention,
    CompressedSparseAttentionConfig,
    DeepSeekSparseAttention,
    DeepSeekSparseAttentionConfig,
    GatedDeltaNetConfig,
    GroupedQueryAttentionConfig,
    KimiDeltaAttentionConfig,
    MultiHeadLatentAttentionConfig,
    add_lora,
)
from tests.layers.support import (
    INDEXERS,
    results_and_gradients,
    small_dense,
    small_indexed,
    small_v4,
)
from tests.models import configs
from tests.support import KERNELS, as_if_on, exhaustive, loss, loss_case, needs_new_jax, segments

V32, GLM = DeepSeekSparseAttentionConfig.deepseek_v32(), DeepSeekSparseAttentionConfig.glm_5()
NAMES = {
    *("sparse_attention_forward", "sparse_attention_backward"),
    *("indexer_scores", "indexer_select", "indexer_loss_terms", "indexer_loss_gradients"),
}
SPLIT_BACKWARD = {"sparse_attention_p_ds", "sparse_attention_dq_dkv"}
SELECTING = {"indexer_scores", "indexer_select"}
DENSE = {"dense_attention_forward", "dense_attention_dq", "dense_attention_dkv"}
DENSE_LOSS = {"indexer_loss_head_sums", "indexer_loss_relu_gradients"}
TARGETS = {"indexer_loss_head_sums", "sparse_attention_targets"}


def kernels_in(traced):
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return {
        name for name in NAMES | SPLIT_BACKWARD | DENSE | DENSE_LOSS | TARGETS if name in text
    }, text


@needs_new_jax
@pytest.mark.parametrize(
    ("config", "exchange", "stage", "dtype"),
    [
        (V32, "ring", "sparse", jnp.bfloat16),
        (CompressedSparseAttentionConfig.v4_flash(2), "ring", "sparse", jnp.bfloat16),
        exhaustive(CompressedSparseAttentionConfig.v4_pro(2), "streaming", "warmup", jnp.bfloat16),
        (GLM, "streaming", "warmup", jnp.float16),
        (
            dataclasses.replace(V32, index_fp8=True, index_topk=777),
            "all_gather",
            "sparse",
            jnp.bfloat16,
        ),
    ],
)
def test_a_published_layer_lowers_to_every_kernel(config, exchange, stage, dtype):
    cp = ContextParallel("cp", exchange=exchange, head_axis="heads")
    v4 = isinstance(config, CompressedSparseAttentionConfig)
    kind = CompressedSparseAttention if v4 else DeepSeekSparseAttention
    layer = nnx.eval_shape(lambda: kind(config, dtype=dtype, cp=cp, stage=stage, rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((1, 65_536, config.hidden_size), dtype)
    with as_if_on(cp=4, heads=2 if exchange == "ring" else 1):
        names, text = kernels_in(jax.jit(results_and_gradients).trace(layer, x, x))
    if exchange != "ring" and config is not GLM:  # A rank has 128 heads.
        assert names >= SPLIT_BACKWARD and "sparse_attention_backward" not in names
        names = names - SPLIT_BACKWARD | {"sparse_attention_backward"}
    if stage == "sparse":
        recomputed = {"indexer_loss_terms"} if config.index_fp8 else set()
        masked = NAMES - {"indexer_loss_terms"} | DENSE | TARGETS
        assert names == (NAMES if v4 else masked | recomputed)
    elif v4:
        assert names == NAMES - {"indexer_loss_gradients"} | DENSE_LOSS
    else:  # The selection's captured share needs the sparse forward pass.
        assert names == SELECTING | DENSE | DENSE_LOSS | {"sparse_attention_forward"}
    assert ("collective_permute" in text) == (exchange != "all_gather")


@needs_new_jax
@pytest.mark.parametrize(
    ("config", "x64", "names"),
    [
        (MultiHeadLatentAttentionConfig.kimi_linear(), False, DENSE),
        (
            GroupedQueryAttentionConfig(
                hidden_size=1024, num_attention_heads=16, num_key_value_heads=8, sliding_window=512
            ),
            True,
            DENSE - {"dense_attention_dq"},
        ),
    ],
)
def test_a_dense_layer_lowers_to_its_kernels(config, x64, names):
    cp = ContextParallel("cp", head_axis="heads")
    layer = nnx.eval_shape(lambda: new_layer(config, dtype=jnp.bfloat16, cp=cp, rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((1, 65_536, config.hidden_size), jnp.bfloat16)
    with jax.enable_x64(x64), as_if_on(cp=4, heads=2):
        assert kernels_in(jax.jit(results_and_gradients).trace(layer, x, x))[0] == names


@needs_new_jax
@pytest.mark.parametrize(
    ("config", "layout", "x64", "last"),
    [
        (GatedDeltaNetConfig.qwen3_next(), "zigzag", True, "head_gradients"),
        (KimiDeltaAttentionConfig.glm_5_3_flash(), "contiguous", False, "channel_gradients"),
    ],
)
def test_a_published_delta_layer_lowers_to_every_kernel(config, layout, x64, last):
    cp = ContextParallel("cp", layout=layout, head_axis="heads")
    layer = nnx.eval_shape(lambda: new_layer(config, dtype=jnp.bfloat16, cp=cp, rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((1, 65_536, config.hidden_size), jnp.bfloat16)
    with jax.enable_x64(x64), as_if_on(cp=4, heads=2):
        traced = jax.jit(results_and_gradients).trace(layer, x, x)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    forward = "prepare", "summary", "outputs"
    backward = "gradient_summary", "states", last
    assert not [name for name in forward + backward if f"delta_{name}" not in text]


@needs_new_jax
@pytest.mark.parametrize(
    ("kind", "size", "names"),
    [
        ("blocks", 4, ["grouped_attention", "indexer_scores"]),
        ("max", 128, ["block_attention", "indexer_block_scores"]),
    ],
)
def test_a_layer_that_selects_blocks_lowers(kind, size, names):
    changes = {"indexer": dataclasses.replace(INDEXERS[kind], topk=4 * size, block_size=size)}
    cp, x = (
        ContextParallel("cp", head_axis="heads"),
        jax.ShapeDtypeStruct((1, 999 * 4, 20), "float16"),
    )
    layer = nnx.eval_shape(lambda: small_indexed(kind, changes=changes, dtype=x.dtype, cp=cp))
    with jax.enable_x64(kind == "max"), as_if_on(cp=2, heads=2):
        _, text = kernels_in(jax.jit(results_and_gradients).trace(layer, x, x))
    assert all(x in text for x in (f"{names[0]}_forward", f"{names[0]}_backward", names[1]))


@needs_new_jax
def test_kernels_in_loops_lower_under_vmap():
    ids = segments([9], [9])
    indexer, teacher, cotangent = loss_case(KERNELS, ids)
    rows = jax.tree.map(lambda x: x[:, None], (indexer, (*teacher, None, ids), cotangent))
    with as_if_on():
        traced = jax.jit(jax.vmap(loss(jaxdsa))).trace(*rows)
    assert kernels_in(traced)[0] >= DENSE_LOSS


@needs_new_jax
def test_sorting_a_callers_lists_lowers_under_vmap_and_shard_map_in_64_bit_mode():
    cp, tokens = ContextParallel("cp"), 12_008  # More rows than fit in L2.

    def total(query, kv, indices):
        return jaxdsa.sparse_mla(query, kv, indices, scale=0.1, value_dim=512, cp=cp).sum()

    by_token = jax.P(None, "cp")
    run = jax.shard_map(jax.grad(total, (0, 1)), in_specs=by_token, out_specs=by_token)
    with jax.enable_x64(True), as_if_on(cp=4):
        traced = jax.jit(jax.vmap(run)).trace(
            jax.ShapeDtypeStruct((2, 1, tokens, 96, 576), jnp.bfloat16),
            jax.ShapeDtypeStruct((2, 1, tokens, 576), jnp.bfloat16),
            jax.ShapeDtypeStruct((2, 1, tokens, 70), jnp.int64),
        )
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.sort" in text and "sparse_attention_dq_dkv" in text


@needs_new_jax
def test_teams_of_queries_and_stored_p_and_ds_lower_on_several_ranks():
    cp, tokens = ContextParallel("cp", exchange="all_gather"), 65_536

    def total(query, wide, kv, indices):
        few_heads = jaxdsa.sparse_mla(query, kv, indices, scale=0.1, cp=cp)
        dense = jaxdsa.causal_attention(wide, wide, wide, cp=cp)
        return few_heads.sum(dtype=jnp.float32) + dense.sum(dtype=jnp.float32)

    shapes = (16, 128), (2, 192), (128,)
    inputs = [jax.ShapeDtypeStruct((1, tokens, *shape), jnp.bfloat16) for shape in shapes]
    indices = jax.ShapeDtypeStruct((1, tokens, 64), jnp.int32)
    with as_if_on(cp=2):
        traced = jax.jit(jax.grad(total, (0, 1, 2))).trace(*inputs, indices)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "sparse_attention_merge" in text and "dense_attention_stored_dkv" in text


@needs_new_jax
def test_kda_keeps_what_it_prepared_only_with_room_and_outside_a_checkpoint():
    def rule(x, log_decay, beta):
        return jaxdsa.gated_delta_rule(x, x, x, log_decay=log_decay, beta=beta)

    def kept_matrices(function, tokens):
        """Of T, A_qk and A_kk."""
        shapes = (1, tokens, 32, 128), (1, tokens, 32, 128), (1, tokens, 32)
        inputs = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
        with as_if_on():
            pull_back = jax.eval_shape(lambda *x: jax.vjp(function, *x)[1], *inputs)
        return sum(x.shape == (1, tokens, 32, 64) for x in jax.tree.leaves(pull_back))

    assert kept_matrices(rule, 32_768) == 3
    assert kept_matrices(rule, 327_680) == 0
    assert kept_matrices(jax.checkpoint(rule, policy=jaxdsa.remat_policy), 32_768) == 0


@needs_new_jax
@pytest.mark.parametrize("stage", ["sparse", "warmup"])
def test_the_indexers_loss_alone_needs_no_backward_attention(stage):
    layer, x = small_v4("sparse", stage=stage, dtype=jnp.bfloat16), jnp.ones((1, 40, 20))
    gradient = jax.grad(lambda layer, x: layer(x)[1].indexer_loss.sum(), (0, 1))
    with as_if_on():
        text = jax.jit(gradient).trace(layer, x).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search("indexer_loss_(relu_)?gradients", text)
    assert "sparse_attention_backward" not in text and "sparse_attention_p_ds" not in text


@needs_new_jax
def test_the_kernels_lower_in_64_bit_mode():
    layer, x = small_v4("sparse", dtype=jnp.bfloat16), jnp.ones((1, 40, 20))
    with jax.enable_x64(True), as_if_on():
        traced = jax.jit(results_and_gradients).trace(layer, x, x)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert {name for name in NAMES if name in text} == NAMES


@needs_new_jax
def test_a_hyper_connection_lowers_to_its_kernels():
    config = StreamsConfig(
        hidden_size=7168, hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6, rms_norm_eps=1e-6
    )
    connection = nnx.eval_shape(
        lambda: config.new(Parts(jnp.float16, jnp.float32, nnx.Rngs(0), {}, 1e-6))
    )

    def total(connection, streams):
        x, write = connection.read(streams, ContextParallel("cp"), None)
        return write(x).sum()

    streams = jax.ShapeDtypeStruct((2, 1000, 4, config.hidden_size), jnp.float16)
    with as_if_on(cp=4):
        _, text = kernels_in(jax.jit(jax.grad(total, (0, 1))).trace(connection, streams))
    for name in "stream_products", "stream_gradient", "mix_backward", "sinkhorn_backward":
        assert f"elementwise_{name}" in text


@needs_new_jax
def test_a_model_with_split_experts_lowers_to_their_kernels(tmp_path):
    cp, tokens = ContextParallel("cp", expert_axis="cp"), jax.ShapeDtypeStruct((1, 512), jnp.int32)
    changes = {"num_hidden_layers": 1, "mlp_only_layers": []}
    with as_if_on(cp=4):
        model = configs.tiny_model(tmp_path, "qwen3_moe", changes, cp=cp)
        _, text = kernels_in(jax.jit(configs.results_and_gradients).trace(model, tokens, tokens))
    assert "experts_product" in text and "experts_kernel_gradients" in text


@needs_new_jax
@pytest.mark.parametrize(
    ("fp8", "kernels"),
    [
        (False, ["experts_narrow_gated", "experts_narrow_product"]),
        pytest.param(
            True, ["experts_gated_product_fp8", "experts_product_fp8"], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_adapters_on_split_narrow_experts_lower_to_their_kernels(tmp_path, fp8, kernels):
    def passes(experts, tokens):
        graph, adapters, rest = nnx.split(experts, nnx.LoRAParam, ...)

        def total(adapters, x):
            return nnx.merge(graph, adapters, rest)(x, tokens, None, None)[0].sum()

        return jax.grad(total, (0, 1))(adapters, jnp.ones((1, 512, hidden), jnp.bfloat16))

    cp, changes = (
        ContextParallel("cp", expert_axis="cp"),
        {"num_hidden_layers": 1, "mlp_only_layers": []},
    )
    model = configs.tiny_model(tmp_path, "qwen3_moe", changes, dtype="bfloat16")
    configs.make_experts_narrow(model, "mxfp4")
    add_lora(model, 4, rngs=nnx.Rngs(0), targets=r"mlp\.experts\.\w+")
    experts, hidden = (
        jax.tree.map(lambda x: x[0], model.stacks[0].blocks[0].mlp),
        model.config.hidden_size,
    )
    experts.cp, experts.experts.fp8 = cp, fp8
    with as_if_on(cp=4):
        _, text = kernels_in(
            jax.jit(passes).trace(experts, jax.ShapeDtypeStruct((1, 512), jnp.int32))
        )
    assert not [name for name in kernels if name not in text]


@needs_new_jax
@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("qwen3_next", ["dense_attention_step", "delta_step"]),
        ("deepseek_v4", ["indexer_step", "sparse_attention_forward"]),
    ],
)
def test_a_decoding_step_lowers(tmp_path, family, kernels):
    def step(model, tokens):
        return model.extend(tokens, model.init_cache(*tokens.shape[:1], 300))

    with as_if_on(cp=2):
        model = configs.tiny_model(tmp_path, family, cp=ContextParallel("cp", expert_axis="cp"))
        _, text = kernels_in(jax.jit(step).trace(model, jax.ShapeDtypeStruct((3, 1), jnp.int32)))
    assert not [name for name in [*kernels, "experts_product"] if name not in text]


@needs_new_jax
def test_a_step_lowers_with_its_caches_split_over_ranks(tmp_path):
    def step(model, tokens):
        return model.extend(tokens, model.init_cache(len(tokens), 300))

    cp = ContextParallel("cp", batch_axis="data", head_axis="heads")
    with jax.enable_x64(True), as_if_on(cp=1, data=2, heads=2):
        model = configs.tiny_model(tmp_path, "qwen3_5_text", configs.WHOLE_TILES, cp=cp)
        _, text = kernels_in(jax.jit(step).trace(model, jax.ShapeDtypeStruct((6, 1), jnp.int32)))
    assert "decoding_products" in text and "decoding_attention" in text and "delta_step" in text


@needs_new_jax
@pytest.mark.parametrize(
    ("implementation", "kernel"),
    [("mosaic_gpu", "decoding_attention"), ("portable", "dense_attention_step")],
)
def test_a_step_lowers_in_a_ring_and_beside_sinks(implementation, kernel):
    def step(layer, x):
        return layer.extend(x, layer.init_cache(len(x), 3000))

    changes = {"head_dim": 64, "sliding_window": 1000, "attention_sinks": True}
    cp = ContextParallel("cp", batch_axis="data", head_axis="heads")
    options = {"dtype": jnp.bfloat16, "implementation": implementation, "cp": cp}
    with jax.enable_x64(True), as_if_on(cp=1, data=2, heads=2):
        layer = nnx.eval_shape(lambda: small_dense("grouped", changes=changes, **options))
        x = jax.ShapeDtypeStruct((6, 1, 20), jnp.bfloat16)
        _, text = kernels_in(jax.jit(step).trace(layer, x))
    assert kernel in text
