"""Which experts each token goes to, with what weights, and how evenly the experts are loaded."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.layers.feed_forward.config import ExpertsConfig
from jaxdsa._src.ops import remat

_SCORES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    # The floor keeps the root's slope finite.
    "sqrtsoftplus": lambda x: jnp.sqrt(jnp.maximum(jax.nn.softplus(x), 1e-30)),
}


class SelectionBias(nnx.Variable):
    """A router's bias gets no gradient, and is no `nnx.Param`: optimisers must leave it alone."""


class RouterAux(NamedTuple):
    """As the fields of `ModelAux`, for one layer. All are None in a layer without experts."""

    routes: jax.Array | None = None  # int32 [B, T, k], -1 on padding.
    expert_counts: jax.Array | None = None  # int32 [E]
    balance_loss: jax.Array | None = None


class Router(NamedTuple):
    matrix: jax.Array  # [hidden, E]
    bias: jax.Array | None  # It shifts the choice of experts, but not their weights.

    def route(
        self, config: ExpertsConfig, x: jax.Array, real: jax.Array, routes: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each token's experts and their weights, both [B, T, k], and all scores [B, T, E].

        `real` [B, T, 1] is False on padding. Given `routes` take the place of the router's choice.
        """
        wide = wide_type(x.dtype)  # In 16 bits, near ties would send tokens to other experts.
        logits = jnp.matmul(x.astype(wide), self.matrix.astype(wide), precision="highest")
        scores = _SCORES[config.scoring_func](logits)
        if routes is None:
            ranked = scores if self.bias is None else scores + self.bias[None, None]
            routes = _best_experts(config, lax.stop_gradient(ranked))
        chosen = checkpoint_name(jnp.where(real, routes, -1), remat.ROUTES)
        is_chosen = chosen[..., None] == jnp.arange(config.num_experts)[None, None, None]
        weights = jnp.where(is_chosen, scores[:, :, None], 0).sum(axis=-1)
        if config.norm_topk_prob:
            total = weights.sum(axis=-1, keepdims=True)
            weights /= jnp.where(real, total, 1) + 1e-20
        return chosen, weights * config.routed_scaling_factor, scores


def balance_of(routes: jax.Array, shares: jax.Array, segment_ids: jax.Array) -> RouterAux:
    """`shares` [B, T, E] are each token's scores over their sum, and 0 on padding."""
    experts = shares.shape[2]
    counts = (routes[..., None] == jnp.arange(experts)[None, None, None]).sum(axis=(0, 1, 2))
    mean_shares = shares.sum(axis=(0, 1)) / jnp.maximum((segment_ids != 0).sum(), 1)
    balance = experts * (counts * mean_shares).sum() / jnp.maximum(counts.sum(), 1)
    return RouterAux(routes, counts, balance)


def _best_experts(config: ExpertsConfig, scores: jax.Array) -> jax.Array:
    if config.topk_group < config.n_group:
        groups = scores.reshape(*scores.shape[:2], config.n_group, -1)
        _, best = lax.top_k(lax.top_k(groups, 2)[0].sum(axis=-1), config.topk_group)
        is_open = (best[..., None] == jnp.arange(config.n_group)[None, None, None]).any(axis=2)
        scores = jnp.where(is_open[..., None], groups, -jnp.inf).reshape(scores.shape)
    return lax.top_k(scores, config.num_experts_per_tok)[1]
