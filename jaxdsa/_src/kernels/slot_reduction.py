"""The kernel that multiplies each selected key with all heads, and reduces over the heads."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels import ptx
from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.selection import TiledSelection, TileWalk
from jaxdsa._src.kernels.tiles import (
    COMPILER_PARAMS,
    PER_COLUMN,
    TILE,
    block_coordinates,
    down_rows,
    load_small,
    operand_buffer,
    transposed,
)

MOST_BLOCK_HEADS = 128  # With keys of 576 channels, these and one tile fill the shared memory.


def reduce_over_heads(
    reduce: Callable[[jax.Array, jax.Array], jax.Array],
    query: jax.Array,
    key: jax.Array,
    selection: TiledSelection,
    per_head: jax.Array,
) -> jax.Array:
    """[N, H, D], [S, D] and [N, H] give [groups of heads, N, tiles, 64], written on used tiles.

    `reduce` takes the products and `per_head`, both [64 keys, heads], to one value for each key.
    """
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
        heads_buffer: Ref,
        keys: Ref,
        arrived: Ref,
    ) -> None:
        token, group = block_coordinates(tokens, groups)
        mine, walk = pl.ds(group * block_heads, block_heads), TileWalk.of(selection, token)

        @pl.when(walk.steps > 0)
        def _() -> None:
            plgpu.copy_gmem_to_smem(query.at[token, mine], heads_buffer, arrived)
            columns = load_small(per_head.at[token, mine], PER_COLUMN)

            def finish(index: jax.Array, products: jax.Array) -> None:
                reduced = reduce(products, down_rows(columns, TILE))
                store_small(out.at[group, token, walk.first + index], reduced)

            _multiply_tiles(key, walk, heads_buffer, keys, arrived, finish)

    return plgpu.kernel(
        indexer_loss_terms,
        out_type=jax.ShapeDtypeStruct((groups, *selection.ids.shape), jnp.float32),
        scratch_types=[
            operand_buffer((block_heads, dim), query.dtype),
            operand_buffer((dim // width, TILE, width), query.dtype),
            plgpu.Barrier(),
        ],
        grid=(tokens * groups,),
        grid_names=("block",),
        compiler_params=COMPILER_PARAMS,
    )(query, key, selection, per_head)


def _multiply_tiles(
    key: Ref,
    walk: TileWalk,
    query: Ref,
    keys: Ref,
    query_in: Ref,
    finish: Callable[[jax.Array, jax.Array], None],
) -> None:
    """There is room for one tile, so each slice of channels is refilled as soon as it is used."""
    parts, _, width = keys.shape
    layout = ptx.GATHER_LAYOUT

    def gather(part: int, ids: jax.Array) -> None:
        ptx.gather_rows(key.at[:, pl.ds(part * width, width)], ids, keys.at[part])

    def gather_in_new_group(part: int, ids: jax.Array) -> None:
        ptx.wait_for_gathers(pending=parts)  # Only closes the previous group.
        gather(part, ids)

    def step(index: jax.Array, ids: jax.Array) -> jax.Array:
        def multiply(products: Ref) -> Any:
            for part in range(parts):
                ptx.wait_for_gathers(pending=parts - 1)
                plgpu.commit_smem()
                plgpu.wgmma(
                    products, keys.at[part], transposed(query.at[:, pl.ds(part * width, width)])
                )
                if part > 0:
                    plgpu.wgmma_wait(1)
                    gather(part - 1, ids)
            return products[...]

        following = walk.load(index + 2, layout)
        products = pl.run_scoped(multiply, plgpu.ACC((TILE, query.shape[0]), jnp.float32))
        gather_in_new_group(parts - 1, ids)
        finish(index, products)
        return walk.only_real(index + 2, following)

    first, second = walk.load(0, layout), walk.only_real(1, walk.load(1, layout))
    for part in range(parts):
        gather_in_new_group(part, first)
    plgpu.barrier_wait(query_in)
    lax.fori_loop(0, walk.steps, step, second)
    ptx.wait_for_gathers()
