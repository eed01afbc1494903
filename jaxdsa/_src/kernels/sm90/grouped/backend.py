"""`SparseAttentionBackend` on Hopper: the choice of kernels, padding, and chunks of queries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.kernels.common.family import beyond_limits
from jaxdsa._src.kernels.common.kv_tiles import TiledSelection, tile_selection
from jaxdsa._src.kernels.common.launch import launches_kernels, pad_to, round_up, unfold
from jaxdsa._src.kernels.common.tiles import TILE
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.grouped import by_block
from jaxdsa._src.kernels.sm90.grouped.by_block import Pairs, attend_by_block, gradients_by_block
from jaxdsa._src.kernels.sm90.grouped.by_query import (
    HEAD_MULTIPLE,
    attend_by_query,
    gradients_by_query,
)
from jaxdsa._src.kernels.sm90.scatter import Scatter, scatter_add_rows
from jaxdsa._src.sequence.blocks import HeadLists
from jaxdsa._src.sequence.selection import Selection, sort_rows

WIDEST_HEAD, LARGEST_GROUP = 256, 64
_SMALLEST_SHARED_BLOCK = 32  # Smaller ones would be mostly padding in `by_block`.
_CHUNK_BYTES = 2_200_000_000
_CACHED_BYTES, _SHORTEST_PART = 24_000_000, 2  # Of rows with their gradients, and in tiles.


def declines(dtype: Any, *, key_dim: int, value_dim: int, group: int) -> str | None:
    if group > LARGEST_GROUP:
        return f"the kernels take at most {LARGEST_GROUP} heads for a key head, not {group}"
    return beyond_limits(dtype, key=(key_dim, WIDEST_HEAD), value=(value_dim, WIDEST_HEAD))


class _Sizes(NamedTuple):
    """After padding."""

    block: int | None  # If queries are taken block by block.
    key_heads: int
    group: int
    dim: int
    value_dim: int

    @classmethod
    def of(cls, query: Any, key: Any, value: Any, selection: Selection, ordered: bool) -> "_Sizes":
        (size, *_), key_heads = (*selection.longest_ranges, 1), key.shape[2]
        group, dims = (
            query.shape[2] // key_heads,
            [round_up(x.shape[3], TILE) for x in (key, value)],
        )
        shares = size >= _SMALLEST_SHARED_BLOCK and query.shape[1] > 1 and not ordered
        if shares and max(dims) <= by_block.WIDTH:
            return cls(size, key_heads, max(pl.next_power_of_2(group), 8), *[by_block.WIDTH] * 2)
        return cls(None, key_heads, round_up(group, HEAD_MULTIPLE), *dims)

    def rows(self, key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        flat = zip((key, value), (self.dim, self.value_dim), strict=True)
        key, value = (pad_to(lax.collapse(x, 0, 3), x[..., 0].size, width) for x, width in flat)
        return key, value

    def grouped(self, x: jax.Array, *width: int, fill: float = 0) -> jax.Array:
        """[n, H, ...] to [n, Hk, G, ...]."""
        x = x.reshape(len(x), self.key_heads, -1, *x.shape[2:])
        return pad_to(x, len(x), self.key_heads, self.group, *width, fill=fill)

    def like(self, x: jax.Array, query: jax.Array, *width: int) -> jax.Array:
        """From [chunks, n, Hk, G, ...] to the caller's [B, T, H, ...]."""
        heads = lax.collapse(fold_batch(x)[:, :, : query.shape[2] // self.key_heads], 1, 3)
        return unfold(heads, (*query.shape[:3], *width))

    def query_bytes(self, lists: HeadLists, parts: int = 1) -> int:
        if self.block is not None:
            return self.key_heads * lists.slots // self.block * self.group * 2 * self.dim
        return self.key_heads * (8 * lists.slots + 8 * parts * self.group * self.dim)


@launches_kernels
def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    selection: Selection,
    sinks: jax.Array,
    *,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    sizes, lists = _Sizes.of(query, key, value, selection, False), HeadLists.of(selection, key)
    rows = sizes.rows(key, value)

    def run(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        own, queries, sink = chunk(number)
        queries = sizes.grouped(queries, sizes.dim)
        if sizes.block is None:
            given = fold_batch(queries.swapaxes(0, 1)), *rows, _tiled(own.rows(sizes.key_heads))
            out, lse = (_by_query(x, sizes) for x in attend_by_query(*given, scale))
            out = out.mT
        else:
            pairs, used, options = _pairs(own, sizes, scale)
            out, lses = attend_by_block(lax.collapse(queries, 0, 3), *rows, pairs, **options)
            lses = jnp.where(used[..., None], lses.reshape(*used.shape, -1), -jnp.inf)
            lse = jax.nn.logsumexp(lses, axis=2)
            weights = lax.optimization_barrier(jnp.exp(lses - lse[:, :, None]))
            out = _summed(out.reshape(*lses.shape, -1) * weights[..., None], used)
        kept = jnp.where(lse == -jnp.inf, 0, jax.nn.sigmoid(lse - sizes.grouped(sink)))
        return (out * kept[..., None]).astype(query.dtype), lse

    arrays = lists, fold_batch(query), sinks.astype(jnp.float32).repeat(query.shape[1], axis=0)
    chunks, _, chunk = _chunks(arrays, sizes.query_bytes(lists))
    out, lse = lax.map(run, jnp.arange(chunks))
    return sizes.like(out, query, value.shape[3]), sizes.like(lse, query)


@launches_kernels
def backward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    selection: Selection,
    d_out: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    *,
    scale: float,
    repeatable: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    sizes, lists = _Sizes.of(query, key, value, selection, repeatable), HeadLists.of(selection, key)
    rows, width = sizes.rows(key, value), sizes.dim + sizes.value_dim
    # Blocks take one part of all lists after another, so that the rows in use fit in L2.
    tiles = pl.cdiv(lists.slots, TILE)
    parts = max(min(6 * width * key.shape[1] // _CACHED_BYTES, tiles // _SHORTEST_PART), 1)
    parts = 1 if repeatable else parts

    def run(number: jax.Array, d_kv: Scatter) -> jax.Array:
        own, queries, d_outs, lses, deltas = chunk(number)
        given = [sizes.grouped(queries, sizes.dim), sizes.grouped(d_outs, sizes.value_dim)]
        given += [sizes.grouped(jnp.where(lses == -jnp.inf, jnp.inf, lses), fill=jnp.inf)]
        given += [sizes.grouped(deltas)]
        if sizes.block is not None:
            pairs, used, options = _pairs(own, sizes, scale)
            given = [lax.collapse(x, 0, 3) for x in given]
            terms = gradients_by_block(given, *rows, pairs, d_kv, **options)
            return _summed(terms.reshape(*used.shape, -1, sizes.dim), used).astype(query.dtype)
        ids = own.rows(sizes.key_heads)
        if parts > 1 and selection.indices is not None:
            descends = ((ids[..., 1:] >= 0) & (ids[..., 1:] < ids[..., :-1])).any()
            ids = lax.cond(descends, sort_rows, lambda x: x, ids)
        given = [x.swapaxes(0, 1) for x in given]
        terms = gradients_by_query(given, *rows, _in_parts(ids, parts), d_kv, scale)
        sums = terms.reshape(sizes.key_heads, parts, -1, *terms.shape[1:]).sum(axis=1)
        return sums.swapaxes(0, 1).mT.astype(query.dtype)

    size = sizes.query_bytes(lists, parts) + repeatable * sizes.key_heads * tiles * TILE * 2 * width
    chunks, count, chunk = _chunks((lists, *map(fold_batch, (query, d_out, lse, delta))), size)
    like: Any = jax.ShapeDtypeStruct((len(rows[0]), width), key.dtype)
    d_kv, d_query = scatter_add_rows(like, run, chunks, count * sizes.key_heads * tiles, repeatable)
    d_key, d_value = jnp.split(d_kv.reshape(*key.shape[:3], width), [sizes.dim], axis=3)
    return (
        sizes.like(d_query, query, query.shape[3]),
        d_key[..., : key.shape[3]],
        d_value[..., : value.shape[3]],
    )


def _chunks(arrays: Any, query_bytes: int) -> tuple[int, int, Callable[[jax.Array], Any]]:
    """How many there are, their size, and a function that gives one. Added queries list nothing."""
    total = len(jax.tree.leaves(arrays)[0])
    size = pl.cdiv(total, pl.next_power_of_2(pl.cdiv(total * query_bytes, _CHUNK_BYTES)))

    def split(x: jax.Array) -> jax.Array:
        fill = -1 if x.dtype == jnp.int32 else 0
        x = pad_to(x, round_up(total, size), *x.shape[1:], fill=fill)
        return x.reshape(-1, size, *x.shape[1:])

    arrays = jax.tree.map(split, arrays)
    return pl.cdiv(total, size), size, lambda number: jax.tree.map(lambda x: x[number], arrays)


def _tiled(ids: jax.Array) -> TiledSelection:
    """[n, Hk, slots] in the order of the blocks: by key head, and then by query."""
    return tile_selection(Selection(fold_batch(ids.swapaxes(0, 1))[None]), 2**31 - 1)


def _in_parts(ids: jax.Array, parts: int) -> TiledSelection:
    """With a span for each key head, part and query.

    A part takes the tiles that end in one stretch of the rows. Any list is covered exactly once,
    but only an ascending one stays within those stretches.
    """
    if parts == 1:
        return _tiled(ids)
    tiles, span = _tiled(ids)
    last = tiles.max(axis=2)
    low, high = last.min(where=last >= 0, initial=2**31 - 1), last.max()
    part = jnp.where(last < 0, parts, (last - low) // (jnp.maximum(high - low, 0) // parts + 1))
    before = (part[:, None] < jnp.arange(parts)[None, :, None]).sum(axis=2)
    counts = jnp.diff(before, append=span[:, 1:])
    spans = jnp.stack([span[:, :1] + before, counts], axis=2).reshape(ids.shape[1], -1, parts, 2)
    return TiledSelection(tiles, spans.swapaxes(1, 2).reshape(-1, 2))


def _by_query(x: jax.Array, sizes: _Sizes) -> jax.Array:
    return x.reshape(sizes.key_heads, -1, *x.shape[1:]).swapaxes(0, 1)


def _pairs(lists: HeadLists, sizes: _Sizes, scale: float) -> tuple[Pairs, jax.Array, Any]:
    """Also which of the slots [n, Hk, K] are used, and the kernels' options."""
    ((start, stop),) = lists.selection.ranges
    first_keys = lists.folded(jnp.where(start < stop, start, -1), sizes.key_heads)
    seen = jnp.broadcast_to(stop - start, first_keys.shape)
    options = {"size": sizes.block, "stride": sizes.key_heads, "scale": scale}
    return Pairs.of(fold_batch(first_keys), fold_batch(seen), sizes.group), first_keys >= 0, options


def _summed(terms: jax.Array, used: jax.Array) -> jax.Array:
    """[n, Hk, K, G, D] over its slots. The kernels leave unused ones unwritten."""
    sums = jnp.where(used[..., None, None], terms, 0).sum(axis=2, dtype=jnp.float32)
    return ptx.read_scattered(sums)
