"""Lowering for eight H100s needs neither a GPU nor CUDA, and finds errors of layout and typing."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxdsa import ContextParallel
from jaxdsa.nnx import DeepSeekSparseAttention, DeepSeekSparseAttentionConfig
from tests.layers.support import results_and_gradients
from tests.support import as_if_on, needs_new_jax

V32, GLM = DeepSeekSparseAttentionConfig.deepseek_v32(), DeepSeekSparseAttentionConfig.glm_5()
KERNELS = {
    *("sparse_attention_forward", "sparse_attention_weights", "sparse_attention_gradients"),
    *("indexer_scores", "indexer_select", "indexer_loss_terms", "indexer_loss_gradients"),
}


@needs_new_jax
@pytest.mark.parametrize(
    ("config", "exchange", "stage", "dtype"),
    [
        (V32, "ring", "sparse", jnp.bfloat16),
        (GLM, "streaming", "warmup", jnp.float16),
        (dataclasses.replace(V32, index_fp8=True, index_topk=777), "all_gather", "sparse", jnp.bfloat16),
    ],
)
def test_a_published_layer_lowers_to_every_kernel(config, exchange, stage, dtype):
    cp = ContextParallel("cp", exchange=exchange, head_axis="heads")
    layer = nnx.eval_shape(lambda: DeepSeekSparseAttention(config, dtype=dtype, cp=cp, stage=stage, rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((1, 65_536, config.hidden_size), dtype)
    with as_if_on(cp=4, heads=2):
        text = jax.jit(results_and_gradients).trace(layer, x, x).lower(lowering_platforms=("cuda",)).as_text()
    assert {name for name in KERNELS if name in text} == KERNELS
    assert ("collective_permute" in text) == (exchange != "all_gather")
