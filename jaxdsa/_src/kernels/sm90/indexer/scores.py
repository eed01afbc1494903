"""Index scores, sum over heads of w ReLU(Q Kᵀ), for patches of 64 queries by 384 keys.

- Warpgroup 3, the producer, streams Q through six stages by TMA, one head at a time.
- Warpgroups 0 to 2, the consumers, each keep 128 keys in SMEM. While one applies the ReLU and the
  weights, the others' WGMMAs run.

Blocks are persistent. The tensor cores bound it.
"""

from typing import Any, NamedTuple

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
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    down_rows,
    full,
    load_small,
    sm_count,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum

CONSUMERS = 3
_KEYS_EACH = 128  # S and the running scores then take 128 of a thread's 160 registers.
_STAGES = 6


class _Smem(NamedTuple):
    query: Ref  # [stage, query, channel] of one head.
    keys: Ref  # [consumer, key, channel]
    q_full: Ref
    q_empty: Ref
    k_full: Ref


def patch_keys(key: jax.Array) -> int:
    return CONSUMERS * _KEYS_EACH // _shrinking(key)


def _shrinking(key: jax.Array) -> int:
    """SMEM holds half as many keys and stages if they are wider than 256 bytes."""
    return pl.cdiv(key.shape[-1] * key.dtype.itemsize, 256)


def score_patches(
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    key_scales: jax.Array | None,
    patches: Patches,
    *,
    columns: int,
) -> jax.Array:
    (_, heads, dim), width = query.shape, patch_keys(key)
    each, stages = width // CONSUMERS, _STAGES // _shrinking(key)
    blocks = min(sm_count(), len(patches.query_tile))

    def indexer_scores(
        query: Ref,
        key: Ref,
        weights: Ref,
        key_scales: Ref,
        patches: Patches,
        ranks: Ref,
        *scratch: Ref,
    ) -> None:
        smem, warpgroup = _Smem(*scratch), lax.axis_index("warpgroup")
        block = lax.axis_index("block")
        # Blocks take neighbouring patches, which find their queries in L2.
        iterations = lax.div(patches.count[0] - block + blocks - 1, blocks)

        def queries_of(iteration: jax.Array) -> Any:
            return pl.ds(patches.query_tile[iteration * blocks + block] * TILE, TILE)

        @pl.when(warpgroup == CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(32, action="decrease")

            @pl.loop(0, iterations)
            def _(iteration: jax.Array) -> None:
                _produce_heads(query.at[queries_of(iteration)], iteration * heads, smem)

            @pl.loop(0, jnp.minimum(iterations * heads, stages))
            def _(stage: jax.Array) -> None:
                plgpu.barrier_wait(smem.q_empty.at[stage])

        @pl.when(warpgroup < CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(160, action="increase")

            @pl.loop(0, iterations)
            def _(iteration: jax.Array) -> None:
                patch, offset = iteration * blocks + block, warpgroup * each
                keys = pl.ds(patches.first_key[patch] * KEY_ALIGNMENT + offset, each)
                mine = weights.at[:, queries_of(iteration)]
                scores = _score(key.at[keys], mine, iteration * heads, smem, warpgroup)
                if key_scales is not None:
                    scores *= down_rows(load_small(key_scales.at[keys], PER_COLUMN), TILE)
                store_small(ranks.at[:, pl.ds(patch * width + offset, each)], radix_key(scores))

    return pallas_kernel(
        indexer_scores,
        out_type=jax.ShapeDtypeStruct((TILE, columns), jnp.uint32),
        scratch_types=_Smem(
            query=swizzled_smem((stages, TILE, dim), query.dtype),
            keys=swizzled_smem((CONSUMERS, each, dim), query.dtype),
            q_full=plgpu.Barrier(num_barriers=stages),
            q_empty=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages),
            k_full=plgpu.Barrier(num_barriers=CONSUMERS),
        ),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, key, weights, key_scales, patches)


def _produce_heads(query: Ref, heads_before: jax.Array, smem: _Smem) -> None:
    @pl.loop(0, query.shape[1])
    def _(head: jax.Array) -> None:
        stage = lax.rem(heads_before + head, stages := smem.query.shape[0])
        pl.when(heads_before + head >= stages)(lambda: plgpu.barrier_wait(smem.q_empty.at[stage]))
        plgpu.copy_gmem_to_smem(query.at[:, head], smem.query.at[stage], smem.q_full.at[stage])


def _score(
    key: Ref, weights: Ref, heads_before: jax.Array, smem: _Smem, consumer: jax.Array
) -> jax.Array:
    keys = smem.keys.at[consumer]
    plgpu.commit_smem()  # Every warp is done with the previous keys.
    plgpu.copy_gmem_to_smem(key, keys, smem.k_full.at[consumer])
    plgpu.barrier_wait(smem.k_full.at[consumer])

    def add_head(head: jax.Array, scores: jax.Array) -> jax.Array:
        stage = lax.rem(heads_before + head, smem.query.shape[0])
        weight = load_small(weights.at[head], PER_ROW)
        plgpu.barrier_wait(smem.q_full.at[stage])
        s = wgmma_sum([(smem.query.at[stage], transposed(keys))])
        plgpu.barrier_arrive(smem.q_empty.at[stage])
        return scores + jnp.maximum(s, 0.0) * across_columns(weight, s.shape[1])

    return lax.fori_loop(0, weights.shape[0], add_head, full((TILE, key.shape[0]), 0, ACC_LAYOUT))
