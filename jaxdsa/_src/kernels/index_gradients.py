"""The kernel that takes the gradients of selected index scores to the indexer's inputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels import ptx
from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.row_sums import Sink
from jaxdsa._src.kernels.selection import TiledSelection, TileWalk
from jaxdsa._src.kernels.tiles import (
    COMPILER_PARAMS,
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    block_coordinates,
    down_rows,
    full,
    load_small,
    operand_buffer,
    sum_of_products,
    transposed,
)


class _Shared(NamedTuple):
    query: Ref  # [head, channel]
    keys: Ref  # [stage, key, channel]
    d_products: Ref  # [head, key]
    query_in: Ref


def accumulate_index_gradients(
    query: jax.Array,
    key: jax.Array,
    selection: TiledSelection,
    weights: jax.Array,
    d_scores: jax.Array,
    sizes: jax.Array,
    first_token: jax.Array,
    d_key: Sink,
    *,
    num_tokens: int,
) -> tuple[jax.Array, jax.Array]:
    """Gives the float32 gradients of `num_tokens` queries and weights, and updates the keys'.

    `weights` [N, G] come divided by `sizes` [N], so that their products with `d_scores`
    [N, tiles, 64] are near 1: a mean over many tokens makes those too small for float16.
    """
    _, heads, dim = query.shape

    def indexer_loss_gradients(
        query: Ref,
        key: Ref,
        selection: TiledSelection,
        weights: Ref,
        d_scores: Ref,
        sizes: Ref,
        first: Ref,
        d_key: Sink,
        d_query: Ref,
        d_weights: Ref,
        *scratch: Ref,
    ) -> None:
        shared = _Shared(*scratch)
        local, group = block_coordinates(num_tokens, heads // TILE)
        token, first_tile = first[0] + local, lax.axis_index("block") * d_scores.shape[1]

        @pl.when(token < query.shape[0])
        def _() -> None:
            mine, walk = (token, pl.ds(group * TILE, TILE)), TileWalk.of(selection, token)
            layout, size = ptx.GATHER_LAYOUT, sizes[token]
            plgpu.copy_gmem_to_smem(query.at[mine], shared.query, shared.query_in)
            ptx.gather_rows(key, walk.only_real(0, walk.load(0, layout)), shared.keys.at[0])
            weight = load_small(weights.at[mine], PER_ROW)
            plgpu.barrier_wait(shared.query_in)

            def step(index: jax.Array, carry: Any) -> Any:
                query_sum, weight_sum, next_ids = carry
                stage, ids = lax.rem(index, 2), walk.load(index, PER_ROW)
                d_score = down_rows(
                    load_small(d_scores.at[token, walk.first + index], PER_COLUMN), TILE
                )
                ptx.wait_for_gathers()
                plgpu.commit_smem()
                ptx.gather_rows(key, walk.only_real(index + 1, next_ids), shared.keys.at[1 - stage])
                next_ids, keys = walk.load(index + 2, layout), shared.keys.at[stage]

                products = sum_of_products([(shared.query, transposed(keys))])
                weight_sum += jnp.where(products > 0, d_score * products, 0.0).sum(axis=1)
                d_products = jnp.where(products > 0, d_score * across_columns(weight, TILE), 0.0)
                shared.d_products[...] = d_products.astype(query.dtype)
                plgpu.commit_smem()
                query_sum = sum_of_products([(shared.d_products, keys)], plus=query_sum)
                update = sum_of_products([(transposed(shared.d_products), shared.query)])
                d_key.put(first_tile + index, ids, 0, update * size)
                return query_sum, weight_sum, next_ids

            start = full((TILE, dim), 0, MATRIX), full((TILE,), 0, PER_ROW), walk.load(1, layout)
            query_sum, weight_sum, _ = lax.fori_loop(0, walk.steps, step, start)
            ptx.wait_for_gathers()
            store_small(d_query.at[local, mine[1]], query_sum * size)
            store_small(d_weights.at[local, mine[1]], weight_sum)

    return plgpu.kernel(
        indexer_loss_gradients,
        out_type=tuple(
            jax.ShapeDtypeStruct((num_tokens, *x.shape[1:]), jnp.float32) for x in (query, weights)
        ),
        scratch_types=_Shared(
            query=operand_buffer((TILE, dim), query.dtype),
            keys=operand_buffer((2, TILE, dim), query.dtype),
            d_products=operand_buffer((TILE, TILE), query.dtype),
            query_in=plgpu.Barrier(),
        ),
        grid=(num_tokens * heads // TILE,),
        grid_names=("block",),
        num_threads=1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, key, selection, weights, d_scores, sizes, first_token.reshape(1), d_key)
