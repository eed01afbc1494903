"""`SparseMlaBackend` on every GPU from the A100 on: padding, chunks of tokens, and launches.

A block has no room for a token's queries, their sums and a KV tile at once. So each product has a
kernel of its own, and P and dS pass between them through global memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.base.arrays import d_out_dot_out, fold_batch
from jaxdsa._src.kernels.common.kv_tiles import most_steps, tile_selection
from jaxdsa._src.kernels.common.launch import (
    fold_and_pad,
    launches_kernels,
    pad_to,
    round_up,
    unfold,
)
from jaxdsa._src.kernels.common.scatter import Scatter
from jaxdsa._src.kernels.common.sparse import limits
from jaxdsa._src.kernels.common.sparse.rotation import Rotation
from jaxdsa._src.kernels.common.sparse.step import attend_in_splits
from jaxdsa._src.kernels.common.sparse.targets import BLOCK_TILES, log_targets
from jaxdsa._src.kernels.common.splits import merge_splits, split_count
from jaxdsa._src.kernels.common.tiles import BLOCK, TILE, sm_count
from jaxdsa._src.kernels.portable.scatter import scatter_add_rows
from jaxdsa._src.kernels.portable.sparse.chunks import Chunk, block_heads
from jaxdsa._src.kernels.portable.sparse.kv_gradients import add_kv_gradients
from jaxdsa._src.kernels.portable.sparse.step import attend_tiles
from jaxdsa._src.kernels.portable.sparse.sums import sum_rows
from jaxdsa._src.kernels.portable.sparse.weights import compute_ds, online_softmax, recompute_p
from jaxdsa._src.sequence.rope import rotate_last
from jaxdsa._src.sequence.selection import Selection

# Room for the P and dS of one chunk of tokens, and with repeatable sums for its dKV tiles too.
_CHUNK_BYTES = 1_200_000_000

declines = limits.declines


@launches_kernels
def forward(
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    sinks: jax.Array,
    inverse_angles: jax.Array | None,
    *,
    scale: float,
    value_dim: int,
) -> tuple[jax.Array, jax.Array]:
    batch, tokens, heads, _ = query.shape
    head_groups, tiles = batch * pl.cdiv(heads, TILE), most_steps(selection)
    if tokens == 1 and head_groups * tiles <= 2 * sm_count():
        return _short_step(query, kv, selection, sinks, inverse_angles, scale, value_dim)
    splits = split_count(head_groups, tiles * TILE, 1)
    if tokens == 1 and splits > 1:
        attend = functools.partial(forward, scale=scale, value_dim=value_dim)
        return attend_in_splits(attend, splits, query, kv, selection, sinks, inverse_angles)
    rotation = None if inverse_angles is None else Rotation.of(-inverse_angles, value_dim)
    out, lse, _ = _attend(query, kv, selection, sinks, rotation, scale, value_dim)
    return out, lse


def _short_step(
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    sinks: jax.Array,
    inverse_angles: jax.Array | None,
    scale: float,
    value_dim: int,
) -> tuple[jax.Array, jax.Array]:
    heads = query.shape[2]
    padded_heads, dim, padded_value_dim = _padded_sizes(heads, query.shape[3], value_dim)
    padded = fold_and_pad(query, padded_heads, dim), fold_and_pad(kv, dim)
    out, lse = attend_tiles(*padded, selection.folded(kv.shape[1]), scale, padded_value_dim)
    out = out[:, :, :heads, :value_dim].astype(jnp.float32)
    out, lse = merge_splits(out, lse[:, :, :heads], sinks)
    if inverse_angles is not None:
        out = rotate_last(out, -inverse_angles)
    return out.astype(query.dtype), lse


@launches_kernels
def forward_with_targets(
    query: jax.Array, kv: jax.Array, indices: jax.Array, *, scale: float, value_dim: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """P is in memory anyway, so the targets need no second product of queries and keys."""
    no_sinks = jnp.full((len(query), query.shape[2]), -jnp.inf)
    given = query, kv, Selection(indices), no_sinks, None
    out, lse, targets = _attend(*given, scale, value_dim, with_targets=True)
    return out, lse, unfold(fold_batch(targets), indices.shape)


def _attend(
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    sinks: jax.Array,
    rotation: Rotation | None,
    scale: float,
    value_dim: int,
    with_targets: bool = False,
) -> tuple[jax.Array, jax.Array, Any]:
    """The output, the LSE, and each chunk's targets if they are wanted."""
    per_head, tiles = query.shape[:3], most_steps(selection)
    heads, dim, padded_value_dim = _padded_sizes(query.shape[2], query.shape[3], value_dim)
    tiled = tile_selection(selection, kv.shape[1])
    query, kv = fold_and_pad(query, heads, dim), fold_and_pad(kv, dim)
    sinks = pad_to(sinks, len(sinks), heads)
    size = _chunk_size(len(query), tiles * TILE * 2 * heads)
    if with_targets:
        size = round_up(size, BLOCK_TILES)
    out = jax.new_ref(lax.empty((len(query), heads, padded_value_dim), query.dtype))

    def run(number: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        chunk = Chunk(tiled, number * size, size, tiles, heads)
        softmax = online_softmax(chunk, query, kv, sinks, scale)
        sum_rows(chunk, softmax.p, kv, range(0, padded_value_dim, BLOCK), out, softmax, rotation)
        if not with_targets:
            return softmax.lse, None
        return softmax.lse, log_targets(softmax.p, softmax.maxima, softmax.lse[:, : per_head[2]])

    lse, targets = lax.map(run, jnp.arange(pl.cdiv(len(query), size)))
    return (
        unfold(jax.freeze(out), (*per_head, value_dim)),
        unfold(fold_batch(lse), per_head),
        targets,
    )


@launches_kernels
def backward(
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    d_out: jax.Array,
    out: jax.Array | None,
    lse: jax.Array,
    delta: jax.Array,
    inverse_angles: jax.Array | None,
    *,
    scale: float,
    repeatable: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    query_shape, kv_shape, tiles = query.shape, kv.shape, most_steps(selection)
    heads, dim, value_dim = _padded_sizes(query.shape[2], query.shape[3], d_out.shape[3])
    from_out = jnp.zeros_like(delta) if out is None else d_out_dot_out(d_out, out)
    tiled = tile_selection(selection, kv.shape[1])
    query, kv = fold_and_pad(query, heads, dim), fold_and_pad(kv, dim)
    d_out = fold_and_pad(rotate_last(d_out, inverse_angles), heads, value_dim)
    # A padded head has an infinite LSE, hence P = 0.
    lse, delta = fold_and_pad(lse, heads, fill=jnp.inf), fold_and_pad(delta + from_out, heads)
    head_groups = heads // block_heads(heads)
    slot_bytes = 4 * heads + (2 * dim * head_groups if repeatable else 0)
    size = _chunk_size(len(query), tiles * TILE * slot_bytes)
    d_query = jax.new_ref(lax.empty(query.shape, query.dtype))
    of_values, of_keys_alone = range(0, value_dim, BLOCK), range(value_dim, dim, TILE)

    def run(number: jax.Array, d_kv: Scatter) -> None:
        chunk = Chunk(tiled, number * size, size, tiles, heads)
        p = recompute_p(chunk, query, kv, lse, scale)
        ds = compute_ds(chunk, d_out, kv, p, delta, scale)
        sum_rows(chunk, ds, kv, of_values, d_query)
        add_kv_gradients(chunk, [(ds, query), (p, d_out)], of_values, d_kv)
        if of_keys_alone:
            sum_rows(chunk, ds, kv, of_keys_alone, d_query)
            add_kv_gradients(chunk, [(ds, query)], of_keys_alone, d_kv)

    chunks = pl.cdiv(len(query), size)
    d_kv, _ = scatter_add_rows(kv, run, chunks, size * head_groups * tiles, repeatable)
    return unfold(jax.freeze(d_query), query_shape), unfold(d_kv, kv_shape), from_out


def _chunk_size(tokens: int, token_bytes: int) -> int:
    """Whole waves of blocks if one fits, so that no SM is idle at the end of a launch."""
    size = max(1, _CHUNK_BYTES // token_bytes)
    if size > sm_count():
        size -= size % sm_count()
    return min(size, tokens)


def _padded_sizes(heads: int, dim: int, value_dim: int) -> tuple[int, int, int]:
    value_dim = round_up(value_dim, BLOCK)
    return round_up(heads, TILE), max(value_dim, round_up(dim, TILE)), value_dim
