"""The matrices between a latent's rows and each head's own keys and values."""

from typing import NamedTuple

import jax
from jax import lax

from jaxdsa._src.base.arrays import project_groups


class HeadMaps(NamedTuple):
    """A row is a latent, and then the channels that all keys share."""

    key: jax.Array  # [row width, H, key width]
    value: jax.Array  # [latent, H, value width]

    def expand(self, kv: jax.Array) -> tuple[jax.Array, ...]:
        """Each head's keys and values."""
        return tuple(
            (kv[..., : len(x)] @ lax.collapse(x, 1)).reshape(*kv.shape[:2], *x.shape[1:])
            for x in self
        )

    def absorb(self, query: jax.Array) -> jax.Array:
        """A query for the rows themselves."""
        return project_groups(query, self.key.transpose(2, 1, 0))

    def values_of(self, latents: jax.Array) -> jax.Array:
        return project_groups(latents, self.value)
