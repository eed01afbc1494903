"""What a backend of `indexer_loss` provides."""

from typing import Any, Protocol

import jax

from jaxdsa._src.sequence.selection import Ranges, Selection


class IndexerLossBackend(Protocol):
    """Results are [B, T, K] for listed keys, and [B, T, S] for a patch, in which each query sees a
    range as in `CausalAttentionBackend`. Both are arbitrary where a query has no key.
    """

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

    def patch_log_targets(
        self,
        query: jax.Array,
        key: jax.Array,
        ranges: Ranges,
        lse: jax.Array,
        mask: jax.Array | None = None,
        /,
        *,
        scale: float,
    ) -> jax.Array:
        """As `log_targets`, for keys with heads.

        Results outside a `mask` are arbitrary, and a large logit there costs the rest no precision.
        """

    def patch_scores(
        self, query: jax.Array, key: jax.Array, ranges: Ranges, weights: jax.Array, /
    ) -> jax.Array: ...

    def patch_gradients(
        self,
        query: jax.Array,
        key: jax.Array,
        ranges: Ranges,
        weights: jax.Array,
        d_scores: jax.Array,
        /,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """All inputs are finite, and `d_scores` is 0 outside the ranges. It is repeatable."""
