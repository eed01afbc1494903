"""From logits to the next token."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.base.checks import check_integer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """What is None is left out of the program, and other values of the rest compile nothing."""

    key: jax.Array | None
    temperature: Any
    top_p: Any
    top_k: int | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, temperature: Any, top_k: Any, top_p: Any, key: Any) -> "Sampler":
        if not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf):
            raise ValueError(
                f"temperature must be a Python number, 0 or more; got {temperature!r}."
            )
        if not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
            raise ValueError(f"top_p must be a Python number above 0 and at most 1; got {top_p!r}.")
        top_k = None if top_k is None else check_integer("top_k", top_k)
        if not temperature:
            return cls(None, None, None, None)
        if not isinstance(key, jax.Array):
            raise ValueError(f"A temperature needs a key, such as jax.random.key(0); got {key!r}.")
        return cls(key, float(temperature), None if top_p == 1 else float(top_p), top_k)

    def __call__(self, logits: jax.Array, step: jax.Array) -> jax.Array:
        """For [B, vocabulary]. A row's draw depends on its number, and on no other row."""
        if self.key is None:
            return logits.argmax(axis=-1).astype(jnp.int32)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(self.key, jnp.arange(len(logits)))
        return jax.vmap(self._one, (0, 0, None))(keys, logits, step)

    def _one(self, key: jax.Array, logits: jax.Array, step: jax.Array) -> jax.Array:
        logits, tokens = (logits - logits.max()) / self.temperature, jnp.arange(len(logits))
        logits = jnp.where(jnp.isnan(logits), 0, logits)  # 0 / 0, from a vanishing temperature.
        if self.top_k or self.top_p is not None:
            logits, tokens = lax.top_k(logits, min(self.top_k or len(logits), len(logits)))
        if self.top_p is not None:
            shares = jax.nn.softmax(logits)
            logits = jnp.where(shares.cumsum() - shares < self.top_p, logits, -jnp.inf)
        drawn = jax.random.categorical(jax.random.fold_in(key, step), logits)
        return tokens[drawn].astype(jnp.int32)
