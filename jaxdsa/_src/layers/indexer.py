"""The lightning indexer's projections."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.layers.base import Parts
from jaxdsa._src.layers.projections import project
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.ops.loss.core import Indexer
from jaxdsa._src.sequence.rope import rotate


class LightningIndexer(nnx.Module):
    def __init__(self, config: DeepSeekSparseAttentionConfig, parts: Parts) -> None:
        self.config = config
        heads, dim = config.index_n_heads, config.index_head_dim
        self.wq_b = parts.linear("indexer.wq_b", config.q_lora_rank, heads * dim)
        self.wk = parts.linear("indexer.wk", config.hidden_size, dim)
        self.k_norm = parts.layer_norm(dim, epsilon=1e-6)
        self.weights_proj = parts.linear("indexer.weights_proj", config.hidden_size, heads)

    def __call__(self, x: jax.Array, query_latent: jax.Array, angles: jax.Array) -> Indexer:
        config = self.config
        heads, dim = config.index_n_heads, config.index_head_dim
        x, query_latent = lax.stop_gradient((x, query_latent))

        def turned(vectors: jax.Array) -> jax.Array:
            rotary, plain = jnp.split(vectors, [config.qk_rope_head_dim], axis=-1)
            rotary = rotate(rotary, angles, interleaved=config.index_rope_interleaved)
            return jnp.concatenate([rotary, plain], axis=-1)

        return Indexer(
            turned(project(self.wq_b, query_latent).reshape(*x.shape[:2], heads, dim)),
            turned(self.k_norm(project(self.wk, x))),
            scaled_weights(project(self.weights_proj, x), dim),
        )


def scaled_weights(weights: jax.Array, head_dim: int) -> jax.Array:
    return weights.astype(wide_type(weights.dtype)) * (weights.shape[-1] * head_dim) ** -0.5
