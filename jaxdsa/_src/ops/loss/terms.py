"""The divergence, from the unnormalised logs of the target and of the guess."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.ops.attention.merge import share


class Totals(NamedTuple):
    """Sums over some of a token's keys, from which its divergence follows."""

    log_target: jax.Array
    log_guess: jax.Array
    gap: jax.Array  # The mean of target - guess, weighted by the target.

    @classmethod
    def empty(cls, like: jax.Array, dtype: Any) -> "Totals":
        nothing = jnp.full_like(like, -jnp.inf, dtype)
        return cls(nothing, nothing, jnp.zeros_like(nothing))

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
