"""The scores that `indexer_topk` selects from, as ranks: a higher score has a lower one.

In each kernel, a block is one warpgroup.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.indexer.radix_select import KEY_ALIGNMENT, radix_key
from jaxdsa._src.kernels.common.indexer.topk import Patches
from jaxdsa._src.kernels.common.launch import pad_to, round_up
from jaxdsa._src.kernels.common.ptx import SCAN_TILE
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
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
from jaxdsa._src.kernels.portable import ptx, toolkit
from jaxdsa._src.kernels.portable.indexer.products import Products
from jaxdsa._src.kernels.portable.toolkit import launch, mma_sum, prefetching, transposed
from jaxdsa._src.sequence.selection import Ranges

_QUERIES = 16  # The product and the running scores then take 32 of a thread's registers each.
_STAGES = 3
_MOST_HEADS = 4  # In one stage.


def patch_keys(key: jax.Array) -> int:
    """The keys of `score_patches` take up to 128 of a thread's registers."""
    if key.ndim == 2 and key.shape[1] <= 128:
        return 2 * BLOCK
    return BLOCK


def score_patches(
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    key_scales: jax.Array | None,
    patches: Patches,
    *,
    columns: int,
) -> jax.Array:
    """The sum over heads of w ReLU(K Qᵀ). A block takes a patch, 16 queries at a time.

    Its keys stay in registers while the heads stream past. Each piece of Q that a warp reads from
    SMEM then serves 64 keys, so the matrix units bound it.
    """
    (tokens, heads, dim), width = query.shape, patch_keys(key)
    stage_heads = math.gcd(heads, _MOST_HEADS)
    groups, parts = heads // stage_heads, TILE // _QUERIES
    # The heads of a stage then lie side by side, and so do their weights.
    query = query.reshape(tokens, groups, stage_heads * dim)
    weights = weights.reshape(groups, stage_heads, -1, _QUERIES).swapaxes(1, 2)

    def indexer_scores(inputs: list[Ref], patches: Patches, ranks: Ref, *stages: Ref) -> None:
        (query, key, weights, key_scales), (queries, query_weights) = inputs, stages
        patch = lax.axis_index("block")
        first_part = patches.query_tile[patch] * parts
        own_keys = pl.ds(patches.first_key[patch] * KEY_ALIGNMENT, width)

        def load(step: jax.Array, stage: jax.Array) -> None:
            part, group = first_part + lax.div(step, groups), lax.rem(step, groups)
            ptx.copy_rows(query.at[:, group], part * _QUERIES, queries.at[stage])
            ptx.copy_vector(weights.at[group, part], query_weights.at[stage])

        @pl.when(patch < patches.count[0])
        def _() -> None:
            wait_for = prefetching(load, parts * groups, _STAGES)
            keys = load_small(key.at[own_keys], ACC_LAYOUT)

            def add_heads(step: jax.Array, scores: jax.Array) -> jax.Array:
                stage = wait_for(step)
                for head in range(stage_heads):
                    q = toolkit.columns(queries.at[stage], head * dim, dim)
                    s = mma_sum([(keys, transposed(q))])
                    weight = load_small(query_weights.at[stage, head], PER_COLUMN)
                    scores += jnp.maximum(s, 0.0) * down_rows(weight, width)
                return scores

            @pl.loop(0, parts)
            def _(part: jax.Array) -> None:
                zeros = full((width, _QUERIES), 0, ACC_LAYOUT)
                scores = lax.fori_loop(part * groups, (part + 1) * groups, add_heads, zeros)
                if key_scales is not None:
                    scores *= across_columns(load_small(key_scales.at[own_keys], PER_ROW), _QUERIES)
                target = ranks.at[pl.ds(part * _QUERIES, _QUERIES), pl.ds(patch * width, width)]
                turned = plgpu.layout_cast(radix_key(scores), plgpu.Layout.WGMMA_TRANSPOSED)
                store_small(target.transpose((1, 0)), turned)

    out_type = jax.ShapeDtypeStruct((TILE, columns), jnp.uint32)
    scratch = [
        swizzled_smem((_STAGES, _QUERIES, stage_heads * dim), query.dtype),
        plgpu.SMEM((_STAGES, stage_heads, _QUERIES), jnp.float32),
    ]
    run = launch(indexer_scores, len(patches.query_tile), out_type, scratch)
    return run([query, key, weights, key_scales], patches)


def score_blocks(query: jax.Array, key: jax.Array, patches: Patches, *, columns: int) -> jax.Array:
    """The largest of Q Kᵀ over a block's keys.

    A step takes the same key of 128 blocks, so the maximum is elementwise.
    """
    (rows, size, dim), width = key.shape, patch_keys(key)

    def indexer_block_scores(
        query: Ref, key: Ref, patches: Patches, ranks: Ref, products: Products
    ) -> None:
        patch = lax.axis_index("block")

        @pl.when(patch < patches.count[0])
        def _() -> None:
            first_query = patches.query_tile[patch] * TILE
            first_key = patches.first_key[patch] * KEY_ALIGNMENT

            def load(member: jax.Array, channels: Any, queries: Ref, keys: Ref) -> None:
                ptx.copy_rows(query.at[:, channels], first_query, queries)
                ptx.copy_rows(key.at[:, member, channels], first_key, keys, stop=rows)

            def keep_larger(_: jax.Array, s: jax.Array, best: jax.Array) -> jax.Array:
                return jnp.maximum(best, s)

            lowest = full((TILE, width), -jnp.inf, ACC_LAYOUT)
            best = products.fold(keep_larger, lowest, load, size, dim)
            store_small(ranks.at[:, pl.ds(patch * width, width)], radix_key(best))

    out_type = jax.ShapeDtypeStruct((TILE, columns), jnp.uint32)
    scratch = [Products.scratch(TILE, width, key.dtype)]
    run = launch(indexer_block_scores, len(patches.query_tile), out_type, scratch)
    return run(query, key, patches)


def score_splits(
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    key_scales: jax.Array | None,
    ranges: Ranges,
) -> jax.Array:
    """The scores of a decoding step. A block takes one split of a row's keys.

    Keys are the rows of K Qᵀ, so the sum over heads stays within a warp. Reading them bounds it.
    """
    (batch, heads, dim), splits = query.shape, ranges[0].shape[1]
    heads = round_up(heads, 16)
    query, weights = pad_to(query, batch, heads, dim), pad_to(weights, batch, heads)

    def indexer_step(inputs: list[Ref], ranges: list[Ref], ranks: Ref, products: Products) -> None:
        query, key, weights, key_scales = inputs
        row, split = block_coordinates(batch, splits)
        start, stop = (bound[row, split] for bound in ranges)
        first = start & -TILE
        head_weights = down_rows(load_small(weights.at[row], PER_COLUMN), TILE)

        def load(step: jax.Array, channels: Any, keys: Ref, queries: Ref) -> None:
            ptx.copy_rows(key.at[:, channels], first + step * TILE, keys)
            ptx.copy_rows(query.at[row, :, channels], 0, queries)

        def store(step: jax.Array, s: jax.Array, _: None) -> None:
            own_keys = pl.ds(first + step * TILE, TILE)
            scores = (jnp.maximum(s, 0.0) * head_weights).sum(axis=1)
            if key_scales is not None:
                scores *= load_small(key_scales.at[own_keys], PER_ROW)
            store_small(ranks.at[own_keys], radix_key(scores))

        steps = jnp.where(start < stop, lax.div(stop - first + TILE - 1, TILE), 0)
        products.fold(store, None, load, steps, dim)

    out_type = jax.ShapeDtypeStruct((len(key) + SCAN_TILE,), jnp.uint32)
    run = launch(indexer_step, batch * splits, out_type, [Products.scratch(TILE, heads, key.dtype)])
    return run([query, key, weights, key_scales], ranges)
