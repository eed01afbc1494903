"""Joining attention over disjoint sets of keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.ops.blocks import product


class Partial(NamedTuple):
    """Attention over some of the keys: [..., H, Dv] and [..., H]."""

    out: jax.Array
    lse: jax.Array

    @classmethod
    def empty(cls, query: jax.Array, value_dim: int) -> "Partial":
        lse = jnp.full_like(query, -jnp.inf, wide_type(query.dtype), query.shape[:-1])
        return cls(jnp.zeros_like(lse, shape=(*lse.shape, value_dim)), lse)

    @classmethod
    def of(cls, logits: jax.Array, values: jax.Array, subscripts: str) -> "Partial":
        """From masked logits [..., keys], and how their weights multiply the values."""
        top = logits.max(axis=-1, keepdims=True)
        weights = jnp.exp(logits - jnp.where(top == -jnp.inf, 0, top))
        total = weights.sum(axis=-1, keepdims=True)
        out = product(subscripts, weights, values) / jnp.maximum(total, 1)
        return cls(out, (top + jnp.log(total))[..., 0])

    def merge(self, other: "Partial", sinks: jax.Array | None = None) -> "Partial":
        """With `sinks`, each output has already given them their share, and no LSE counts them."""
        lse = jnp.logaddexp(self.lse, other.lse)
        whole, *logs = (
            x if sinks is None else jnp.logaddexp(x, sinks) for x in (lse, self.lse, other.lse)
        )
        weights = [share(log, whole)[..., None] for log in logs]
        return Partial(self.out * weights[0] + other.out * weights[1], lse)

    def with_sinks(self, sinks: jax.Array) -> jax.Array:
        """The output once the sinks have taken their share."""
        return self.out * share(self.lse, jnp.logaddexp(self.lse, sinks))[..., None]


def share(log_part: jax.Array, log_whole: jax.Array) -> jax.Array:
    """`exp(log_part - log_whole)`, where nothing of nothing is 0 and infinity of infinity is 1."""
    ratio = jnp.exp(jnp.where(log_part == log_whole, 0, log_part - log_whole))
    return jnp.where(log_part == -jnp.inf, 0, ratio)
