"""Sparse attention, forward: O = softmax(Q Kᵀ) V for 64 heads of one token, by online softmax.

Heads take the place of FlashAttention's query rows, and V is the first channels of K.

- Warpgroup 3, the producer, gathers Q and then the KV tiles.
- Warpgroup 2 holds most of Q in registers, computes S = Q Kᵀ and the softmax, and puts P in SMEM.
- Warpgroups 0 and 1 each accumulate P V for half of O's channels, and store it by TMA.

SMEM bandwidth bounds it: a KV tile moves 270 KB, which takes as long as its WGMMAs.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.kv_tiles import KvTiles, TiledSelection
from jaxdsa._src.kernels.common.launch import pallas_kernel, round_up
from jaxdsa._src.kernels.common.sparse.rotation import Rotation
from jaxdsa._src.kernels.common.sparse.targets import BLOCK_TILES
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    COMPILER_PARAMS,
    LOG2_E,
    LOWEST,
    PER_ROW,
    TILE,
    across_columns,
    full,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.sparse.pipeline import (
    STAGES,
    Pipeline,
    WorkTile,
    persistent_blocks,
    persistent_loop,
    stage_of,
)
from jaxdsa._src.kernels.sm90.wgmma import transposed

_PV_CONSUMERS, _QK_CONSUMER, _PRODUCER = 2, 2, 3
_Q_IN_REGISTERS = 384  # Channels. The others stay in SMEM.


class _Smem(NamedTuple):
    # Q passes through before its KV tiles. A tile's P overwrites its `rope`, and O's rescale
    # factors its `bias`. O is staged for TMA in the last tile's `values`.
    pipeline: Pipeline
    q_part: Ref
    q_rope: Ref
    p_full: Ref
    pv_order: Ref  # As in FlashAttention-3's ping-pong, it orders the two GEMMs.
    normalizer_empty: Ref

    @property
    def normalizer(self) -> Ref:
        return self.pipeline.bias.at[STAGES]


def attend(
    query: jax.Array,
    kv: jax.Array,
    selection: TiledSelection,
    sinks: jax.Array,
    rotation: Rotation | None,
    *,
    scale: float,
    value_dim: int,
    stores_p: bool = False,
) -> tuple[jax.Array, ...]:
    """[N, H, D], [S, D] and sinks [B, H] give the output [N, H, Dv] and the LSE without the sink.

    H is a multiple of 64, Dv one of 128, and D is Dv or Dv + 64. With `stores_p`, it also
    gives the listed tiles' P [N, tiles, H, 64] before normalisation, and the maxima that it is
    relative to, in base 2. Their N is padded for `log_targets`, and unused tiles stay unwritten.
    """
    tokens, heads, dim = query.shape
    blocks = persistent_blocks(tokens, heads)

    def sparse_attention_forward(
        query: Ref,
        kv: Ref,
        selection: TiledSelection,
        sinks: Ref,
        rotation: Rotation | None,
        out: Ref,
        lse: Ref,
        *rest: Ref,
    ) -> None:
        stored, scratch = rest[: 2 * stores_p], rest[2 * stores_p :]
        smem, warpgroup = _Smem(*scratch), lax.axis_index("warpgroup")
        pipeline = smem.pipeline
        ptx.init_mbarriers(pipeline.full_barriers)

        def for_each_work_tile(serve: Any) -> None:
            def step(work: WorkTile, count: jax.Array) -> jax.Array:
                kv_tiles = KvTiles.of(selection, work.token)
                serve(work, kv_tiles, count)
                return count + 1 + kv_tiles.at_least_one().steps

            persistent_loop(0, tokens, heads, blocks, step, jnp.int32(0))

        @pl.when(warpgroup == _PRODUCER)
        def _() -> None:
            plgpu.set_max_registers(24, action="decrease")

            @for_each_work_tile
            def _(work: WorkTile, kv_tiles: KvTiles, count: jax.Array) -> None:
                pipeline.produce_heads(count, work.of(query), kv_tiles)
                pipeline.produce_keys(count + 1, kv, kv_tiles.at_least_one())

            pipeline.producer_tail()

        @pl.when(warpgroup == _QK_CONSUMER)
        def _() -> None:
            plgpu.set_max_registers(168, action="increase")
            pipeline.consumer_start()

            @for_each_work_tile
            def _(work: WorkTile, kv_tiles: KvTiles, count: jax.Array) -> None:
                sink = sinks.at[lax.div(work.token, tokens // sinks.shape[0]), work.heads]

                def store_p(step: jax.Array, p: Ref, maxima: jax.Array) -> None:
                    own = work.token, kv_tiles.first + step, work.heads
                    plgpu.copy_smem_to_gmem(p, stored[0].at[own])
                    store_small(stored[1].at[own], maxima)

                steps, store = kv_tiles.at_least_one().steps, store_p if stores_p else None
                _qk_softmax(sink, work.of(lse), store, steps, count, smem, scale, dim)

            plgpu.barrier_wait(smem.normalizer_empty)

        @pl.when(warpgroup < _PV_CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(160, action="increase")
            plgpu.barrier_arrive(smem.normalizer_empty)

            @for_each_work_tile
            def _(work: WorkTile, kv_tiles: KvTiles, count: jax.Array) -> None:
                own = rotation and rotation.of_token(work.token)
                _pv(work.of(out), own, kv_tiles.at_least_one().steps, count + 1, smem, warpgroup)

    shapes: list[Any] = [((tokens, heads, value_dim), (tokens, heads))]
    if stores_p:
        per_tile = round_up(tokens, BLOCK_TILES), selection.ids.shape[1], heads
        shapes += [((*per_tile, TILE), per_tile)]
    kinds = query.dtype, jnp.float32
    return pallas_kernel(
        sparse_attention_forward,
        out_type=[x for pair in shapes for x in map(jax.ShapeDtypeStruct, pair, kinds)],
        scratch_types=_Smem(
            pipeline=Pipeline.scratch(value_dim, query.dtype, missing=1, consumers=1),
            q_part=swizzled_smem((TILE, 2 * TILE), query.dtype),
            q_rope=swizzled_smem((TILE, TILE), query.dtype),
            p_full=plgpu.Barrier(num_barriers=STAGES),
            pv_order=plgpu.Barrier(num_barriers=STAGES),
            normalizer_empty=plgpu.Barrier(num_arrivals=_PV_CONSUMERS),
        ),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_PRODUCER + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, kv, selection, sinks, rotation)


def _load_q(count: jax.Array, smem: _Smem, has_rope: bool) -> list[Any]:
    """Q's parts, in registers as far as they fit."""
    pipeline, parts = smem.pipeline, []
    for part in pipeline.parts:
        pipeline.consumer_wait(count, part)
        parts.append(plgpu.load(pipeline.part(count, part), layout=ACC_LAYOUT))
        if part * pipeline.width >= _Q_IN_REGISTERS:
            smem.q_part[...], parts[-1] = parts[-1], smem.q_part
        if has_rope and part == pipeline.part_with_rope:
            smem.q_rope[...] = plgpu.load(pipeline.rope_of(count), layout=ACC_LAYOUT)
        pipeline.consumer_release(count, part)
    plgpu.commit_smem()
    return parts


def _qk_softmax(
    sinks: Ref,
    lse: Ref,
    store_p: Any,
    steps: jax.Array,
    count: jax.Array,
    smem: _Smem,
    scale: float,
    dim: int,
) -> None:
    """The mainloop of the QK consumer."""
    pipeline = smem.pipeline
    has_rope = dim > len(pipeline.parts) * pipeline.width
    query, first = _load_q(count, smem, has_rope), count + 1

    def allow_pv(count: jax.Array) -> None:
        if store_p:  # After PV, the producer takes P's buffer back.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.barrier_arrive(smem.pv_order.at[stage_of(count)])

    def step(count: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (row_max, row_sum), stage, rope = carry, stage_of(count), pipeline.rope_of(count)

        def multiply(s: Ref) -> None:
            for part in pipeline.parts:
                if part > 0:
                    pipeline.consumer_wait(count, part)
                plgpu.wgmma(s, query[part], transposed(pipeline.part(count, part)))
                if has_rope and part == pipeline.part_with_rope:
                    plgpu.wgmma(s, smem.q_rope, transposed(rope))
            # So that the previous tile's PV overlaps this tile's softmax, not its QK.
            pl.when(count > first)(lambda: allow_pv(count - 1))

        pipeline.consumer_wait(count, 0)
        s = pl.run_state(multiply)(plgpu.ACC.init(pipeline.bias_of(count)))
        plgpu.commit_smem()  # Every warp has read `rope` and `bias` before any overwrites them.
        new_max = jnp.maximum(row_max, s.max(axis=1) * (scale * LOG2_E))
        rescale = jnp.exp2(row_max - new_max)
        p = jnp.exp2(s * (scale * LOG2_E) - across_columns(new_max, TILE))
        rope[...] = p.astype(rope.dtype)
        store_small(pipeline.bias.at[stage], rescale)
        plgpu.commit_smem()
        plgpu.barrier_arrive(smem.p_full.at[stage])
        if store_p:
            store_p(count - first, rope, new_max)
        return new_max, row_sum * rescale + p.sum(axis=1)

    start = full((TILE,), LOWEST, PER_ROW), full((TILE,), 0, PER_ROW)
    row_max, row_sum = lax.fori_loop(first, first + steps, step, start)
    with_sink = row_sum + jnp.exp2(load_small(sinks, PER_ROW) * LOG2_E - row_max)
    plgpu.barrier_wait(smem.normalizer_empty)  # The previous token.
    store_small(smem.normalizer, jnp.where(row_sum == 0, 0.0, 1 / with_sink))
    allow_pv(first + steps - 1)
    store_small(lse, row_max / LOG2_E + jnp.log(row_sum))


def _pv(
    out: Ref,
    rotation: Rotation | None,
    steps: jax.Array,
    first: jax.Array,
    smem: _Smem,
    side: jax.Array,
) -> None:
    """The mainloop and epilogue of a PV consumer, which owns every other part of O."""
    pipeline, last = smem.pipeline, first + steps - 1
    parts = [part + side for part in pipeline.parts[::_PV_CONSUMERS]]

    def scaled(o_parts: list[jax.Array], per_head: Ref) -> list[jax.Array]:
        factors = across_columns(load_small(per_head, PER_ROW), pipeline.width)
        return [o_part * factors for o_part in o_parts]

    def step(count: jax.Array, o_parts: list[jax.Array]) -> list[jax.Array]:
        def add_tile(accumulators: list[Ref]) -> None:
            plgpu.barrier_wait(smem.pv_order.at[stage_of(count)])
            for accumulator, part in zip(accumulators, parts, strict=True):
                plgpu.wgmma(accumulator, pipeline.rope_of(count), pipeline.part(count, part))
            for done, part in enumerate(parts, 1):
                plgpu.wgmma_wait(len(parts) - done)
                pl.when(count < last)(functools.partial(pipeline.consumer_release, count, part))

        plgpu.barrier_wait(smem.p_full.at[stage_of(count)])
        o_parts = scaled(o_parts, pipeline.bias.at[stage_of(count)])
        return pl.run_state(add_tile)([plgpu.ACC.init(o_part) for o_part in o_parts])

    o_parts = lax.fori_loop(
        first, last + 1, step, [full((TILE, pipeline.width), 0, ACC_LAYOUT) for _ in parts]
    )
    o_parts = scaled(o_parts, smem.normalizer)
    plgpu.barrier_arrive(smem.normalizer_empty)
    plgpu.commit_smem()  # Every warp is done with the values.
    for number, (o_part, part) in enumerate(zip(o_parts, parts, strict=True)):
        staging = pipeline.part(last, part)
        staging[...] = o_part.astype(out.dtype)
        for tile in rotation.tiles if rotation else ():
            owner, column = divmod(tile * TILE, pipeline.width)
            if rotation and owner // _PV_CONSUMERS == number:
                pl.when(part == owner)(
                    functools.partial(rotation.store_turned, o_part, tile, column, staging)
                )
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, out.at[:, pipeline.channels(part)])
    for done, part in enumerate(parts, 1):
        plgpu.wait_smem_to_gmem(len(parts) - done, wait_read_only=True)
        pipeline.consumer_release(last, part)
