"""Sparse attention for grouped heads, query by query, with the keys on the long side: Sᵀ = K Qᵀ.

A block is one warpgroup, for one key head of one query. It has one buffer for K and one for V, and
gathers into each while it works on the other. Several blocks share an SM. L2 and HBM bound it:
forward through the gathers, and backward through the atomic adds to dK and dV.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.grouped import HEAD_MULTIPLE
from jaxdsa._src.kernels.common.kv_tiles import KvTiles, TiledSelection, mask_bias
from jaxdsa._src.kernels.common.scatter import Scatter
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    LOG2_E,
    LOWEST,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    block_coordinates,
    down_rows,
    full,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.toolkit import View, columns, launch, mma_sum, transposed

_MOST_QUERY_ELEMENTS = 8192  # Of Q and dO together, which fit beside the widest K and V.


def block_heads(group: int, dim: int, value_dim: int) -> int:
    """How many of a group's heads one block takes."""
    if group * (dim + value_dim) <= _MOST_QUERY_ELEMENTS:
        return group
    return HEAD_MULTIPLE


def attend_by_query(
    query: jax.Array, key: jax.Array, value: jax.Array, selection: TiledSelection, scale: float
) -> tuple[jax.Array, jax.Array]:
    """[N, G, D], [S, D] and [S, Dv] give Oᵀ [N, Dv, G] and the LSE, both in float32."""
    (items, group, dim), value_dim = query.shape, value.shape[1]
    heads = block_heads(group, dim, value_dim)

    def grouped_attention_forward(*refs: Ref) -> None:
        query, key, value, selection, out, lse, keys, values, q_tile, p_tile = refs
        item, head_group = block_coordinates(items, group // heads)
        kv_tiles, own = KvTiles.of(selection, item), pl.ds(head_group * heads, heads)
        first_ids = kv_tiles.to_gather(0, ptx.IDS_LAYOUT)
        ptx.copy_rows(query.at[item], head_group * heads, q_tile)
        _gather(key, first_ids, keys)
        _gather(value, first_ids, values)
        ptx.wait_for_copies(1)
        ptx.sync_warpgroup()

        def step(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (o, total, top), next_ids = carry, kv_tiles.to_gather(index + 1, ptx.IDS_LAYOUT)
            bias = across_columns(mask_bias(kv_tiles.load(index, PER_ROW)), heads)
            s = mma_sum([(keys, transposed(q_tile))]) * (scale * LOG2_E) + bias
            ptx.sync_warpgroup()  # Every warp is done with K.
            _gather(key, next_ids, keys)
            higher = jnp.maximum(top, plgpu.layout_cast(s.max(axis=0), PER_COLUMN))
            p, kept = jnp.exp2(s - down_rows(higher, TILE)), jnp.exp2(top - higher)
            weights = _as_right_operand(p, p_tile)
            ptx.wait_for_copies(1)
            ptx.sync_warpgroup()  # V and P are there.
            o = mma_sum([(transposed(values), weights)], plus=o * down_rows(kept, value_dim))
            ptx.sync_warpgroup()  # Every warp is done with both.
            _gather(value, next_ids, values)
            ptx.wait_for_copies(1)
            ptx.sync_warpgroup()  # The next K is there.
            return o, total * down_rows(kept, TILE) + p, higher

        zeros = (full((rows, heads), 0, ACC_LAYOUT) for rows in (value_dim, TILE))
        start = *zeros, full((heads,), LOWEST, PER_COLUMN)
        o, total, top = lax.fori_loop(0, kv_tiles.steps, step, start)
        total = plgpu.layout_cast(total.sum(axis=0), PER_COLUMN)
        # The total is at least 1, unless the query has no rows.
        store_small(out.at[item, :, own], o * down_rows(1 / jnp.maximum(total, 0.5), value_dim))
        store_small(lse.at[item, own], jnp.log(total) + top / LOG2_E)
        ptx.wait_for_copies()

    results = [
        jax.ShapeDtypeStruct(x, jnp.float32) for x in [(items, value_dim, group), (items, group)]
    ]
    tiles = (TILE, dim), (TILE, value_dim), (heads, dim), (TILE, TILE)
    scratch = [swizzled_smem(shape, key.dtype) for shape in tiles]
    run = launch(
        grouped_attention_forward, items * group // heads, results, scratch, reduces_columns=True
    )
    return run(query, key, value, selection)


def gradients_by_query(
    per_query: list[jax.Array],
    key: jax.Array,
    value: jax.Array,
    selection: TiledSelection,
    d_kv: Scatter,
    scale: float,
) -> jax.Array:
    """Adds to [dK | dV], and gives dQᵀ [Hk * parts * n, D, G] in float32.

    `per_query` are Q, dO, the LSE and delta [Hk, n, G, ...]. Each part of a list has a span.
    """
    (key_heads, count, group, dim), value_dim = per_query[0].shape, value.shape[1]
    items, most_tiles = len(selection.span), selection.ids.shape[1]
    heads = block_heads(group, dim, value_dim)

    def grouped_attention_backward(per_query: list[Ref], *refs: Ref) -> None:
        key, value, selection, d_kv, d_query, keys, values, q_tile, do_tile, ds_tile = refs
        item, head_group = block_coordinates(items, group // heads)
        key_head, token = lax.div(item, items // key_heads), lax.rem(item, count)
        own, span = pl.ds(head_group * heads, heads), selection.span
        query, d_out, lse, delta = (x.at[key_head, token, own] for x in per_query)
        listed = selection.ids.at[key_head * count + token]
        kv_tiles = KvTiles(listed, first=span[item, 0], ranges=[], steps=span[item, 1])
        first_ids = kv_tiles.to_gather(0, ptx.IDS_LAYOUT)
        ptx.copy_rows(query, 0, q_tile)
        ptx.copy_rows(d_out, 0, do_tile)
        _gather(key, first_ids, keys)
        _gather(value, first_ids, values)
        lse, delta = load_small(lse, PER_COLUMN) * LOG2_E, load_small(delta, PER_COLUMN)

        def step(index: jax.Array, dq: jax.Array) -> jax.Array:
            ids, next_ids = (
                kv_tiles.load(index, PER_ROW),
                kv_tiles.to_gather(index + 1, ptx.IDS_LAYOUT),
            )
            ptx.wait_for_copies()
            ptx.sync_warpgroup()
            s = mma_sum([(keys, transposed(q_tile))]) * (scale * LOG2_E)
            p = jnp.exp2(s + across_columns(mask_bias(ids), heads) - down_rows(lse, TILE))
            ds = p * (mma_sum([(values, transposed(do_tile))]) - down_rows(delta, TILE)) * scale
            slopes = _as_right_operand(ds, ds_tile)
            ptx.sync_warpgroup()  # dS is there, and every warp is done with V.
            _gather(value, next_ids, values)
            dq = mma_sum([(transposed(keys), slopes)], plus=dq)
            ptx.sync_warpgroup()  # Every warp is done with K.
            _gather(key, next_ids, keys)
            tile = lax.axis_index("block") * most_tiles + index
            for weights, per_head, offset in (ds, q_tile, 0), (p, do_tile, dim):
                for start in range(0, per_head.shape[1], TILE):
                    update = mma_sum([(weights.astype(key.dtype), columns(per_head, start, TILE))])
                    d_kv.add(tile, ids, offset + start, update)
            return dq

        dq = lax.fori_loop(0, kv_tiles.steps, step, full((dim, heads), 0, ACC_LAYOUT))
        store_small(d_query.at[item, :, own], dq)
        ptx.wait_for_copies()

    result = jax.ShapeDtypeStruct((items, dim, group), jnp.float32)
    tiles = (TILE, dim), (TILE, value_dim), (heads, dim), (heads, value_dim), (TILE, TILE)
    scratch = [swizzled_smem(shape, key.dtype) for shape in tiles]
    run = launch(grouped_attention_backward, items * group // heads, result, scratch)
    return run(per_query, key, value, selection, d_kv)


def _gather(source: Ref, ids: jax.Array, tile: Ref) -> None:
    ptx.gather_tile(source, ids, tile)
    ptx.commit_copies()


def _as_right_operand(matrix: jax.Array, tile: Ref) -> View:
    """Stores [64 keys, heads] in the first columns of `tile`. A barrier must follow."""
    ptx.store_columns(matrix.astype(tile.dtype), tile)
    return columns(tile, 0, matrix.shape[1])
