"""Weighted sums of a token's selected rows: O = P V in the forward pass, and dQ = dS K backward.

A block is one warpgroup, which sums up to 128 channels for up to 128 heads. The next tiles of
weights and rows arrive while it multiplies one. The matrix units and L2 bound it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.sparse.rotation import Rotation
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    PER_ROW,
    TILE,
    across_columns,
    full,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.sparse.chunks import Chunk, Work
from jaxdsa._src.kernels.portable.sparse.weights import Unnormalized
from jaxdsa._src.kernels.portable.toolkit import mma_sum

_STAGES = 2


def sum_rows(
    chunk: Chunk,
    weights: jax.Array,
    kv: jax.Array,
    columns: range,
    out: Ref,
    softmax: Unnormalized | None = None,
    rotation: Rotation | None = None,
) -> None:
    """Writes the chunk's tokens of `out` [N, H, channels], from `weights` [chunk, tiles, H, 64].

    Slices of the channels begin at `columns`. With `softmax`, the weights are its P, and the
    sum is rescaled as its maxima grow.
    """
    heads, width = chunk.block_heads, columns.step

    def sparse_attention_sums(work: Work, *refs: Ref) -> None:
        weights, kv, softmax, rotation, out, weight_tiles, row_tiles = refs
        kv_tiles, own = work.kv_tiles, work.heads()
        channels = pl.ds(columns.start + work.channel_slice * width, width)

        def fetch(step: jax.Array | int, ids: jax.Array, stage: jax.Array | int) -> None:
            @pl.when(step < kv_tiles.steps)
            def _() -> None:
                ptx.copy_rows(work.tile(weights, step).at[own], 0, weight_tiles.at[stage])
                ptx.gather_tile(kv.at[:, channels], ids, row_tiles.at[pl.ds(stage * TILE, TILE)])

            ptx.commit_copies()

        def maximum(step: jax.Array) -> jax.Array:
            maxima = work.tile(softmax.maxima, jnp.minimum(step, kv_tiles.steps - 1))
            return load_small(maxima.at[own], PER_ROW)

        def add_tile(step: jax.Array, total: jax.Array) -> jax.Array:
            stage, ids = lax.rem(step, _STAGES), kv_tiles.load(step + _STAGES, ptx.IDS_LAYOUT)
            if softmax is not None:  # These loads arrive under the product.
                now, then = maximum(step), maximum(step + 1)
            rows = row_tiles.at[pl.ds(stage * TILE, TILE)]
            total = mma_sum([(weight_tiles.at[stage], rows)], plus=total)
            # Past this barrier, the next stage has landed and every warp is done with this one.
            ptx.wait_for_copies(_STAGES - 2)
            ptx.sync_warpgroup()
            fetch(step + _STAGES, ids, stage)
            if softmax is not None:
                total *= across_columns(jnp.exp2(now - then), width)
            return total

        for stage in range(_STAGES):
            fetch(stage, kv_tiles.load(stage, ptx.IDS_LAYOUT), stage)
        ptx.wait_for_copies(_STAGES - 1)
        ptx.sync_warpgroup()
        total = lax.fori_loop(0, kv_tiles.steps, add_tile, full((heads, width), 0, ACC_LAYOUT))
        if softmax is not None:
            normalizer = load_small(softmax.normalizer.at[work.place, own], PER_ROW)
            total *= across_columns(normalizer, width)

        staging = row_tiles.at[pl.ds(0, heads)]
        staging[...] = total.astype(staging.dtype)
        if rotation is not None:
            for tile in rotation.tiles:
                owner, column = divmod(tile * TILE, width)
                given = total, tile, column, staging
                store = functools.partial(rotation.of_token(work.token).store_turned, *given)
                pl.when(work.channel_slice == owner)(store)
        ptx.sync_warpgroup()
        ptx.store_rows(staging, out.at[work.token, own, channels], 0)

    chunk.launch(
        sparse_attention_sums,
        [weights, kv, softmax, rotation, out],
        scratch=[
            swizzled_smem((_STAGES, heads, TILE), kv.dtype),
            swizzled_smem((_STAGES * TILE, width), kv.dtype),
        ],
        slices=len(columns),
    )
