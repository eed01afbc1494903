"""`StreamReadingBackend` for every GPU: narrow products that ride on a pass over the streams.

A block is one warpgroup. Memory bounds both kernels, so Hopper needs none of its own.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxdsa._src.contracts.stream_reading import GradientTerms
from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.family import beyond_limits
from jaxdsa._src.kernels.common.launch import launches_unbatched, pad_to, round_up, unfold
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
    PER_ROW,
    TILE,
    across_columns,
    block_coordinates,
    full,
    load_small,
    sm_count,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx, toolkit

_MOST_COLUMNS = 80  # Of a block's products. Four streams have 24 logits, in three terms.
_STAGES = 3
_MOST_SPLITS, _BLOCKS_FOR_AN_SM = 16, 4


def declines(dtype: DTypeLike) -> str | None:
    return beyond_limits(dtype)


@launches_unbatched
def products_and_squares(flat: jax.Array, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A block takes 128 tokens, and a split of their channels if there are too few such blocks."""
    rows, shape = _padded(lax.collapse(flat, 0, 2), BLOCK), flat.shape[:2]
    columns = min(round_up(len(matrix), 16), _MOST_COLUMNS)
    padded = _padded(matrix, columns)
    tiles, groups, all_steps = len(rows) // BLOCK, len(padded) // columns, rows.shape[1] // TILE
    wanted = pl.next_power_of_2(pl.cdiv(_BLOCKS_FOR_AN_SM * sm_count(), tiles))
    splits = math.gcd(all_steps, min(wanted, _MOST_SPLITS))
    steps = all_steps // splits

    def elementwise_stream_products(
        rows: Ref, matrix: Ref, products: Ref, squares: Ref, lefts: Ref, rights: Ref
    ) -> None:
        split, tile, group = block_coordinates(splits, tiles, groups)

        def start(step: jax.Array, stage: jax.Array) -> None:
            channels = pl.ds((split * steps + step) * TILE, TILE)
            ptx.copy_rows(rows.at[:, channels], tile * BLOCK, lefts.at[stage])
            ptx.copy_rows(matrix.at[:, channels], group * columns, rights.at[stage])

        wait_for = toolkit.prefetching(start, steps, _STAGES)

        def one_step(step: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            stage = wait_for(step)
            x = plgpu.load(lefts.at[stage], layout=ACC_LAYOUT)
            own = plgpu.layout_cast(jnp.square(x.astype(jnp.float32)).sum(axis=1), PER_ROW)
            right = toolkit.transposed(rights.at[stage])
            return toolkit.mma_sum([(x, right)], sums[0]), sums[1] + own

        zeros = full((BLOCK, columns), 0, ACC_LAYOUT), full((BLOCK,), 0, PER_ROW)
        sums, tokens = lax.fori_loop(0, steps, one_step, zeros), pl.ds(tile * BLOCK, BLOCK)
        store_small(products.at[split, tokens, pl.ds(group * columns, columns)], sums[0])
        pl.when(group == 0)(lambda: store_small(squares.at[split, tokens], sums[1]))

    shapes = (splits, len(rows), len(padded)), (splits, len(rows))
    out_type = [jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes]
    scratch = [swizzled_smem((_STAGES, x, TILE), flat.dtype) for x in (BLOCK, columns)]
    run = toolkit.launch(elementwise_stream_products, splits * tiles * groups, out_type, scratch)
    products, squares = (x.sum(axis=0) for x in run(rows, padded))
    return unfold(products, (*shape, len(matrix))), unfold(squares, shape)


@launches_unbatched
def streams_gradient(terms: GradientTerms) -> jax.Array:
    """A block takes one tile of one stream. Its neighbours find `d_read` in the L2 cache."""
    _, _, count, channels = terms.streams.shape
    dtype, depth = terms.streams.dtype, round_up(len(terms.matrix), 16)

    def by_token(x: jax.Array, multiple: int = 1) -> jax.Array:
        return _padded(lax.collapse(x, 0, 2), TILE, multiple)

    padded = GradientTerms(
        streams=by_token(terms.streams, TILE),
        d_later=None if terms.d_later is None else by_token(terms.d_later, TILE),
        shares=by_token(terms.shares).T,
        d_read=by_token(terms.d_read, TILE),
        d_products=by_token(terms.d_products, depth),
        matrix=_padded(terms.matrix.reshape(-1, count, channels), depth, TILE),
        along=by_token(terms.along[..., None])[:, 0],
    )
    blocks = len(padded.streams) // TILE, padded.streams.shape[2] // TILE, count

    def elementwise_stream_gradient(terms: GradientTerms, out: Ref, tiles: Ref, right: Ref) -> None:
        tile, part, stream = block_coordinates(*blocks)
        tokens, own = pl.ds(tile * TILE, TILE), pl.ds(part * TILE, TILE)
        sources = [terms.streams.at[:, stream, own], terms.d_read.at[:, own]]
        if terms.d_later is not None:
            sources.append(terms.d_later.at[:, stream, own])
        for number, source in enumerate(sources):
            ptx.copy_rows(source, tokens.start, tiles.at[number])
        ptx.copy_rows(terms.matrix.at[:, stream, own], 0, right)
        left = load_small(terms.d_products.at[tokens], ACC_LAYOUT)
        along = across_columns(load_small(terms.along.at[tokens], PER_ROW), TILE)
        shares = across_columns(load_small(terms.shares.at[stream, tokens], PER_ROW), TILE)
        ptx.wait_for_copies()
        ptx.sync_block()

        def wide(number: int) -> jax.Array:
            return plgpu.load(tiles.at[number], layout=ACC_LAYOUT).astype(jnp.float32)

        total = toolkit.mma_sum([(left, right)]) - along * wide(0) + shares * wide(1)
        if terms.d_later is not None:
            total += wide(2)
        # It passes through SMEM, to be stored in whole lines. A thread overwrites what it read.
        tiles[0] = total.astype(dtype)
        ptx.sync_block()
        ptx.store_rows(tiles.at[0], out.at[:, stream, own], tokens.start)

    scratch = [swizzled_smem(shape, dtype) for shape in ((3, TILE, TILE), (depth, TILE))]
    out_type = jax.ShapeDtypeStruct.like(padded.streams)
    run = toolkit.launch(elementwise_stream_gradient, math.prod(blocks), out_type, scratch)
    return unfold(run(padded), terms.streams.shape)


def _padded(x: jax.Array, rows: int, columns: int = TILE) -> jax.Array:
    """Pads the first and the last axis to multiples of these."""
    return pad_to(x, round_up(len(x), rows), *x.shape[1:-1], round_up(x.shape[-1], columns))
