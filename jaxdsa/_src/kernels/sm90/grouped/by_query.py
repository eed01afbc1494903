"""Sparse attention for grouped heads, query by query, with the keys on the long side: Sᵀ = K Qᵀ.

A block is one warpgroup, for one key head of one query. It has one buffer for K and one for V, and
gathers into each while it works on the other. Several blocks share an SM. L2 and HBM bound it:
forward through the gathers, and backward through the atomic adds to dK and dV.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.grouped import HEAD_MULTIPLE
from jaxdsa._src.kernels.common.kv_tiles import KvTiles, TiledSelection, mask_bias
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.scatter import Scatter
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    LOG2_E,
    LOWEST,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    down_rows,
    full,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum


def attend_by_query(
    query: jax.Array, key: jax.Array, value: jax.Array, selection: TiledSelection, scale: float
) -> tuple[jax.Array, jax.Array]:
    """[N, G, D], [S, D] and [S, Dv] give Oᵀ [N, Dv, G] and the LSE, both in float32."""
    (items, heads, _), value_dim = query.shape, value.shape[1]

    def grouped_attention_forward(inputs: list[Any], out: Ref, lse: Ref, *scratch: Ref) -> None:
        (query, key, value, selection), item = inputs, lax.axis_index("block")
        keys, values, q_tile, p_tile, q_full = scratch
        kv_tiles = KvTiles.of(selection, item)
        plgpu.copy_gmem_to_smem(query.at[item], q_tile, q_full)
        ptx.gather_rows(key, first := kv_tiles.to_gather(0, ptx.GATHER_LAYOUT), keys)
        ptx.cp_async_wait(pending=1)
        ptx.gather_rows(value, first, values)
        plgpu.barrier_wait(q_full)

        def step(index: jax.Array, carry: Any) -> Any:
            (o, total, top), following = carry, kv_tiles.to_gather(index + 1, ptx.GATHER_LAYOUT)
            bias = across_columns(mask_bias(kv_tiles.load(index, PER_ROW)), heads)
            ptx.cp_async_wait(pending=1)
            plgpu.commit_smem()
            s = wgmma_sum([(keys, transposed(q_tile))]) * (scale * LOG2_E) + bias
            plgpu.commit_smem()  # Every warp is done with K.
            ptx.gather_rows(key, following, keys)
            higher = jnp.maximum(top, plgpu.layout_cast(s.max(axis=0), PER_COLUMN))
            p, kept = jnp.exp2(s - down_rows(higher, TILE)), jnp.exp2(top - higher)
            _store_transposed(p_tile, p)
            ptx.cp_async_wait(pending=1)
            plgpu.commit_smem()
            o *= down_rows(kept, value_dim)
            o = wgmma_sum([(transposed(values), transposed(p_tile))], plus=o)
            plgpu.commit_smem()
            ptx.gather_rows(value, following, values)
            return o, total * down_rows(kept, TILE) + p, higher

        zeros = (full((rows, heads), 0, ACC_LAYOUT) for rows in (value_dim, TILE))
        start = *zeros, full((heads,), LOWEST, PER_COLUMN)
        o, total, top = lax.fori_loop(0, kv_tiles.steps, step, start)
        total = plgpu.layout_cast(total.sum(axis=0), PER_COLUMN)
        store_small(out.at[item], o * down_rows(1 / jnp.maximum(total, 0.5), value_dim))
        store_small(lse.at[item], jnp.log(total) + top / LOG2_E)
        ptx.cp_async_wait()

    shapes = (items, value_dim, heads), (items, heads)
    scratch = [*_tiles(key, value, query.shape[1:], (heads, TILE)), plgpu.Barrier()]
    launch = _launch(grouped_attention_forward, items, shapes, scratch)
    return launch([query, key, value, selection])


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
    (key_heads, count, heads, dim), value_dim = per_query[0].shape, value.shape[1]
    items, tiles = len(selection.span), selection.ids.shape[1]

    def grouped_attention_backward(
        inputs: list[Any], d_kv: Scatter, d_query: Ref, *scratch: Ref
    ) -> None:
        (*per_query, key, value, selection), item = inputs, lax.axis_index("block")
        keys, values, q_tile, do_tile, ds_tile, q_narrow, do_narrow, q_do_full = scratch
        mine = lax.div(item, items // key_heads), lax.rem(item, count)
        query, d_out, lse, delta = (x.at[mine] for x in per_query)
        own, span = selection.ids.at[mine[0] * count + mine[1]], selection.span
        kv_tiles = KvTiles(own, first=span[item, 0], ranges=[], steps=span[item, 1])
        for source, *targets in (query, q_tile, q_narrow), (d_out, do_tile, do_narrow):
            for target in targets:
                plgpu.copy_gmem_to_smem(source, target, q_do_full)
        ptx.gather_rows(key, first := kv_tiles.to_gather(0, ptx.GATHER_LAYOUT), keys)
        ptx.gather_rows(value, first, values)
        lse, delta = load_small(lse, PER_COLUMN) * LOG2_E, load_small(delta, PER_COLUMN)
        plgpu.barrier_wait(q_do_full)

        def step(index: jax.Array, dq: jax.Array) -> jax.Array:
            ids, following = (
                kv_tiles.load(index, PER_ROW),
                kv_tiles.to_gather(index + 1, ptx.GATHER_LAYOUT),
            )
            ptx.cp_async_wait()
            plgpu.commit_smem()
            s = wgmma_sum([(keys, transposed(q_tile))]) * (scale * LOG2_E)
            p = jnp.exp2(s + across_columns(mask_bias(ids), heads) - down_rows(lse, TILE))
            ds = p * (wgmma_sum([(values, transposed(do_tile))]) - down_rows(delta, TILE)) * scale
            _store_transposed(ds_tile, ds)
            plgpu.commit_smem()
            ptx.gather_rows(value, following, values)
            dq = wgmma_sum([(transposed(keys), transposed(ds_tile))], plus=dq)
            plgpu.commit_smem()
            ptx.gather_rows(key, following, keys)
            for left, right, offset in (ds, q_narrow, 0), (p, do_narrow, dim):
                for start in range(0, right.shape[1], TILE):
                    update = wgmma_sum([(left.astype(key.dtype), right.at[:, pl.ds(start, TILE)])])
                    d_kv.add(item * tiles + index, ids, offset + start, update)
            return dq

        dq = lax.fori_loop(0, kv_tiles.steps, step, full((dim, heads), 0, ACC_LAYOUT))
        store_small(d_query.at[item], dq)
        ptx.cp_async_wait()

    shapes = (heads, dim), (heads, value_dim)
    # Pallas takes a WGMMA's K from the swizzle, so Q and dO come a second time with a narrow one.
    narrow = plgpu.TilingTransform((8, HEAD_MULTIPLE)), plgpu.SwizzleTransform(2 * HEAD_MULTIPLE)
    scratch = [
        *_tiles(key, value, *shapes, (heads, TILE)),
        *(plgpu.SMEM(shape, key.dtype, transforms=narrow) for shape in shapes),
        plgpu.Barrier(num_arrivals=4),
    ]
    launch = _launch(grouped_attention_backward, items, [(items, dim, heads)], scratch)
    return launch([*per_query, key, value, selection], d_kv)[0]


def _store_transposed(tile: Ref, matrix: jax.Array) -> None:
    store_small(transposed(tile), matrix.astype(tile.dtype))


def _tiles(key: jax.Array, value: jax.Array, *others: tuple[int, ...]) -> list[Any]:
    shapes = (TILE, key.shape[1]), (TILE, value.shape[1]), *others
    return [swizzled_smem(shape, key.dtype) for shape in shapes]


def _launch(body: Any, blocks: int, shapes: Any, scratch: list[Any]) -> Any:
    return pallas_kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=2048, unsafe_no_auto_barriers=True
        ),
    )
