"""Sparse attention, first backward kernel: P = exp(S - LSE) and dS = P (dP - delta), to HBM.

- Warpgroup 2, the producer, gathers Q, O and dO, and then the KV tiles.
- Warpgroup 0 holds Q in registers, and recomputes S = Q Kᵀ and P.
- Warpgroup 1 holds dO in registers, takes delta = rowsum(dO O), dP = dO Vᵀ and dS, and stores both.

It has the forward kernel's pipeline, and the same bound: SMEM bandwidth.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.kv_tiles import KvTiles, TiledSelection
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.sparse.rotation import Rotation
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    COMPILER_PARAMS,
    LOG2_E,
    PER_ROW,
    TILE,
    across_columns,
    full,
    load_small,
    rowsum_of_product,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.sparse.pipeline import (
    Pipeline,
    WorkTile,
    persistent_blocks,
    persistent_loop,
)
from jaxdsa._src.kernels.sm90.wgmma import transposed


class _Smem(NamedTuple):
    pipeline: Pipeline
    q_rope: Ref
    p_ds: Ref  # [stage, P or dS, head, key]
    p_full: Ref
    p_ds_empty: Ref


class _Counts(NamedTuple):
    """The tiles that have passed through the pipeline, and how many of them were KV tiles."""

    tiles: jax.Array
    steps: jax.Array

    def after(self, leading: list[Ref]) -> "_Counts":
        return _Counts(self.tiles + len(leading), self.steps)


def compute_p_ds(
    query: jax.Array,
    kv: jax.Array,
    selection: TiledSelection,
    d_out: jax.Array,
    rotation: Rotation | None,
    out: jax.Array | None,
    lse: jax.Array,
    delta: jax.Array,
    do_dot_o: Ref,
    first_token: jax.Array,
    *,
    num_tokens: int,
    steps: int,
    scale: float,
) -> jax.Array:
    """For `num_tokens` queries from `first_token` on: [token, step, 2, H, 64 keys].

    Entry 0 is P and entry 1 is dS times the scale, as `ptx.bulk_store` leaves
    them. Steps that a query does not take, and tokens past the end, stay unwritten. Given `out`, it
    puts `d_out . out` into `do_dot_o`, and counts it as a further part of `delta`.
    """
    (tokens, heads, dim), value_dim = query.shape, d_out.shape[2]
    blocks = persistent_blocks(num_tokens, heads)

    def sparse_attention_p_ds(
        query: Ref,
        kv: Ref,
        selection: TiledSelection,
        d_out: Ref,
        rotation: Rotation | None,
        out: Ref,
        lse: Ref,
        delta: Ref,
        do_dot_o: Ref,
        first: Ref,
        p_ds: Ref,
        *scratch: Ref,
    ) -> None:
        smem, warpgroup = _Smem(*scratch), lax.axis_index("warpgroup")
        pipeline, first = smem.pipeline, first[0]
        ptx.init_mbarriers(pipeline.full_barriers)
        # A token's tiles arrive in this order, and then its keys.
        leading = [query, d_out] if out is None else [query, out, d_out]

        def for_each_work_tile(serve: Any) -> _Counts:
            def step(work: WorkTile, counts: _Counts) -> _Counts:
                kv_tiles = KvTiles.of(selection, work.token)
                kv_tiles = kv_tiles.serpentine((work.token - first) * (heads // TILE))
                pl.when(kv_tiles.steps > 0)(lambda: serve(work, kv_tiles, counts))
                tiles = jnp.where(kv_tiles.steps > 0, len(leading) + kv_tiles.steps, 0)
                return _Counts(counts.tiles + tiles, counts.steps + kv_tiles.steps)

            count, start = jnp.minimum(num_tokens, tokens - first), _Counts(*[jnp.int32(0)] * 2)
            return persistent_loop(first, count, heads, blocks, step, start)

        @pl.when(warpgroup == 0)
        def _() -> None:
            plgpu.set_max_registers(216, action="increase")
            pipeline.consumer_start()

            def serve(work: WorkTile, kv_tiles: KvTiles, counts: _Counts) -> None:
                lse_log2 = load_small(work.of(lse), PER_ROW) * LOG2_E
                fragments, rope = _load_q(counts.tiles, smem, dim > value_dim)
                for number in range(1, len(leading)):
                    _skip(pipeline, counts.tiles + number)
                _p_mainloop(fragments, rope, lse_log2, kv_tiles, counts.after(leading), smem, scale)

            plgpu.barrier_wait(smem.p_ds_empty.at[lax.rem(for_each_work_tile(serve).steps, 2)])

        @pl.when(warpgroup == 1)
        def _() -> None:
            plgpu.set_max_registers(216, action="increase")
            pipeline.consumer_start()
            plgpu.barrier_arrive(smem.p_ds_empty.at[0])

            @for_each_work_tile
            def _(work: WorkTile, kv_tiles: KvTiles, counts: _Counts) -> None:
                own, keys = rotation and rotation.of_token(work.token), counts.after(leading)
                given = load_small(work.of(delta), PER_ROW)
                _skip(pipeline, counts.tiles)
                fragments, dot = _load_do(own, keys.tiles - 1, pipeline, out is not None)
                if out is not None:
                    store_small(work.of(do_dot_o), dot)
                mine = p_ds.at[work.token - first, :, :, work.heads]
                _ds_mainloop(fragments, given + dot, mine, kv_tiles, keys, smem, scale)

            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        @pl.when(warpgroup == 2)
        def _() -> None:
            plgpu.set_max_registers(72, action="decrease")

            @for_each_work_tile
            def _(work: WorkTile, kv_tiles: KvTiles, counts: _Counts) -> None:
                for number, source in enumerate(leading):
                    pipeline.produce_heads(counts.tiles + number, work.of(source), kv_tiles)
                pipeline.produce_keys(counts.after(leading).tiles, kv, kv_tiles)

            pipeline.producer_tail()

    return pallas_kernel(
        sparse_attention_p_ds,
        out_type=jax.ShapeDtypeStruct((num_tokens, steps, 2, heads, TILE), query.dtype),
        scratch_types=_Smem(
            pipeline=Pipeline.scratch(value_dim, query.dtype, missing=2, consumers=2),
            q_rope=swizzled_smem((TILE, TILE), query.dtype),
            p_ds=swizzled_smem((2, 2, TILE, TILE), query.dtype),
            p_full=plgpu.Barrier(num_barriers=2),
            p_ds_empty=plgpu.Barrier(num_barriers=2),
        ),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, kv, selection, d_out, rotation, out, lse, delta, do_dot_o, first_token.reshape(1))


def _skip(pipeline: Pipeline, count: jax.Array) -> None:
    for part in pipeline.parts:
        pipeline.consumer_wait(count, part)
        pipeline.consumer_release(count, part)


def _gemm_with_keys(
    fragments: list[jax.Array],
    rope: Ref | None,
    pipeline: Pipeline,
    count: jax.Array,
    start: jax.Array,
) -> jax.Array:
    """`start + fragments @ Kᵀ`. The caller has waited for the tile's first part."""

    def multiply(acc: Ref) -> None:
        for part in pipeline.parts:
            if part > 0:
                pipeline.consumer_wait(count, part)
            if rope is not None and part == pipeline.part_with_rope:
                plgpu.wgmma(acc, rope, transposed(pipeline.rope_of(count)))
            plgpu.wgmma(acc, fragments[part], transposed(pipeline.part(count, part)))
            if part > 0:
                plgpu.wgmma_wait(1)
                pipeline.consumer_release(count, part - 1)

    acc = pl.run_state(multiply)(plgpu.ACC.init(start))
    pipeline.consumer_release(count, pipeline.parts[-1])
    return acc


def _load_q(count: jax.Array, smem: _Smem, has_rope: bool) -> tuple[list[jax.Array], Ref]:
    """Q's parts in registers, and any RoPE part in SMEM."""
    pipeline, fragments = smem.pipeline, []
    for part in pipeline.parts:
        pipeline.consumer_wait(count, part)
        fragments.append(plgpu.load(pipeline.part(count, part), layout=ACC_LAYOUT))
        if has_rope and part == pipeline.part_with_rope:
            plgpu.commit_smem()  # Every warp is done with the previous token's.
            smem.q_rope[...] = plgpu.load(pipeline.rope_of(count), layout=ACC_LAYOUT)
            plgpu.commit_smem()
        pipeline.consumer_release(count, part)
    return fragments, smem.q_rope if has_rope else None


def _p_mainloop(
    fragments: list[jax.Array],
    rope: Ref,
    lse_log2: jax.Array,
    kv_tiles: KvTiles,
    first: _Counts,
    smem: _Smem,
    scale: float,
) -> None:
    pipeline = smem.pipeline

    @pl.loop(0, kv_tiles.steps)
    def _(index: jax.Array) -> None:
        count, stage = first.tiles + index, lax.rem(first.steps + index, 2)
        pipeline.consumer_wait(count, 0)
        s = _gemm_with_keys(fragments, rope, pipeline, count, pipeline.bias_of(count))
        p = jnp.exp2(s * (scale * LOG2_E) - across_columns(lse_log2, TILE))
        plgpu.barrier_wait(smem.p_ds_empty.at[stage])
        smem.p_ds[stage, 0] = p.astype(smem.p_ds.dtype)
        plgpu.commit_smem()
        plgpu.barrier_arrive(smem.p_full.at[stage])


def _load_do(
    rotation: Rotation | None, count: jax.Array, pipeline: Pipeline, follows_out: bool
) -> tuple[list[jax.Array], jax.Array]:
    """dO's parts, with the inverse RoPE undone, and rowsum(dO O) if O came just before."""
    fragments, dot = [], full((TILE,), 0, PER_ROW)
    for part in pipeline.parts:
        pipeline.consumer_wait(count, part)
        d_out = pipeline.part(count, part)
        if follows_out:
            pipeline.consumer_wait(count - 1, part)
            dot += rowsum_of_product(d_out, pipeline.part(count - 1, part))
            pipeline.consumer_release(count - 1, part)
        for tile in rotation.tiles if rotation else ():
            if rotation and tile * TILE // pipeline.width == part:
                rotation.turn_in_place(d_out, tile, tile * TILE % pipeline.width)
                plgpu.commit_smem()
        fragments.append(plgpu.load(d_out, layout=ACC_LAYOUT))
        pipeline.consumer_release(count, part)
    return fragments, dot


def _ds_mainloop(
    fragments: list[jax.Array],
    delta: jax.Array,
    p_ds: Ref,
    kv_tiles: KvTiles,
    first: _Counts,
    smem: _Smem,
    scale: float,
) -> None:
    pipeline, minus_delta = smem.pipeline, -delta

    @pl.loop(0, kv_tiles.steps)
    def _(index: jax.Array) -> None:
        count, stage = first.tiles + index, lax.rem(first.steps + index, 2)
        pipeline.consumer_wait(count, 0)
        start = plgpu.layout_cast(across_columns(minus_delta, TILE), ACC_LAYOUT)
        dp_minus_delta = _gemm_with_keys(fragments, None, pipeline, count, start)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The previous step's store.
        plgpu.barrier_arrive(smem.p_ds_empty.at[1 - stage])
        plgpu.barrier_wait(smem.p_full.at[stage])
        p = plgpu.load(smem.p_ds.at[stage, 0], layout=ACC_LAYOUT)
        ds = p.astype(jnp.float32) * dp_minus_delta * scale
        smem.p_ds[stage, 1] = ds.astype(p_ds.dtype)
        plgpu.commit_smem()
        for kind in range(2):
            ptx.bulk_store(smem.p_ds.at[stage, kind], p_ds.at[kv_tiles.tile(index), kind])
