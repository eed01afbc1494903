"""What the sparse and the dense loss share: the inputs, and the terms of the divergence."""

import dataclasses
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.ops.attention.core import WIDEST_KEY
from jaxdsa._src.ops.attention.merge import share
from jaxdsa._src.ops.implementation import Implementation, choose, load
from jaxdsa._src.ops.loss import xla
from jaxdsa._src.ops.topk.core import WIDEST_INDEX_KEY
from jaxdsa._src.sequence.selection import Selection
from jaxdsa._src.sequence.varying import varying_like


@dataclasses.dataclass(frozen=True)
class LossOptions:
    scale: float
    implementation: Implementation
    repeatable: bool

    @property
    def backend(self) -> ModuleType:
        return load(self.implementation, xla, "indexer_loss")


def loss_options(
    dtypes: tuple[Any, Any],
    dim: int,
    index_dim: int,
    scale: float,
    implementation: Implementation | None,
    repeatable: bool,
) -> LossOptions:
    limits = {"key_width": (dim, WIDEST_KEY), "index_width": (index_dim, WIDEST_INDEX_KEY)}
    widest = max(dtypes, key=lambda dtype: jnp.dtype(dtype).itemsize)
    chosen = choose("indexer_loss", implementation, widest, None, **limits)
    return LossOptions(scale, chosen, bool(repeatable))


class Indexer(NamedTuple):
    """What learns."""

    query: jax.Array
    key: jax.Array
    weights: jax.Array


class Teacher(NamedTuple):
    """The main attention, which gets no gradient."""

    query: jax.Array
    kv: jax.Array
    lse: jax.Array


def log_terms(
    indexer: Indexer,
    teacher: Teacher,
    selection: Selection,
    head_axes: tuple[str, ...],
    options: LossOptions,
) -> tuple[jax.Array, jax.Array]:
    """Per slot, the unnormalised logs of the target and of the guess; -inf with no key."""
    backend, indices = options.backend, jnp.asarray(selection.indices)
    valid = (indices >= 0) & (indices < teacher.kv.shape[1])
    query, kv, listed, lse = varying_like((teacher.query, teacher.kv, selection, teacher.lse))
    target = jnp.where(
        valid, backend.log_targets(query, kv, listed, lse, scale=options.scale), -jnp.inf
    )
    if head_axes:
        top = lax.pmax(target, head_axes)
        target = top + jnp.log(lax.psum(share(target, top), head_axes))
    scores = backend.index_scores(indexer.query, indexer.key, selection, indexer.weights)
    return target, jnp.where(valid, scores, -jnp.inf)


class Totals(NamedTuple):
    """Sums over some of a token's keys, from which its divergence follows."""

    log_target: jax.Array
    log_guess: jax.Array
    gap: jax.Array  # The mean of target - guess, weighted by the target.

    @classmethod
    def of(cls, target: jax.Array, guess: jax.Array) -> "Totals":
        log_target = jax.nn.logsumexp(target, axis=-1)
        weight = share(target, log_target[..., None])
        gap = jnp.where(weight == 0, 0, weight * (target - guess)).sum(axis=-1)
        return cls(log_target, jax.nn.logsumexp(guess, axis=-1), gap)

    def merge(self, other: "Totals") -> "Totals":
        log_target = jnp.logaddexp(self.log_target, other.log_target)
        gap = jnp.add(*(part.gap * share(part.log_target, log_target) for part in (self, other)))
        return Totals(log_target, jnp.logaddexp(self.log_guess, other.log_guess), gap)

    def divergence(self) -> jax.Array:
        empty = self.log_target == -jnp.inf
        return jnp.where(empty, 0, self.gap - self.log_target + self.log_guess)

    def slopes(self, target: jax.Array, guess: jax.Array) -> jax.Array:
        """The divergence's derivative by each score."""
        slope = share(guess, self.log_guess[..., None]) - share(target, self.log_target[..., None])
        return jnp.where(self.log_target[..., None] == -jnp.inf, 0, slope)


def score_cotangents(slopes: jax.Array, d_loss: jax.Array) -> jax.Array:
    """The cotangent of a token with no keys may be NaN, as it often is on padding."""
    return jnp.where(slopes == 0, 0, slopes * d_loss[..., None])


def rounded_like(indexer: Indexer, gradients: tuple[jax.Array, ...]) -> Indexer:
    return Indexer(*(d.astype(x.dtype) for x, d in zip(indexer, gradients, strict=True)))
