"""Scores of whole blocks, the largest of Q Kᵀ over a block's keys, for patches as in `scores.py`.

Three warpgroups each take 128 blocks, and stream the same key of all of them at a time, so the
maximum is elementwise. Each loads its own tiles by TMA, which reads zeros past the last block.
Blocks are persistent. L2 bounds it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.indexer.radix_select import KEY_ALIGNMENT, radix_key
from jaxdsa._src.kernels.common.indexer.topk import Patches
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    COMPILER_PARAMS,
    TILE,
    full,
    sm_count,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90.indexer.scores import CONSUMERS, patch_keys
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum

_STAGES = 2


def score_blocks(query: jax.Array, key: jax.Array, patches: Patches, *, columns: int) -> jax.Array:
    (_, size, dim), width = key.shape, patch_keys(key)
    blocks, each = min(sm_count(), len(patches.query_tile)), width // CONSUMERS

    def indexer_block_scores(
        query: Ref, key: Ref, patches: Patches, ranks: Ref, *scratch: Ref
    ) -> None:
        block, consumer = lax.axis_index("block"), lax.axis_index("warpgroup")
        keys, k_full = scratch

        @pl.loop(0, lax.div(patches.count[0] - block + blocks - 1, blocks))
        def _(iteration: jax.Array) -> None:
            patch = iteration * blocks + block
            mine = pl.ds(patches.first_key[patch] * KEY_ALIGNMENT + consumer * each, each)

            def slot(member: jax.Array) -> jax.Array:
                return consumer * _STAGES + lax.rem(member, _STAGES)

            def load(member: jax.Array) -> None:
                stage = slot(member)
                plgpu.copy_gmem_to_smem(key.at[mine, member], keys.at[stage], k_full.at[stage])

            pl.loop(0, min(_STAGES, size))(load)
            rows = query.at[pl.ds(patches.query_tile[patch] * TILE, TILE)]
            queries = plgpu.load(rows, layout=ACC_LAYOUT, optimized=False)

            def step(member: jax.Array, best: jax.Array) -> jax.Array:
                plgpu.barrier_wait(k_full.at[slot(member)])
                s = wgmma_sum([(queries, transposed(keys.at[slot(member)]))])
                plgpu.commit_smem()  # Every warp is done with the stage.
                pl.when(member + _STAGES < size)(lambda: load(member + _STAGES))
                return jnp.maximum(best, s)

            best = lax.fori_loop(0, size, step, full((TILE, each), -jnp.inf, ACC_LAYOUT))
            store_small(ranks.at[:, pl.ds(patch * width + consumer * each, each)], radix_key(best))

    return pallas_kernel(
        indexer_block_scores,
        out_type=jax.ShapeDtypeStruct((TILE, columns), jnp.uint32),
        scratch_types=[
            swizzled_smem((CONSUMERS * _STAGES, each, dim), key.dtype),
            plgpu.Barrier(num_barriers=CONSUMERS * _STAGES),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, key, patches)
