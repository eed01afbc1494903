"""The indexers' projections.

Each gives `queries` and their weights, an `offer` for each token, and `keys` from the offers
[B, blocks, size, channels] of whole blocks. No gradient reaches their inputs.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.layers.common.layer import Parts, ZeroCenteredNorm
from jaxdsa._src.layers.common.projection import project
from jaxdsa._src.layers.indexer.config import (
    LatentIndexerConfig,
    MaxIndexerConfig,
    MeanIndexerConfig,
)
from jaxdsa._src.sequence.rope import Rotary


def new_indexer(layer: Any, parts: Parts) -> Any:
    """For a layer's config."""
    if not layer.has_indexer:
        return None
    if isinstance(layer.indexer, MeanIndexerConfig | MaxIndexerConfig):
        return NormalisedIndexer(layer, parts)
    return LightningIndexer(layer, parts)


class LightningIndexer(nnx.Module):
    def __init__(self, layer: Any, parts: Parts) -> None:
        config, hidden, epsilon = layer.indexer, layer.hidden_size, 1e-6
        self.dim, width = config.head_dim, config.num_heads * config.head_dim
        self.reads_latent = isinstance(config, LatentIndexerConfig)
        if self.reads_latent:
            self.rotary, epsilon = config.rotary, config.norm_eps
            self.wq_b = parts.linear("indexer.wq_b", layer.q_lora_rank, width)
        else:
            self.rotary = layer.rope_theta and Rotary(self.dim, layer.rope_theta, layer.stretch)
            self.wq = parts.linear("indexer.wq", hidden, width)
        self.wk = parts.linear("indexer.wk", hidden, self.dim)
        self.k_norm = parts.layer_norm(self.dim, epsilon)
        self.weights_proj = parts.linear("indexer.weights_proj", hidden, config.num_heads)
        self.pools = self.reads_latent and config.pools
        if self.pools:
            self.pool_gate = parts.linear("indexer.pool_gate", hidden, self.dim)
            self.pool_bias = parts.zeros(config.block_size, self.dim)
        self.offer_width = self.dim * (1 + self.pools)

    def queries(self, x: jax.Array, latent: Any, positions: jax.Array) -> tuple[jax.Array, ...]:
        query = project(self.wq_b, latent) if self.reads_latent else project(self.wq, x)
        query = _turned(self.rotary, query.reshape(*x.shape[:2], -1, self.dim), positions)
        return query, scaled_weights(project(self.weights_proj, x), self.dim)

    def offer(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        key = _turned(self.rotary, self.k_norm(project(self.wk, x)), positions)
        return jnp.concatenate([key, project(self.pool_gate, x)], axis=-1) if self.pools else key

    def keys(self, offers: jax.Array, first_positions: jax.Array) -> jax.Array:
        if not self.pools:
            return offers.mean(axis=2)
        keys, gates = jnp.split(offers.astype(wide_type(offers.dtype)), 2, axis=-1)
        weights = jax.nn.softmax(gates + self.pool_bias[...][None, None], axis=2)
        return (weights * keys).sum(axis=2).astype(offers.dtype)


class NormalisedIndexer(nnx.Module):
    def __init__(self, layer: Any, parts: Parts) -> None:
        config, hidden = layer.indexer, layer.hidden_size
        self.rotary, self.offer_width = config.rotary, config.head_dim
        self.takes_mean = isinstance(config, MeanIndexerConfig)
        self.q_proj = parts.linear("indexer.q_proj", hidden, config.num_heads * config.head_dim)
        self.k_proj = parts.linear("indexer.k_proj", hidden, config.head_dim)
        self.q_norm, self.k_norm = (
            ZeroCenteredNorm(parts.zeros(config.head_dim), config.norm_eps) for _ in range(2)
        )

    def queries(self, x: jax.Array, latent: Any, positions: jax.Array) -> tuple[jax.Array, ...]:
        query = self.q_norm(project(self.q_proj, x).reshape(*x.shape[:2], -1, self.offer_width))
        weights = jnp.full_like(query[..., 0], self.offer_width**-0.5, wide_type(x.dtype))
        return _turned(self.rotary, query, positions), weights

    def offer(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        key = project(self.k_proj, x)
        return key if self.takes_mean else _turned(self.rotary, self.k_norm(key), positions)

    def keys(self, offers: jax.Array, first_positions: jax.Array) -> jax.Array:
        if not self.takes_mean:
            return offers
        return _turned(self.rotary, self.k_norm(offers.mean(axis=2)), first_positions)


def _turned(rotary: Rotary | None, x: jax.Array, positions: jax.Array) -> jax.Array:
    return x if rotary is None else rotary(x, positions)


def scaled_weights(weights: jax.Array, head_dim: int) -> jax.Array:
    return weights.astype(wide_type(weights.dtype)) * (weights.shape[-1] * head_dim) ** -0.5
