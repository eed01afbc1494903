"""Sparse attention, second backward kernel: dQ = dS K and dKV = dSᵀ Q + Pᵀ dO.

A block takes 128 heads of one token, and a slice of the channels, which leaves room for them.

- Warpgroup 2 loads Q and dO by TMA, gathers the KV tiles, and accumulates dQ.
- Warpgroups 0 and 1 ping-pong over the KV tiles: one computes dKV while the other scatters its own.

L2 bounds it, through the atomic adds to dKV.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.kv_tiles import KvTiles, TiledSelection
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.scatter import Scatter
from jaxdsa._src.kernels.common.sparse.rotation import Rotation
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    COMPILER_PARAMS,
    PER_ROW,
    TILE,
    block_coordinates,
    full,
    slice_width,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.sparse.locality import Pace
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum

_STAGES = 2  # Also the number of warpgroups that scatter: each owns a stage.
BLOCK_HEADS = 2 * TILE


class _Smem(NamedTuple):
    query: Ref  # [head, channel]
    d_out: Ref
    keys: Ref  # [stage * key, channel]. Then dQ is staged here for TMA.
    p_ds: Ref  # [stage, P or dS, head, key]
    q_do_full: Ref
    do_rotated: Ref
    p_ds_full: Ref
    p_ds_empty: Ref


def accumulate_dq_dkv(
    query: jax.Array,
    kv: jax.Array,
    selection: TiledSelection,
    d_out: jax.Array,
    rotation: Rotation | None,
    p_ds: jax.Array,
    first_token: jax.Array,
    pace: Pace,
    d_query: Ref,
    d_kv: Scatter,
) -> None:
    """For the queries that `p_ds` covers, writes `d_query` and adds to `d_kv`.

    Until the rows would fill L2 twice, the slices run side by side, and share P and dS there. Then
    they run one after another, and need less of it for KV and dKV.
    """
    tokens, heads, dim = query.shape
    groups, width = heads // BLOCK_HEADS, slice_width(dim)
    slices = dim // width

    def sparse_attention_dq_dkv(
        query: Ref,
        kv: Ref,
        selection: TiledSelection,
        d_out: Ref,
        rotation: Rotation | None,
        p_ds: Ref,
        first: Ref,
        pace: Pace,
        d_query: Ref,
        d_kv: Scatter,
        *scratch: Ref,
    ) -> None:
        smem, warpgroup = _Smem(*scratch), lax.axis_index("warpgroup")
        ptx.init_mbarriers(smem.p_ds_full)
        items = p_ds.shape[0] * groups
        together, apart = block_coordinates(items, slices), block_coordinates(slices, items)[::-1]
        item, part = (
            jnp.where(pace.crowding[0] < 2, *x) for x in zip(together, apart, strict=True)
        )
        local, group = lax.div(item, groups), lax.rem(item, groups)
        first_tile = item * p_ds.shape[1]
        token, group = first[0] + local, pl.ds(group * BLOCK_HEADS, BLOCK_HEADS)
        channels = pl.ds(part * width, width)

        @pl.when(token < tokens)
        def _() -> None:
            kv_tiles = KvTiles.of(selection, token).serpentine(lax.axis_index("block"))

            @pl.when(warpgroup == _STAGES)
            def _() -> None:
                plgpu.set_max_registers(232, action="increase")

                @pl.when(kv_tiles.steps > 0)
                def _() -> None:
                    # TMA fills channels past dO's last with zeros.
                    for source, target in (query, smem.query), (d_out, smem.d_out):
                        plgpu.copy_gmem_to_smem(
                            source.at[token, group, channels], target, smem.q_do_full
                        )

                pace.await_earlier_waves(stragglers=8)
                _dq_mainloop(kv.at[:, channels], d_query.at[token, group, channels], kv_tiles, smem)

            @pl.when(warpgroup < _STAGES)
            def _() -> None:
                plgpu.set_max_registers(136, action="decrease")
                mine = p_ds.at[local, :, :, group]

                @pl.when(warpgroup < kv_tiles.steps)
                def _() -> None:
                    _load_p_ds(mine.at[kv_tiles.tile(warpgroup)], smem, warpgroup)
                    plgpu.barrier_wait(smem.q_do_full)
                    if rotation is not None:
                        _rotate_do(rotation.of_token(token), part, smem, warpgroup)

                    def add(index: jax.Array, ids: jax.Array, dkv: jax.Array) -> None:
                        d_kv.add(first_tile + index, ids, channels.start, dkv)

                    _dkv_mainloop(mine, add, kv_tiles, smem, warpgroup)

        pl.when(warpgroup == _STAGES)(pace.finish)

    pallas_kernel(
        sparse_attention_dq_dkv,
        scratch_types=_Smem(
            query=swizzled_smem((BLOCK_HEADS, width), query.dtype),
            d_out=swizzled_smem((BLOCK_HEADS, width), query.dtype),
            keys=swizzled_smem((_STAGES * TILE, width), query.dtype),
            p_ds=swizzled_smem((_STAGES, 2, BLOCK_HEADS, TILE), query.dtype),
            q_do_full=plgpu.Barrier(num_arrivals=2),
            do_rotated=plgpu.Barrier(),
            p_ds_full=ptx.mbarriers(_STAGES),
            p_ds_empty=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        ),
        grid=(slices * len(p_ds) * groups,),
        grid_names=("block",),
        num_threads=_STAGES + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, kv, selection, d_out, rotation, p_ds, first_token.reshape(1), pace, d_query, d_kv)


def _dq_mainloop(kv: Ref, d_query: Ref, kv_tiles: KvTiles, smem: _Smem) -> None:
    load_ids = functools.partial(kv_tiles.load, layout=ptx.GATHER_LAYOUT)

    def keys(index: Any) -> Ref:
        return smem.keys.at[pl.ds(lax.rem(index, _STAGES) * TILE, TILE)]

    def gather(index: Any, ids: jax.Array) -> None:
        ptx.gather_rows(kv, kv_tiles.masked(index, ids), keys(index))

    def step(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        dq, ids = carry
        stage = lax.rem(index, _STAGES)
        ptx.cp_async_wait(pending=1)
        plgpu.commit_smem()
        ptx.mbarrier_wait(smem.p_ds_full, stage, lax.div(index, _STAGES))
        # A literal index cannot be lowered inside `run_state`.
        ds = smem.p_ds.at[stage, stage * 0 + 1]
        dq = wgmma_sum([(ds, keys(index))], plus=dq)
        plgpu.barrier_arrive(smem.p_ds_empty.at[stage])
        plgpu.commit_smem()  # Every warp is done with the stage.
        gather(index + 2, ids)
        return dq, load_ids(index + 3)

    first, second, third = (load_ids(index) for index in range(3))
    gather(0, first)
    ptx.cp_async_wait(pending=1)
    gather(1, second)
    dq, _ = lax.fori_loop(0, kv_tiles.steps, step, (full(d_query.shape, 0, ACC_LAYOUT), third))
    ptx.cp_async_wait()
    plgpu.commit_smem()
    staging = smem.keys.at[pl.ds(0, d_query.shape[0])]
    staging[...] = dq.astype(d_query.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, d_query)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _rotate_do(rotation: Rotation, part: jax.Array, smem: _Smem, warpgroup: jax.Array) -> None:
    """Undoes the inverse RoPE in the slices that hold its channels. One warpgroup serves both."""
    width = smem.d_out.shape[1]

    @pl.when(part >= rotation.tiles.start * TILE // width)
    def _() -> None:
        @pl.when(warpgroup == 0)
        def _() -> None:
            for tile in rotation.tiles:
                turn = functools.partial(
                    rotation.turn_in_place, smem.d_out, tile, tile * TILE % width
                )
                pl.when(part == tile * TILE // width)(turn)
            plgpu.commit_smem()
            plgpu.barrier_arrive(smem.do_rotated)

        plgpu.barrier_wait(smem.do_rotated)


def _load_p_ds(tile: Ref, smem: _Smem, stage: jax.Array) -> None:
    for kind in range(2):
        ptx.bulk_load(tile.at[kind], smem.p_ds.at[stage, kind], smem.p_ds_full, stage)
    ptx.cp_async_arrive(smem.p_ds_full, stage)


def _dkv_mainloop(p_ds: Ref, add: Any, kv_tiles: KvTiles, smem: _Smem, stage: Any) -> None:
    @pl.loop(0, lax.div(kv_tiles.steps - stage + _STAGES - 1, _STAGES))
    def _(turn: jax.Array) -> None:
        index = turn * _STAGES + stage
        ids = kv_tiles.load(index, PER_ROW)
        ptx.mbarrier_wait(smem.p_ds_full, stage, turn)
        # This equals `stage`. Hiding that keeps ptxas from hoisting the descriptors and spilling.
        same = smem.p_ds.at[jnp.minimum(stage, kv_tiles.steps - index)]
        dkv = wgmma_sum(
            [(transposed(same.at[0]), smem.d_out), (transposed(same.at[1]), smem.query)]
        )
        plgpu.barrier_arrive(smem.p_ds_empty.at[stage])
        plgpu.barrier_wait(smem.p_ds_empty.at[stage])
        pl.when(index + _STAGES < kv_tiles.steps)(
            lambda: _load_p_ds(p_ds.at[kv_tiles.tile(index + _STAGES)], smem, stage)
        )
        add(index, ids, dkv)
