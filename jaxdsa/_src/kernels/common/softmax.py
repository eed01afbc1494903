"""The online softmax, as in FlashAttention."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.kernels.common.tiles import LOG2_E, LOWEST, PER_ROW, TILE, across_columns, full


class Softmax(NamedTuple):
    top: jax.Array  # Of the logits so far, in base 2.
    total: jax.Array

    @classmethod
    def empty(cls, rows: int = TILE) -> "Softmax":
        return cls(full((rows,), LOWEST, PER_ROW), full((rows,), 0, PER_ROW))

    def step(self, s: jax.Array, scale: float) -> tuple["Softmax", jax.Array, jax.Array]:
        """Also gives P, and the factor for what was summed before."""
        top = jnp.maximum(self.top, s.max(axis=1) * (scale * LOG2_E))
        p = jnp.exp2(s * (scale * LOG2_E) - across_columns(top, s.shape[1]))
        rescale = jnp.exp2(self.top - top)
        return Softmax(top, self.total * rescale + p.sum(axis=1)), p, rescale
