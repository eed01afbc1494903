"""Index scores for one query a row, split over its keys.

A block is one warpgroup. Keys are the rows of S = K Qᵀ, and the heads its columns, so the sum over
heads stays within a warp. Reading the keys bounds it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.indexer.radix_select import radix_key
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.tiles import (
    COMPILER_PARAMS,
    PER_ROW,
    TILE,
    block_coordinates,
    by_column,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90.prefetch import Prefetched
from jaxdsa._src.kernels.sm90.ptx import SCAN_TILE
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum
from jaxdsa._src.sequence.selection import Ranges

_STAGES = 2


def score_splits(
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    key_scales: jax.Array | None,
    ranges: Ranges,
) -> jax.Array:
    (batch, heads, dim), splits = query.shape, ranges[0].shape[1]

    def indexer_step(inputs: list[Ref], ranges: Any, ranks: Ref, *scratch: Any) -> None:
        (query, key, weights, key_scales), (q_tile, q_full, tiles) = inputs, scratch
        row, split = block_coordinates(batch, splits)
        plgpu.copy_gmem_to_smem(query.at[row], q_tile, q_full)
        head_weights = by_column(weights.at[row])

        def visit(_: None, first: jax.Array, keys: Ref) -> None:
            s = wgmma_sum([(keys, transposed(q_tile))])
            scores, rows = (jnp.maximum(s, 0.0) * head_weights).sum(axis=1), pl.ds(first, TILE)
            if key_scales is not None:
                scores *= load_small(key_scales.at[rows], PER_ROW)
            store_small(ranks.at[rows], radix_key(scores))

        bounds = (bound[row, split] for bound in ranges)
        tiles.fold(visit, lambda: plgpu.barrier_wait(q_full), lambda x: [key.at[x]], *bounds)

    return pallas_kernel(
        indexer_step,
        out_type=jax.ShapeDtypeStruct((len(key) + SCAN_TILE,), jnp.uint32),
        scratch_types=[
            swizzled_smem((heads, dim), query.dtype),
            plgpu.Barrier(),
            Prefetched.scratch(_STAGES, query.dtype, dim),
        ],
        grid=(batch * splits,),
        grid_names=("block",),
        compiler_params=COMPILER_PARAMS,
    )([query, key, weights, key_scales], ranges)
