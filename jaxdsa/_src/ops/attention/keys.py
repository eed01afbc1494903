"""Keys that a rank holds for itself, beside those that all ranks exchange."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.sequence.selection import Selection


class Keys(NamedTuple):
    """Rows [B, S, D], and which of them each query attends to."""

    kv: jax.Array
    selection: Selection

    def followed_by(self, ranged: "Keys | None") -> "Keys":
        """Both sets under one softmax. The second is selected by ranges alone."""
        if ranged is None:
            return self
        rows, own = self.kv.shape[1], self.selection
        selection = dataclasses.replace(
            own,
            indices=jax.tree.map(lambda listed: jnp.where(listed < rows, listed, -1), own.indices),
            ranges=own.ranges + jax.tree.map(lambda bound: bound + rows, ranged.selection.ranges),
            longest_ranges=own.longest_ranges + ranged.selection.longest_ranges,
        )
        return Keys(jnp.concatenate([self.kv, ranged.kv], axis=1), selection)
