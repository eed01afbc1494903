"""Two ways for a piece of queries to attend to their selected rows, with one result.

Absorbed queries meet the rows themselves. Expanded heads are narrower, and meet every row of a
window under a mask, which is less work near a document's start.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.base.arrays import made_in_order, wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.contracts.causal_attention import CausalAttentionBackend
from jaxdsa._src.contracts.costs import Costs
from jaxdsa._src.contracts.indexer_loss import IndexerLossBackend
from jaxdsa._src.ops.latent.maps import HeadMaps
from jaxdsa._src.ops.sparse_mla.core import SparseMlaOptions
from jaxdsa._src.sequence import bits
from jaxdsa._src.sequence.selection import Ranges, Selection

_MOST_PAIRS = 2**29
_MOST_WEIGHTS = 2**31  # The most softmax weights that the attention may store for the targets.


@dataclasses.dataclass(frozen=True)
class LatentOptions:
    attention: SparseMlaOptions
    dense: CausalAttentionBackend | None  # Without it, all queries are absorbed.
    loss: IndexerLossBackend | None  # With it, the indexer's targets are found too.
    costs: Costs


class Piece(NamedTuple):
    """Some neighbouring queries [1, P, ...], and all rows [1, S, ...]."""

    query: jax.Array
    indices: jax.Array  # Within `visible`, or -1.
    visible: Ranges
    kv: jax.Array
    maps: HeadMaps

    @property
    def window(self) -> int:
        """How many consecutive rows the expanded form attends to."""
        return min(sum(self.indices.shape[1:]), self.kv.shape[1])

    def is_cheaper_expanded(self, costs: Costs) -> jax.Array | None:
        """Whether to expand this piece, or None if its sizes rule that out.

        Its lists must ascend, because a list may name a row twice and a mask cannot.
        """
        if self.indices.shape[1] * self.window > _MOST_PAIRS:
            return None
        (start, stop), rows = self.visible, self.indices.astype(jnp.uint32)
        ascends = ((rows[..., 1:] > rows[..., :-1]) | (self.indices[..., 1:] < 0)).all()
        fits = (start == stop) | (stop - self.first_row() <= self.window)
        seen = (stop - start).astype(jnp.float32)
        listed = jnp.minimum(seen, rows.shape[2])
        return ascends & fits.all() & (seen.sum() <= self.break_even(costs) * listed.sum())

    def break_even(self, costs: Costs) -> float:
        """The cost of an absorbed pair of a query and a row, over that of an expanded one."""
        (row, heads, key), (latent, _, value) = self.maps.key.shape, self.maps.value.shape
        absorbed = (heads + costs.listed_row) * (row + latent)
        return absorbed / (costs.masked_channel * heads * (key + value))

    def first_row(self) -> jax.Array:
        """The window's first row."""
        start, stop = self.visible
        return start.min(where=start < stop, initial=self.kv.shape[1] - self.window)

    def no_sinks(self) -> jax.Array:
        query = self.query
        return jnp.full_like(query, -jnp.inf, wide_type(query.dtype), (1, query.shape[2]))


class Attended(NamedTuple):
    kept: jax.Array  # [1, P, H, latent]: a form's own output, from which it makes the values.
    lse: jax.Array
    log_targets: jax.Array | None  # [1, P, K]


class Gradients(NamedTuple):
    query: jax.Array
    kv: jax.Array  # The sums so far, in float32.
    maps: HeadMaps  # Sums in float32 too.


def _plus(sums: Any, terms: Any) -> Any:
    """Adds a piece's terms. The first piece has no sums, since zeros would be one more array."""
    if not jax.tree.leaves(sums):
        return jax.tree.map(lambda x: x.astype(wide_type(x.dtype)), terms)
    return jax.tree.map(jnp.add, sums, terms)


class Absorbed:
    @staticmethod
    def forward(options: LatentOptions, piece: Piece) -> Attended:
        backend, given = options.attention.backend, (piece.maps.absorb(piece.query), piece.kv)
        sizes: Any = {"scale": options.attention.scale, "value_dim": options.attention.value_dim}
        selection, targets = Selection(piece.indices), None
        if options.loss is None or piece.indices.size * piece.query.shape[2] > _MOST_WEIGHTS:
            out, lse = backend.forward(*given, selection, piece.no_sinks(), None, **sizes)
        else:
            out, lse, targets = backend.forward_with_targets(*given, piece.indices, **sizes)
        if options.loss is not None and targets is None:
            targets = options.loss.log_targets(*given, selection, lse, scale=sizes["scale"])
        return Attended(out.astype(piece.query.dtype), lse, targets)

    @staticmethod
    def values(maps: HeadMaps, kept: jax.Array) -> jax.Array:
        return maps.values_of(kept)

    @staticmethod
    def backward(
        options: LatentOptions, piece: Piece, found: Attended, d_values: Any, d_lse: Any, *sums: Any
    ) -> Gradients:
        attention = options.attention
        absorbed, to_query = jax.vjp(HeadMaps.absorb, piece.maps, piece.query)
        of_values, d_out = jax.vjp(HeadMaps.values_of, piece.maps, found.kept)[1](d_values)
        d_absorbed, d_kv, _ = attention.backend.backward(
            absorbed,
            piece.kv,
            Selection(piece.indices),
            d_out,
            found.kept,
            found.lse,
            -d_lse,
            None,
            scale=attention.scale,
            repeatable=attention.repeatable,
        )
        of_keys, d_query = to_query(d_absorbed.astype(absorbed.dtype))
        return Gradients(d_query, *_plus(sums, (d_kv, HeadMaps(of_keys.key, of_values.value))))


class _Window(NamedTuple):
    rows: jax.Array
    slots: jax.Array  # The lists within it.
    ranges: Ranges
    mask: jax.Array

    @classmethod
    def of(cls, piece: Piece) -> "_Window":
        first, size = piece.first_row(), piece.window
        slots = jnp.where(piece.indices < 0, -1, piece.indices - first)
        start, stop = (jnp.clip(bound - first, 0, size) for bound in piece.visible)
        mask = bits.of_lists(slots, (start, stop), size)
        return cls(lax.dynamic_slice_in_dim(piece.kv, first, size, 1), slots, (start, stop), mask)


class Expanded:
    @staticmethod
    def forward(options: Any, piece: Piece) -> Attended:
        window, query, scale = _Window.of(piece), piece.query, options.attention.scale
        (key, value), targets = piece.maps.expand(window.rows), None
        out, lse = options.dense.forward(
            query, key, value, window.ranges, piece.no_sinks(), window.mask, scale=scale
        )
        if options.loss is not None:
            given = query, key, window.ranges, lse, window.mask
            of_pairs = options.loss.patch_log_targets(*given, scale=scale)
            targets = jnp.take_along_axis(of_pairs, window.slots, axis=2, mode="clip")
        # Both branches of a `cond` must give one shape, so the output is put at the start of an
        # array of the absorbed form's size.
        shape = *out.shape[:3], len(piece.maps.value)
        room = varying_like(lax.empty((math.prod(shape),), query.dtype), out)
        kept = lax.dynamic_update_slice(room, out.astype(query.dtype).ravel(), (0,))
        return Attended(kept.reshape(shape), lse, targets)

    @staticmethod
    def values(maps: HeadMaps, kept: jax.Array) -> jax.Array:
        shape = *kept.shape[:3], maps.value.shape[2]
        return kept.ravel()[: math.prod(shape)].reshape(shape)

    @staticmethod
    def backward(
        options: Any, piece: Piece, found: Attended, d_values: Any, d_lse: Any, *sums: Any
    ) -> Gradients:
        window, first, dtype = _Window.of(piece), piece.first_row(), piece.query.dtype
        expanded, pull_back = jax.vjp(HeadMaps.expand, piece.maps, window.rows)
        delta = (d_values.astype(found.lse.dtype) * Expanded.values(piece.maps, found.kept)).sum(3)
        d_query, *d_expanded = options.dense.backward(
            piece.query,
            *expanded,
            window.ranges,
            d_values,
            found.lse,
            made_in_order(delta) - d_lse,
            window.mask,
            scale=options.attention.scale,
            repeatable=options.attention.repeatable,
        )
        d_maps, d_rows = pull_back(tuple(x.astype(dtype) for x in d_expanded))
        d_kv = jnp.zeros_like(piece.kv, wide_type(dtype)) if sums[0] is None else sums[0]
        d_rows += lax.dynamic_slice_in_dim(d_kv, first, piece.window, 1)
        d_kv = lax.dynamic_update_slice_in_dim(d_kv, d_rows, first, 1)
        return Gradients(d_query.astype(dtype), d_kv, _plus(sums[1], d_maps))
