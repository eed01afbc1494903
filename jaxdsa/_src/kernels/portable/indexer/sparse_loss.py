"""The indexer loss over listed keys. A block is one warpgroup, for some heads of one token."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.indexer.loss import MOST_BLOCK_HEADS
from jaxdsa._src.kernels.common.kv_tiles import KvTiles, TiledSelection
from jaxdsa._src.kernels.common.launch import pad_to, round_up
from jaxdsa._src.kernels.common.scatter import Scatter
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
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.indexer.products import Products
from jaxdsa._src.kernels.portable.toolkit import columns, launch, mma_sum, transposed


def reduce_over_heads(
    reduce: Callable[[jax.Array, jax.Array], jax.Array],
    query: jax.Array,
    key: jax.Array,
    selection: TiledSelection,
    per_head: jax.Array,
) -> jax.Array:
    """A step multiplies two tiles of gathered keys with up to 128 heads.

    Keys are the rows of Sᵀ = K Qᵀ, so the reduction over heads stays within a warp.
    """
    tokens, heads, dim = query.shape
    block_heads = min(heads, MOST_BLOCK_HEADS)
    groups = heads // block_heads
    ids = selection.ids.reshape(tokens, -1)
    ids = pad_to(ids, tokens, round_up(ids.shape[1], BLOCK), fill=-1)

    def indexer_loss_terms(inputs: list[Ref], out: Ref, products: Products) -> None:
        query, key, ids, span, per_head = inputs
        token, group = block_coordinates(tokens, groups)
        first_head, first_tile, tiles = group * block_heads, span[token, 0], span[token, 1]
        first, stop = lax.div(first_tile, 2), lax.div(first_tile + tiles + 1, 2)

        def slots(step: jax.Array) -> Any:
            return pl.ds((first + step) * BLOCK, BLOCK)

        def load(step: jax.Array, channels: Any, keys: Ref, queries: Ref) -> None:
            rows = load_small(ids.at[token, slots(step)], ptx.IDS_LAYOUT)
            ptx.copy_rows(query.at[token, :, channels], first_head, queries)
            ptx.gather_tile(key.at[:, channels], rows, keys)

        def store(step: jax.Array, s: jax.Array, _: None) -> None:
            own = load_small(per_head.at[token, pl.ds(first_head, block_heads)], PER_COLUMN)
            store_small(out.at[group, token, slots(step)], reduce(s, down_rows(own, BLOCK)))

        products.fold(store, None, load, stop - first, dim)

    out_type = jax.ShapeDtypeStruct((groups, *ids.shape), jnp.float32)
    scratch = [Products.scratch(BLOCK, block_heads, query.dtype)]
    run = launch(indexer_loss_terms, tokens * groups, out_type, scratch)
    return run([query, key, ids, selection.span, per_head])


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
    """A step recomputes S = Q Kᵀ for 64 heads and 64 keys, and takes dS through the ReLU.

    It then sums dQ = dS K, and scatters dK = dSᵀ Q while the next keys arrive. L2 bounds it,
    through the atomic adds to dK.
    """
    tokens, heads, dim = query.shape

    def indexer_loss_gradients(
        inputs: list[Ref],
        selection: TiledSelection,
        d_key: Scatter,
        d_query: Ref,
        d_weights: Ref,
        *tiles: Ref,
    ) -> None:
        query, key, weights, d_scores, sizes, first_token = inputs
        queries, keys, ds_tile = tiles
        local, group = block_coordinates(num_tokens, heads // TILE)
        token, own_heads = first_token[0] + local, pl.ds(group * TILE, TILE)
        first_update = lax.axis_index("block") * d_scores.shape[1]

        @pl.when(token < tokens)
        def _() -> None:
            kv_tiles, size = KvTiles.of(selection, token), sizes[token]
            weight = across_columns(load_small(weights.at[token, own_heads], PER_ROW), TILE)
            ptx.copy_rows(query.at[token], group * TILE, queries)
            ptx.gather_tile(key, kv_tiles.load(0, ptx.IDS_LAYOUT), keys)

            def add_tile(step: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                dq, dw = sums
                ids = kv_tiles.load(step, PER_ROW)
                next_ids = kv_tiles.load(step + 1, ptx.IDS_LAYOUT)
                d_score = load_small(d_scores.at[token, kv_tiles.first + step], PER_COLUMN)
                ptx.wait_for_copies()
                ptx.sync_block()

                s = mma_sum([(queries, transposed(keys))])
                active = jnp.where(s > 0, down_rows(d_score, TILE), 0.0)
                dw += jnp.where(s > 0, active * s, 0.0).sum(axis=1)
                ds = (active * weight).astype(query.dtype)
                ds_tile[...] = ds
                dq = mma_sum([(ds, keys)], dq)
                ptx.sync_block()  # All warps have written dS, and none still reads the keys.

                ptx.gather_tile(key, kv_tiles.masked(step + 1, next_ids), keys)
                for start in range(0, dim, TILE):
                    dk = mma_sum([(transposed(ds_tile), columns(queries, start, TILE))])
                    d_key.add(first_update + step, ids, start, dk * size)
                return dq, dw

            zeros = full((TILE, dim), 0, ACC_LAYOUT), full((TILE,), 0, PER_ROW)
            dq, dw = lax.fori_loop(0, kv_tiles.steps, add_tile, zeros)
            ptx.wait_for_copies()
            store_small(d_query.at[local, own_heads], dq * size)
            store_small(d_weights.at[local, own_heads], dw)

    out_type = (
        jax.ShapeDtypeStruct((num_tokens, heads, dim), jnp.float32),
        jax.ShapeDtypeStruct((num_tokens, heads), jnp.float32),
    )
    scratch = [swizzled_smem((TILE, width), query.dtype) for width in (dim, dim, TILE)]
    run = launch(indexer_loss_gradients, num_tokens * heads // TILE, out_type, scratch)
    return run([query, key, weights, d_scores, sizes, first_token.reshape(1)], selection, d_key)
