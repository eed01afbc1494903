"""The indexer loss over a patch of queries by keys. A block is one warpgroup."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.dense.schedule import Schedule
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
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
from jaxdsa._src.kernels.portable.indexer.products import Products
from jaxdsa._src.kernels.portable.toolkit import launch, mma_sum, prefetching, transposed
from jaxdsa._src.sequence.selection import Ranges

_STAGES = 2


def sum_over_heads(
    query: jax.Array,
    key: jax.Array,
    ranges: Ranges,
    per_head: jax.Array,
    batch: int,
    scale: float | None,
    mask: jax.Array | None,
) -> jax.Array:
    """A block holds the sums of 128 queries by 64 keys in registers, and a step adds one head."""
    del mask  # Each pair keeps its own logarithm, so a hidden key cannot disturb the others.
    (tokens, heads, dim), (rows, key_heads, _) = query.shape, key.shape
    blocks, tiles = tokens // BLOCK, rows // batch // TILE

    def indexer_loss_head_sums(inputs: list[Ref], out: Ref, products: Products) -> None:
        query, key, per_head, spans = inputs
        place, column = block_coordinates(blocks, tiles)
        block, first_seen, end_seen = (spans[place, field] for field in range(3))
        tile = lax.div(block, blocks // batch) * tiles + column
        own_queries = pl.ds(block * BLOCK, BLOCK)

        def load(head: jax.Array, channels: Any, queries: Ref, keys: Ref) -> None:
            key_head = lax.div(head, heads // key_heads)
            ptx.copy_rows(query.at[:, head, channels], block * BLOCK, queries)
            ptx.copy_rows(key.at[:, key_head, channels], tile * TILE, keys)

        def add_head(head: jax.Array, s: jax.Array, total: jax.Array) -> jax.Array:
            value = across_columns(load_small(per_head.at[head, own_queries], PER_ROW), TILE)
            if scale is None:
                return total + jnp.maximum(s, 0.0) * value
            log_p = s * (scale * LOG2_E) - value
            return jnp.maximum(total, log_p) + jnp.log2(1 + jnp.exp2(-jnp.abs(total - log_p)))

        @pl.when((first_seen <= tile) & (tile < end_seen))
        def _() -> None:
            nothing = full((BLOCK, TILE), 0 if scale is None else LOWEST, ACC_LAYOUT)
            total = products.fold(add_head, nothing, load, heads, dim)
            if scale is not None:
                total *= 1 / LOG2_E
            store_small(out.at[own_queries, pl.ds(column * TILE, TILE)], total)

    out_type = jax.ShapeDtypeStruct((tokens, rows // batch), jnp.float32)
    scratch = [Products.scratch(BLOCK, TILE, query.dtype)]
    run = launch(indexer_loss_head_sums, blocks * tiles, out_type, scratch)
    return run([query, key, per_head, Schedule.of(ranges, TILE).blocks])


def through_relu(
    x: jax.Array,
    y: jax.Array,
    weights: jax.Array | None,
    d_scores: jax.Array,
    ranges: Ranges,
    parts: int,
) -> jax.Array:
    """A block holds 64 rows of X and their sums in registers, and a step adds 64 rows of Y.

    SMEM's bandwidth bounds it.
    """
    (rows, own_heads, dim), dtype = x.shape, x.dtype
    blocks, group, tiles = rows // BLOCK, max(y.shape[1] // parts, 1), d_scores.shape[1] // TILE

    def indexer_loss_relu_gradients(inputs: list[Ref], out: Ref, *stages: Ref) -> None:
        x, y, weights, d_scores, spans = inputs
        ys, slopes, y_weights = stages
        place, part, half = block_coordinates(blocks, parts, 2)
        block, first_tile, end_tile = (spans[place, field] for field in range(3))
        first_row, steps = block * BLOCK + half * TILE, (end_tile - first_tile) * group

        def load(step: jax.Array, stage: jax.Array) -> None:
            tile = first_tile + lax.div(step, group)
            head = lax.rem(part * group + lax.rem(step, group), y.shape[1])
            columns = pl.ds(lax.rem(tile, tiles) * TILE, TILE)
            ptx.copy_rows(y.at[:, head], tile * TILE, ys.at[stage])
            ptx.copy_rows(d_scores.at[:, columns], first_row, slopes.at[stage])
            if weights is not None:
                ptx.copy_vector(weights.at[head, pl.ds(tile * TILE, TILE)], y_weights.at[stage])

        wait_for = prefetching(load, steps, _STAGES)
        own = load_small(x.at[pl.ds(first_row, TILE), lax.rem(part, own_heads)], ACC_LAYOUT)

        def add_tile(step: jax.Array, total: jax.Array) -> jax.Array:
            stage = wait_for(step)
            s = mma_sum([(own, transposed(ys.at[stage]))])
            slope = plgpu.load(slopes.at[stage], layout=ACC_LAYOUT).astype(jnp.float32)
            if weights is not None:
                slope *= down_rows(load_small(y_weights.at[stage], PER_COLUMN), TILE)
            return mma_sum([(jnp.where(s > 0, slope, 0.0).astype(dtype), ys.at[stage])], total)

        total = lax.fori_loop(0, steps, add_tile, full((TILE, dim), 0, ACC_LAYOUT))
        store_small(out.at[pl.ds(first_row, TILE), part], total)

    scratch = [
        swizzled_smem((_STAGES, TILE, dim), dtype),
        swizzled_smem((_STAGES, TILE, TILE), dtype),
        plgpu.SMEM((_STAGES, TILE), jnp.float32),
    ]
    out_type = jax.ShapeDtypeStruct((rows, parts, dim), jnp.float32)
    run = launch(indexer_loss_relu_gradients, blocks * parts * 2, out_type, scratch)
    return run([x, y, weights, d_scores, Schedule.of(ranges, TILE).blocks])
