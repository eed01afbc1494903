"""The indexer's targets, from the P that the forward kernel stored: its weighted sum over heads.

A block is one warpgroup. It takes 16 KV tiles, one head after another, straight from GMEM, whose
bandwidth bounds it. XLA's reduction gives each tile a whole block, and is bound by starting those.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.tiles import (
    COMPILER_PARAMS,
    LOG2_E,
    TILE,
    across_columns,
    full,
    load_small,
)

BLOCK_TILES = 16
_HEADS_IN_FLIGHT = 8
# Eight lanes share a tile, so no sum crosses threads.
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((BLOCK_TILES, TILE), (4, 8))), warp_dims=(-4,), lane_dims=(-2, -3), vector_dim=-1
)


def log_targets(p: jax.Array, maxima: jax.Array, lse: jax.Array) -> jax.Array:
    """[N, slots], from P [N, tiles, H, 64], the maxima that it is relative to, in base 2, and the
    LSE [N, the heads that count]. N is a multiple of `BLOCK_TILES`.
    """
    log2_sums = lse * LOG2_E
    weights = jnp.exp2(maxima[..., : lse.shape[1]] - log2_sums[:, None])
    return _log_sums(fold_batch(p), fold_batch(weights)).reshape(len(p), -1)


def _log_sums(p: jax.Array, weights: jax.Array) -> jax.Array:
    """P [tiles, H, 64] and weights [tiles, the heads that count] give [tiles, 64]."""
    tiles, heads = weights.shape

    def sparse_attention_targets(p: Ref, weights: Ref, out: Ref) -> None:
        own = pl.ds(lax.axis_index("block") * BLOCK_TILES, BLOCK_TILES)

        def add(head: jax.Array, total: jax.Array) -> jax.Array:
            weight = across_columns(load_small(weights.at[own, head], _LAYOUT.reduce(1)), TILE)
            return total + weight * load_small(p.at[own, head], _LAYOUT).astype(jnp.float32)

        zeros, unroll = full((BLOCK_TILES, TILE), 0, _LAYOUT), math.gcd(heads, _HEADS_IN_FLIGHT)
        store_small(out.at[own], jnp.log(lax.fori_loop(0, heads, add, zeros, unroll=unroll)))

    return pallas_kernel(
        sparse_attention_targets,
        out_type=jax.ShapeDtypeStruct((tiles, TILE), jnp.float32),
        grid=(tiles // BLOCK_TILES,),
        grid_names=("block",),
        compiler_params=COMPILER_PARAMS,
    )(p, weights)
