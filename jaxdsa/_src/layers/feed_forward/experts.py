"""A mixture of experts: its router, its routed experts and its shared one."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxdsa._src.base.arrays import fold_batch, wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.contracts.experts import ExpertsBackend
from jaxdsa._src.layers.common.layer import Parts
from jaxdsa._src.layers.common.projection import (
    beside_a_copy,
    merged_kernel,
    project,
    with_shared_factors,
)
from jaxdsa._src.layers.feed_forward.config import ExpertsConfig
from jaxdsa._src.layers.feed_forward.mlp import Mlp, swiglu
from jaxdsa._src.ops import remat
from jaxdsa._src.ops.experts.core import Experts, Routed, experts_backend
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel, run_sharded, token_axes
from jaxdsa._src.parallel.shards import Shards

_SCORES: dict[str, Any] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    # The floor keeps the root's slope finite.
    "sqrtsoftplus": lambda x: jnp.sqrt(jnp.maximum(jax.nn.softplus(x), 1e-30)),
}


class SelectionBias(nnx.Variable):
    """It gets no gradient, and is no `nnx.Param`: an optimiser must leave it alone."""


class RouterAux(NamedTuple):
    routes: Any = None  # int32 [B, T, k], -1 on padding.
    expert_counts: Any = None  # int32 [E]
    balance_loss: Any = None


class RoutedExperts(nnx.Module):
    """Each kernel has a first axis for the experts."""

    def __init__(self, config: ExpertsConfig, parts: Parts) -> None:
        hidden, inner = config.expert.hidden_size, config.expert.intermediate_size

        def stacked(name: str, *sizes: int) -> nnx.Linear:
            def one(key: jax.Array) -> nnx.Linear:
                return dataclasses.replace(parts, rngs=nnx.Rngs(key)).linear(
                    name, *sizes, use="matrix"
                )

            return jax.vmap(one)(jax.random.split(parts.rngs.params(), config.num_experts))

        self.gate_proj = stacked("gate_proj", hidden, inner)
        self.up_proj = stacked("up_proj", hidden, inner)
        self.down_proj = stacked("down_proj", inner, hidden)


class MixtureOfExperts(nnx.Module):
    def __init__(
        self,
        config: ExpertsConfig,
        parts: Parts,
        cp: ContextParallel | None,
        implementation: Implementation | None,
    ) -> None:
        self.config, self.cp, self.implementation = config, cp, implementation
        self.gate = parts.linear(
            "gate", config.expert.hidden_size, config.num_experts, "float32_matrix"
        )
        biased = config.selects_by == "biased_scores"
        self.selection_bias = SelectionBias(jnp.zeros(config.num_experts)) if biased else None
        self.experts = RoutedExperts(config, parts)
        if config.shared_size:
            shared = dataclasses.replace(config.expert, intermediate_size=config.shared_size)
            if not config.clips_shared:
                shared = dataclasses.replace(shared, swiglu_limit=None)
            self.shared_experts = Mlp(shared, parts, cp)
        if config.has_shared_gate:
            self.shared_expert_gate = parts.linear(
                "shared_expert_gate", config.expert.hidden_size, 1
            )

    def __call__(
        self, x: jax.Array, segment_ids: jax.Array, document_offsets: Any, routes: jax.Array | None
    ) -> tuple[jax.Array, RouterAux]:
        """Given `routes` [B, T, k] take the place of the router's choice."""
        config, bias = self.config, self.selection_bias
        router = merged_kernel("gate", self.gate), None if bias is None else bias[...]
        y, routes, shares, opening = run_sharded(
            _on_one_rank,
            self.cp,
            (
                x,
                segment_ids,
                routes,
                router,
                getattr(self, "shared_expert_gate", None),
                self.experts,
            ),
            ("B T", "B T", "B T", "", "", "E"),
            "B T",
            document_offsets,
            config=config,
            axis=None if self.cp is None else self.cp.expert_axis,
            tokens_differ=self.cp is not None and self.cp.expert_axis in token_axes(self.cp),
            backend=experts_backend(x.dtype, self.implementation),
        )
        if config.shared_size:
            shared = self.shared_experts(x, segment_ids, document_offsets)
            y += shared if opening is None else shared * opening
        counts = (routes[..., None] == jnp.arange(config.num_experts)[None, None, None]).sum(
            (0, 1, 2)
        )
        mean_shares = shares.sum(axis=(0, 1)) / jnp.maximum((segment_ids != 0).sum(), 1)
        balance = config.num_experts * (counts * mean_shares).sum() / jnp.maximum(counts.sum(), 1)
        return y, RouterAux(routes, counts, balance)


def _on_one_rank(
    shards: Shards,
    x: jax.Array,
    segment_ids: jax.Array,
    routes: jax.Array | None,
    *parameters: Any,
    config: ExpertsConfig,
    axis: str | None,
    tokens_differ: bool,
    backend: ExpertsBackend,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
    # Marked before any cast, so that ranks sum their gradients in the parameters' own type.
    (kernel, bias), shared_gate, own = (varying_like(part, x) for part in parameters)
    real, wide = segment_ids[..., None] != 0, wide_type(x.dtype)
    x = jnp.where(real, x, 0)
    scores = _SCORES[config.scoring_func](
        jnp.matmul(x.astype(wide), kernel.astype(wide), precision="highest")
    )
    if routes is None:
        routes = _choose(
            config, lax.stop_gradient(scores if bias is None else scores + bias[None, None])
        )
    routes = checkpoint_name(jnp.where(real, routes, -1), remat.ROUTES)
    is_chosen = routes[..., None] == jnp.arange(config.num_experts)[None, None, None]
    weights = jnp.where(is_chosen, scores[:, :, None], 0).sum(axis=-1)
    if config.norm_topk_prob:
        total = weights.sum(axis=-1, keepdims=True)
        weights /= jnp.where(real, total, 1) + 1e-20
    tokens = Routed(*map(fold_batch, (x, routes, weights * config.routed_scaling_factor)))
    y = _apply(own, tokens, config, axis, tokens_differ, backend, x.shape[1] == 1).reshape(x.shape)
    opening = None
    if shared_gate is not None:
        opening = jax.nn.sigmoid(beside_a_copy(functools.partial(project, shared_gate), x))
    return (
        y,
        routes,
        jnp.where(real, scores / (scores.sum(axis=-1, keepdims=True) + 1e-20), 0),
        opening,
    )


def _choose(config: ExpertsConfig, scores: jax.Array) -> jax.Array:
    if config.topk_group < config.n_group:
        groups = scores.reshape(*scores.shape[:2], config.n_group, -1)
        _, best = lax.top_k(lax.top_k(groups, 2)[0].sum(axis=-1), config.topk_group)
        is_open = (best[..., None] == jnp.arange(config.n_group)[None, None, None]).any(axis=2)
        scores = jnp.where(is_open[..., None], groups, -jnp.inf).reshape(scores.shape)
    return lax.top_k(scores, config.num_experts_per_tok)[1]


def _apply(
    own: RoutedExperts,
    tokens: Routed,
    config: ExpertsConfig,
    axis: str | None,
    tokens_differ: bool,
    backend: ExpertsBackend,
    is_step: bool,
) -> jax.Array:
    own = with_shared_factors(own)
    gate, up, down = (
        merged_kernel(name, getattr(own, name)).astype(tokens.x.dtype)
        for name in ("gate_proj", "up_proj", "down_proj")
    )
    experts = Experts(
        0 if axis is None else lax.axis_index(axis) * len(down),
        config.num_experts,
        [gate, up]
        if is_step
        else [jnp.concatenate([gate, up], axis=-1)],  # Joining reads them all.
        down,
        functools.partial(swiglu, config=config.expert),
        backend,
    )
    if axis is None:
        return experts.apply(tokens)
    if tokens_differ:
        return experts.round_the_ring(tokens, axis)
    return lax.psum(experts.apply(tokens), axis)
