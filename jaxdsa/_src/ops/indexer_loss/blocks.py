"""The loss over blocks of rows, from a backend that knows only rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdsa._src.contracts.indexer_loss import IndexerLossBackend
from jaxdsa._src.sequence import bits
from jaxdsa._src.sequence.selection import Ranges, Selection


@dataclasses.dataclass(frozen=True)
class OverBlocks:
    """A backend whose attention keys hold a block's rows side by side, [..., size * D].

    A block's target is the sum of its rows'. With index keys [B, S, size, E], the one index head
    scores a block by its largest product, and has no ReLU.
    """

    rows: IndexerLossBackend
    size: int

    def declines(self, dtype: DTypeLike, *, key_dim: int, index_dim: int) -> str | None:
        return self.rows.declines(dtype, key_dim=key_dim, index_dim=index_dim)

    def log_targets(
        self, query: jax.Array, kv: jax.Array, selection: Selection, lse: jax.Array, *, scale: float
    ) -> jax.Array:
        kv, listed = kv.reshape(len(kv), -1, query.shape[3]), self._listed(selection)
        terms = self.rows.log_targets(query, kv, listed, lse, scale=scale)
        return jax.nn.logsumexp(self._by_block(terms), axis=3)

    def index_scores(
        self, query: jax.Array, key: jax.Array, selection: Selection, weights: jax.Array
    ) -> jax.Array:
        if key.ndim == 3:
            return self.rows.index_scores(query, key, selection, weights)
        return self._row_scores(query, key, selection, weights).max(axis=3)

    def index_gradients(
        self,
        query: jax.Array,
        key: jax.Array,
        selection: Selection,
        weights: jax.Array,
        d_scores: jax.Array,
        *,
        repeatable: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        given = query, key, selection, weights
        if key.ndim == 4:
            blocks = jnp.asarray(selection.indices)
            best = lax.argmax(self._row_scores(*given), 3, jnp.int32)
            rows = Selection(jnp.where(blocks < 0, -1, blocks * self.size + best))
            given = _signed(query), lax.collapse(key, 1, 3), rows, _signed(weights)
        return _unsigned(self.rows.index_gradients(*given, d_scores, repeatable=repeatable), key)

    def patch_log_targets(
        self,
        query: jax.Array,
        key: jax.Array,
        ranges: Ranges,
        lse: jax.Array,
        mask: jax.Array | None = None,
        *,
        scale: float,
    ) -> jax.Array:
        key = lax.collapse(key.reshape(*key.shape[:3], self.size, -1).swapaxes(2, 3), 1, 3)
        if mask is not None:
            mask = bits.pack(bits.unpack(mask, jnp.arange(key.shape[1]) // self.size))
        terms = self.rows.patch_log_targets(query, key, self._spans(ranges), lse, mask, scale=scale)
        return jax.nn.logsumexp(self._by_block(terms), axis=3)

    def patch_scores(
        self, query: jax.Array, key: jax.Array, ranges: Ranges, weights: jax.Array
    ) -> jax.Array:
        if key.ndim == 3:
            return self.rows.patch_scores(query, key, ranges, weights)
        given = self._patch_of_rows(query, key, ranges, weights)
        return self._by_block(self.rows.patch_scores(*given)).max(axis=3)

    def patch_gradients(
        self,
        query: jax.Array,
        key: jax.Array,
        ranges: Ranges,
        weights: jax.Array,
        d_scores: jax.Array,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        if key.ndim == 3:
            return self.rows.patch_gradients(query, key, ranges, weights, d_scores)
        given = self._patch_of_rows(query, key, ranges, weights)
        best = self._by_block(self.rows.patch_scores(*given)).argmax(axis=3)
        d_rows = lax.collapse(d_scores[..., None] * jax.nn.one_hot(best, self.size), 2)
        return _unsigned(self.rows.patch_gradients(*given, d_rows), key)

    def _by_block(self, per_row: jax.Array) -> jax.Array:
        return per_row.reshape(*per_row.shape[:2], -1, self.size)

    def _listed(self, selection: Selection) -> Selection:
        blocks = jnp.asarray(selection.indices)[..., None]
        rows = blocks * self.size + jnp.arange(self.size, dtype=jnp.int32)[None, None, None]
        return Selection(lax.collapse(jnp.where(blocks < 0, -1, rows), 2))

    def _spans(self, ranges: Ranges) -> Ranges:
        return ranges[0] * self.size, ranges[1] * self.size

    def _row_scores(self, query: Any, key: Any, selection: Selection, weights: Any) -> jax.Array:
        given = _signed(query), lax.collapse(key, 1, 3), self._listed(selection), _signed(weights)
        return self._by_block(self.rows.index_scores(*given))

    def _patch_of_rows(
        self, query: Any, key: Any, ranges: Ranges, weights: Any
    ) -> tuple[jax.Array, jax.Array, Ranges, jax.Array]:
        return _signed(query), lax.collapse(key, 1, 3), self._spans(ranges), _signed(weights)


def _signed(one_head: jax.Array) -> jax.Array:
    """A second head undoes the ReLU: x = relu(x) - relu(-x)."""
    return jnp.concatenate([one_head, -one_head], axis=2)


def _unsigned(gradients: Any, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    if key.ndim == 3:
        return gradients
    d_query, d_weights = (x[:, :, :1] - x[:, :, 1:] for x in gradients[::2])
    return d_query, gradients[1].reshape(key.shape), d_weights
