"""A DeepSeek-V3.2 layer and its training step, for the benchmarks that need a whole one."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdsa.nnx import DeepSeekSparseAttention, DeepSeekSparseAttentionConfig

CONFIG = DeepSeekSparseAttentionConfig.deepseek_v32()
# Every product goes to cuBLAS's first choice. Tuning takes minutes, and memory of its own.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
TWO_RUNS_TOLERANCE = 2e-2  # Between two layers in bfloat16, each with its own 1%.


def new_layer(config=CONFIG, **options):
    types = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    return DeepSeekSparseAttention(config, rngs=nnx.Rngs(0), **types, **options)


def with_xla_twin(module):
    twin = jax.tree.map(lambda x: x, module)
    twin.implementation = "xla"
    return module, twin


def both_passes(layer, x, d_y, **packing):
    """The output with any captured share, and the gradients with the indexer's loss included."""

    def objective(layer, x):
        y, aux = layer(x, **packing)
        loss = 0 if aux.indexer_loss is None else aux.indexer_loss.mean()
        return jnp.vdot(y, d_y, preferred_element_type=jnp.float32) + loss, (y, aux.captured)

    gradients, results = jax.grad(objective, (0, 1), has_aux=True)(layer, x)
    return results, gradients
