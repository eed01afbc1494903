"""The kernel that scores patches of 64 queries by 384 keys for the indexer's selection."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.launch import MULTIPROCESSORS
from jaxdsa._src.kernels.tiles import (
    COMPILER_PARAMS,
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    down_rows,
    full,
    load_small,
    sum_of_products,
    swizzled_buffer,
    transposed,
)

_SCORERS = 3  # While one weights its products, the others keep the matrix units busy.
_KEYS_EACH = 128  # The products and their sum then take 128 of a thread's 160 registers.
_STAGES = 6
PATCH_KEYS = _SCORERS * _KEYS_EACH
KEY_ALIGNMENT = 16  # A patch starts at a multiple of this.


class Patches(NamedTuple):
    """The work of one launch."""

    count: Any  # [1]
    query_tile: Any  # [capacity]
    first_key: Any  # [capacity], divided by the alignment.


class _Shared(NamedTuple):
    query: Ref  # [stage, query, channel] of one head.
    keys: Ref  # [scorer, key, channel]
    query_in: Ref
    query_free: Ref
    keys_in: Ref


def score_patches(
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    key_scales: jax.Array | None,
    patches: Patches,
    *,
    columns: int,
) -> jax.Array:
    """[N, G, E], [S, E], weights [G, N] and scales [S] give the patches' ranks side by side.

    The result is uint32 [64, columns]. A higher score has a lower rank.
    """
    _, heads, dim = query.shape
    blocks = min(MULTIPROCESSORS, len(patches.query_tile))

    def indexer_scores(
        query: Ref,
        key: Ref,
        weights: Ref,
        key_scales: Ref,
        patches: Patches,
        ranks: Ref,
        *scratch: Ref,
    ) -> None:
        shared, warpgroup = _Shared(*scratch), lax.axis_index("warpgroup")
        block = lax.axis_index("block")
        # Blocks stay resident and take neighbouring patches, which find their queries in L2.
        turns = lax.div(patches.count[0] - block + blocks - 1, blocks)

        def queries_of(turn: jax.Array) -> Any:
            return pl.ds(patches.query_tile[turn * blocks + block] * TILE, TILE)

        @pl.when(warpgroup == _SCORERS)
        def _() -> None:
            plgpu.set_max_registers(32, action="decrease")

            @pl.loop(0, turns)
            def _(turn: jax.Array) -> None:
                _stream_heads(query.at[queries_of(turn)], turn * heads, shared)

            @pl.loop(0, jnp.minimum(turns * heads, _STAGES))
            def _(stage: jax.Array) -> None:
                plgpu.barrier_wait(shared.query_free.at[stage])

        @pl.when(warpgroup < _SCORERS)
        def _() -> None:
            plgpu.set_max_registers(160, action="increase")

            @pl.loop(0, turns)
            def _(turn: jax.Array) -> None:
                patch, offset = turn * blocks + block, warpgroup * _KEYS_EACH
                keys = pl.ds(patches.first_key[patch] * KEY_ALIGNMENT + offset, _KEYS_EACH)
                mine = weights.at[:, queries_of(turn)]
                scores = _score(key.at[keys], mine, turn * heads, shared, warpgroup)
                if key_scales is not None:
                    scores *= down_rows(load_small(key_scales.at[keys], PER_COLUMN), TILE)
                store_small(
                    ranks.at[:, pl.ds(patch * PATCH_KEYS + offset, _KEYS_EACH)], _rank(scores)
                )

    return plgpu.kernel(
        indexer_scores,
        out_type=jax.ShapeDtypeStruct((TILE, columns), jnp.uint32),
        scratch_types=_Shared(
            query=swizzled_buffer((_STAGES, TILE, dim), query.dtype),
            keys=swizzled_buffer((_SCORERS, _KEYS_EACH, dim), query.dtype),
            query_in=plgpu.Barrier(num_barriers=_STAGES),
            query_free=plgpu.Barrier(num_arrivals=_SCORERS, num_barriers=_STAGES),
            keys_in=plgpu.Barrier(num_barriers=_SCORERS),
        ),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_SCORERS + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, key, weights, key_scales, patches)


def _stream_heads(query: Ref, heads_before: jax.Array, shared: _Shared) -> None:
    @pl.loop(0, query.shape[1])
    def _(head: jax.Array) -> None:
        stage = lax.rem(heads_before + head, _STAGES)
        pl.when(heads_before + head >= _STAGES)(
            lambda: plgpu.barrier_wait(shared.query_free.at[stage])
        )
        plgpu.copy_gmem_to_smem(
            query.at[:, head], shared.query.at[stage], shared.query_in.at[stage]
        )


def _score(
    key: Ref, weights: Ref, heads_before: jax.Array, shared: _Shared, scorer: jax.Array
) -> jax.Array:
    keys = shared.keys.at[scorer]
    plgpu.commit_smem()  # Every warp is done with the previous keys.
    plgpu.copy_gmem_to_smem(key, keys, shared.keys_in.at[scorer])
    plgpu.barrier_wait(shared.keys_in.at[scorer])

    def add_head(head: jax.Array, scores: jax.Array) -> jax.Array:
        stage = lax.rem(heads_before + head, _STAGES)
        weight = load_small(weights.at[head], PER_ROW)
        plgpu.barrier_wait(shared.query_in.at[stage])
        products = sum_of_products([(shared.query.at[stage], transposed(keys))])
        plgpu.barrier_arrive(shared.query_free.at[stage])
        return scores + jnp.maximum(products, 0.0) * across_columns(weight, _KEYS_EACH)

    return lax.fori_loop(0, weights.shape[0], add_head, full((TILE, _KEYS_EACH), 0, MATRIX))


def _rank(scores: jax.Array) -> jax.Array:
    """Unsigned integers that fall as scores rise. Both zeros tie, and so do NaN and -inf."""
    lowest = float(jnp.finfo(jnp.float32).min)
    scores = jnp.where(scores == 0, 0.0, jnp.where(scores > lowest, scores, lowest))
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    return jnp.where(scores < 0, bits, bits ^ 0x7FFFFFFF)
