"""The indexer's backward kernel: from the gradients of selected scores to dQ, dK and dW.

A block is one warpgroup, for 64 heads of one token. For each double-buffered KV tile it recomputes
S = Q Kᵀ, takes dS through the ReLU, accumulates dQ = dS K, and scatters dK = dSᵀ Q. L2 bounds it,
through the atomic adds to dK.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.kv_tiles import KvTiles, TiledSelection
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.scatter import Scatter
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    COMPILER_PARAMS,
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
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum


class _Smem(NamedTuple):
    query: Ref  # [head, channel]
    keys: Ref  # [stage, key, channel]
    ds: Ref  # [head, key]
    q_full: Ref


def accumulate_index_gradients(
    query: jax.Array,
    key: jax.Array,
    selection: TiledSelection,
    weights: jax.Array,
    d_scores: jax.Array,
    sizes: jax.Array,
    first_token: jax.Array,
    d_key: Scatter,
    *,
    num_tokens: int,
) -> tuple[jax.Array, jax.Array]:
    _, heads, dim = query.shape
    width = dim if dim <= 2 * TILE else TILE  # Of the dK that fits in registers beside dQ.

    def indexer_loss_gradients(
        query: Ref,
        key: Ref,
        selection: TiledSelection,
        weights: Ref,
        d_scores: Ref,
        sizes: Ref,
        first: Ref,
        d_key: Scatter,
        d_query: Ref,
        d_weights: Ref,
        *scratch: Ref,
    ) -> None:
        smem = _Smem(*scratch)
        local, group = block_coordinates(num_tokens, heads // TILE)
        token, first_tile = first[0] + local, lax.axis_index("block") * d_scores.shape[1]

        @pl.when(token < query.shape[0])
        def _() -> None:
            mine, kv_tiles = (token, pl.ds(group * TILE, TILE)), KvTiles.of(selection, token)
            layout, size = ptx.GATHER_LAYOUT, sizes[token]
            plgpu.copy_gmem_to_smem(query.at[mine], smem.query, smem.q_full)
            ptx.gather_rows(key, kv_tiles.masked(0, kv_tiles.load(0, layout)), smem.keys.at[0])
            weight = load_small(weights.at[mine], PER_ROW)
            plgpu.barrier_wait(smem.q_full)

            def step(index: jax.Array, carry: Any) -> Any:
                dq, dw, next_ids = carry
                stage, ids = lax.rem(index, 2), kv_tiles.load(index, PER_ROW)
                d_score = down_rows(
                    load_small(d_scores.at[token, kv_tiles.first + index], PER_COLUMN), TILE
                )
                ptx.cp_async_wait()
                plgpu.commit_smem()
                ptx.gather_rows(key, kv_tiles.masked(index + 1, next_ids), smem.keys.at[1 - stage])
                next_ids, keys = kv_tiles.load(index + 2, layout), smem.keys.at[stage]

                s = wgmma_sum([(smem.query, transposed(keys))])
                dw += jnp.where(s > 0, d_score * s, 0.0).sum(axis=1)
                ds = jnp.where(s > 0, d_score * across_columns(weight, TILE), 0.0)
                smem.ds[...] = ds.astype(query.dtype)
                plgpu.commit_smem()
                dq = wgmma_sum([(smem.ds, keys)], plus=dq)
                for start in range(0, dim, width):
                    dk = wgmma_sum([(transposed(smem.ds), smem.query.at[:, pl.ds(start, width)])])
                    d_key.add(first_tile + index, ids, start, dk * size)
                return dq, dw, next_ids

            start = (
                full((TILE, dim), 0, ACC_LAYOUT),
                full((TILE,), 0, PER_ROW),
                kv_tiles.load(1, layout),
            )
            dq, dw, _ = lax.fori_loop(0, kv_tiles.steps, step, start)
            ptx.cp_async_wait()
            store_small(d_query.at[local, mine[1]], dq * size)
            store_small(d_weights.at[local, mine[1]], dw)

    return pallas_kernel(
        indexer_loss_gradients,
        out_type=tuple(
            jax.ShapeDtypeStruct((num_tokens, *x.shape[1:]), jnp.float32) for x in (query, weights)
        ),
        scratch_types=_Smem(
            query=swizzled_smem((TILE, dim), query.dtype),
            keys=swizzled_smem((2, TILE, dim), query.dtype),
            ds=swizzled_smem((TILE, TILE), query.dtype),
            q_full=plgpu.Barrier(),
        ),
        grid=(num_tokens * heads // TILE,),
        grid_names=("block",),
        num_threads=1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, key, selection, weights, d_scores, sizes, first_token.reshape(1), d_key)
