"""What a backend of `indexer_loss` provides."""

from typing import Any, Protocol

import jax

from jaxdsa._src.sequence.selection import Selection


class LossBackend(Protocol):
    """For listed keys. Results per slot are [B, T, K], and arbitrary where a slot holds no key."""

    def declines(self, dtype: Any, *, key_dim: int, index_dim: int) -> str | None: ...

    def log_targets(
        self,
        query: jax.Array,
        kv: jax.Array,
        selection: Selection,
        lse: jax.Array,
        /,
        *,
        scale: float,
    ) -> jax.Array:
        """Per slot, the log of the attention's P, summed over the heads."""

    def index_scores(
        self, query: jax.Array, key: jax.Array, selection: Selection, weights: jax.Array, /
    ) -> jax.Array:
        """Per slot, the indexer's score."""

    def index_gradients(
        self,
        query: jax.Array,
        key: jax.Array,
        selection: Selection,
        weights: jax.Array,
        d_scores: jax.Array,
        /,
        *,
        repeatable: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The gradients of `index_scores` for query, key and weights, in float32."""
