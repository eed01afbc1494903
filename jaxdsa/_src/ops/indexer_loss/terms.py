"""The divergence, from the unnormalised logs of the target and of the guess."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxdsa._src.ops.sparse_mla.merge import share


class Totals(NamedTuple):
    """The loss over some of a token's keys, in a form that merges with that over others.

    Logs are normalised before they are averaged, so a shift common to all costs no precision.
    """

    log_target: jax.Array
    log_guess: jax.Array
    divergence: jax.Array  # With both normalised over these keys.

    @classmethod
    def empty(cls, like: jax.Array, dtype: DTypeLike) -> "Totals":
        nothing = jnp.full_like(like, -jnp.inf, dtype)
        return cls(nothing, nothing, jnp.zeros_like(nothing))

    @classmethod
    def of(cls, target: jax.Array, guess: jax.Array, within: Any = 0) -> "Totals":
        """Over the last axis. An entry may stand for several keys, with a divergence `within`."""
        (log_p, log_target), (log_q, log_guess) = _log_softmax(target), _log_softmax(guess)
        p = jnp.exp(log_p)
        terms = jnp.where(p == 0, 0, p * (log_p - log_q + within))
        return cls(log_target, log_guess, terms.sum(axis=-1))

    def merge(self, other: "Totals") -> "Totals":
        return Totals.of(*(jnp.stack(pair, axis=-1) for pair in zip(self, other, strict=True)))

    def slopes(self, target: jax.Array, guess: jax.Array) -> jax.Array:
        """The divergence's derivative by each score."""
        slope = share(guess, self.log_guess[..., None]) - share(target, self.log_target[..., None])
        return jnp.where(self.log_target[..., None] == -jnp.inf, 0, slope)


def _log_softmax(logs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log-softmax, and the log of the sum. Both are -inf where there is no key."""
    top = logs.max(axis=-1, keepdims=True)
    centred = logs - jnp.where(top == -jnp.inf, 0, top)
    log_sum = jnp.log(jnp.maximum(jnp.exp(centred).sum(axis=-1, keepdims=True), 1))
    return centred - log_sum, (top + log_sum)[..., 0]


def score_cotangents(slopes: jax.Array, d_loss: jax.Array) -> jax.Array:
    """The cotangent of a token with no keys may be NaN, as it often is on padding."""
    return jnp.where(slopes == 0, 0, slopes * d_loss[..., None])
