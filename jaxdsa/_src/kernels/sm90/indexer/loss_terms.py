"""The indexer loss's terms: Sᵀ = K Qᵀ for gathered keys, reduced over up to 128 heads.

A block is one warpgroup and one token. It loads Q by TMA, and gathers each slice of the next KV
tile as soon as WGMMA has read this tile's. Its WGMMAs bound it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.indexer.loss import MOST_BLOCK_HEADS
from jaxdsa._src.kernels.common.kv_tiles import KvTiles, TiledSelection
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.tiles import (
    COMPILER_PARAMS,
    PER_COLUMN,
    TILE,
    block_coordinates,
    down_rows,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.wgmma import transposed


def reduce_over_heads(
    reduce: Callable[[jax.Array, jax.Array], jax.Array],
    query: jax.Array,
    key: jax.Array,
    selection: TiledSelection,
    per_head: jax.Array,
) -> jax.Array:
    """With keys of 576 channels, a block's heads and one tile fill SMEM."""
    tokens, heads, dim = query.shape
    block_heads = min(heads, MOST_BLOCK_HEADS)
    groups = heads // block_heads
    width = next(
        size
        for size in (3 * TILE, 2 * TILE, TILE)
        if dim % size == 0 and (dim > size or size == TILE)
    )

    def indexer_loss_terms(
        query: Ref,
        key: Ref,
        selection: TiledSelection,
        per_head: Ref,
        out: Ref,
        q_smem: Ref,
        keys: Ref,
        q_full: Ref,
    ) -> None:
        token, group = block_coordinates(tokens, groups)
        mine, kv_tiles = pl.ds(group * block_heads, block_heads), KvTiles.of(selection, token)

        @pl.when(kv_tiles.steps > 0)
        def _() -> None:
            plgpu.copy_gmem_to_smem(query.at[token, mine], q_smem, q_full)
            columns = load_small(per_head.at[token, mine], PER_COLUMN)

            def epilogue(index: jax.Array, s: jax.Array) -> None:
                reduced = reduce(s, down_rows(columns, TILE))
                store_small(out.at[group, token, kv_tiles.first + index], reduced)

            _mainloop(key, kv_tiles, q_smem, keys, q_full, epilogue)

    return pallas_kernel(
        indexer_loss_terms,
        out_type=jax.ShapeDtypeStruct((groups, *selection.ids.shape), jnp.float32),
        scratch_types=[
            swizzled_smem((block_heads, dim), query.dtype),
            swizzled_smem((dim // width, TILE, width), query.dtype),
            plgpu.Barrier(),
        ],
        grid=(tokens * groups,),
        grid_names=("block",),
        compiler_params=COMPILER_PARAMS,
    )(query, key, selection, per_head)


def _mainloop(
    key: Ref,
    kv_tiles: KvTiles,
    query: Ref,
    keys: Ref,
    q_full: Ref,
    epilogue: Callable[[jax.Array, jax.Array], None],
) -> None:
    parts, _, width = keys.shape
    layout = ptx.GATHER_LAYOUT

    def gather(part: int, ids: jax.Array) -> None:
        ptx.gather_rows(key.at[:, pl.ds(part * width, width)], ids, keys.at[part])

    def gather_in_new_group(part: int, ids: jax.Array) -> None:
        ptx.cp_async_wait(pending=parts)  # Only commits the previous group.
        gather(part, ids)

    def step(index: jax.Array, ids: jax.Array) -> jax.Array:
        def multiply(s: Ref) -> Any:
            for part in range(parts):
                ptx.cp_async_wait(pending=parts - 1)
                plgpu.commit_smem()
                plgpu.wgmma(s, keys.at[part], transposed(query.at[:, pl.ds(part * width, width)]))
                if part > 0:
                    plgpu.wgmma_wait(1)
                    gather(part - 1, ids)
            return s[...]

        following = kv_tiles.load(index + 2, layout)
        s = pl.run_scoped(multiply, plgpu.ACC((TILE, query.shape[0]), jnp.float32))
        gather_in_new_group(parts - 1, ids)
        epilogue(index, s)
        return kv_tiles.masked(index + 2, following)

    first, second = kv_tiles.load(0, layout), kv_tiles.masked(1, kv_tiles.load(1, layout))
    for part in range(parts):
        gather_in_new_group(part, first)
    plgpu.barrier_wait(q_full)
    lax.fori_loop(0, kv_tiles.steps, step, second)
    ptx.cp_async_wait()
