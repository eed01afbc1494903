"""The lightning indexer's projections."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.ops.loss.terms import Indexer
from jaxdsa._src.sequence.rope import rotate


class LightningIndexer(nnx.Module):
    def __init__(
        self,
        config: DeepSeekSparseAttentionConfig,
        linear: Callable[[str, int, int], nnx.Linear],
        **norm_options: Any,
    ) -> None:
        self.config = config
        heads, dim = config.index_n_heads, config.index_head_dim
        self.wq_b = linear("indexer.wq_b", config.q_lora_rank, heads * dim)
        self.wk = linear("indexer.wk", config.hidden_size, dim)
        self.k_norm = nnx.LayerNorm(dim, use_fast_variance=False, **norm_options)
        self.weights_proj = linear("indexer.weights_proj", config.hidden_size, heads)

    def __call__(self, x: jax.Array, query_latent: jax.Array, angles: jax.Array) -> Indexer:
        config = self.config
        heads, dim = config.index_n_heads, config.index_head_dim
        x, query_latent = lax.stop_gradient((x, query_latent))

        def turned(vectors: jax.Array) -> jax.Array:
            rotary, plain = jnp.split(vectors, [config.qk_rope_head_dim], axis=-1)
            rotary = rotate(rotary, angles, interleaved=config.index_rope_interleaved)
            return jnp.concatenate([rotary, plain], axis=-1)

        weights = self.weights_proj(x)
        return Indexer(
            turned(self.wq_b(query_latent).reshape(*x.shape[:2], heads, dim)),
            turned(self.k_norm(self.wk(x))),
            weights.astype(jnp.promote_types(weights.dtype, jnp.float32)) * (heads * dim) ** -0.5,
        )
