"""`cp.async` gathers and bulk copies between GMEM and SMEM, and the mbarriers that they signal."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import READ_ONLY, Ref
from jaxdsa._src.kernels.sm90.ptx.assembly import (
    ONE_THREAD,
    SCALAR,
    address_of,
    assemble,
    scalars_of,
    strides_of,
)
from jaxdsa._src.kernels.sm90.tiles import SWIZZLED, TILE

# Data that is read once or twice must not push the keys, or their gradients, out of L2.
_EVICT_FIRST = ".reg .b64 passing; createpolicy.fractional.L2::evict_first.b64 passing, 1.0;"
# Of `gather_rows`'s ids. Eight lanes share a row, to read whole 128-byte lines.
GATHER_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((TILE,), (TILE // 4,), (4,), (1,))),
    warp_dims=(-4,),
    lane_dims=(-2, plgpu.Replicated(8)),
    vector_dim=-1,
)


def gather_rows(source: Ref, ids: jax.Array, target: Ref, evict_first: bool = False) -> None:
    """Starts `target[r] = source[ids[r]]`; a negative id reads nothing and writes zeros.

    `source` is in GMEM, and `target` is 64 rows of swizzled SMEM. TMA cannot gather on Hopper.
    """
    width = target.shape[1]
    policy, modifier, operand = (
        (_EVICT_FIRST, ".L2::cache_hint", ", passing") if evict_first else [""] * 3
    )

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, GATHER_LAYOUT, plgpu.RefType(SWIZZLED)))
    def start(_: Any, source: Any, ids: Any, target: Any) -> None:
        group_bytes, line_group_bytes = (2 * stride for stride in strides_of(target)[:2])
        for index, row_id in enumerate(scalars_of(ids)):
            # Rows come in groups of eight. Row r's 16-byte chunk c is stored at chunk c ^ r.
            copies = "".join(
                f"cp.async.cg.shared.global{modifier} [to+{line * line_group_bytes}],"
                f" [from+{line * 128}], 16, size{operand};"
                for line in range(width // TILE)
            )
            assemble(
                f""".reg .b32 thread, warp, row, chunk, to, size, id; .reg .b64 from; .reg .pred ok;
                mov.u32 thread, %tid.x; bfe.u32 warp, thread, 5, 2; and.b32 chunk, thread, 7;
                bfe.u32 row, thread, 3, 2; add.u32 row, row, {index % 2 * 4};
                xor.b32 to, chunk, row; mad.lo.u32 to, row, 8, to; mad.lo.u32 to, to, 16, $2;
                mad.lo.u32 to, warp, {2 * group_bytes}, to;
                add.u32 to, to, {index // 2 * group_bytes};
                setp.ge.s32 ok, $1, 0; selp.b32 size, 16, 0, ok; max.s32 id, $1, 0;
                mad.wide.u32 from, chunk, 16, $0;
                mad.wide.u32 from, id, {2 * strides_of(source)[0]}, from;
                {policy} {copies}""",
                "l,r,r",
                [address_of(source), row_id, address_of(target)],
            )

    start(source, ids, target)


def cp_async_wait(pending: int = 0) -> None:
    """Commits a `cp.async` group, and waits for this thread's groups but the last `pending`.

    Other threads and WGMMA see the rows after `plgpu.commit_smem()`.
    """

    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        assemble(f"cp.async.commit_group; cp.async.wait_group {pending};", "", [])

    wait()


def bulk_store(source: Ref, target: Ref) -> None:
    """Stores [rows, 64] as raw bytes: still swizzled, so only `bulk_load` can read them.

    Unlike `copy_smem_to_gmem` it takes a cache hint, so that L2 evicts them first.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), plgpu.RefType()))
    def send(_: Any, source_ref: Any, target: Any) -> None:
        assemble(
            f"""{ONE_THREAD} {_EVICT_FIRST}
            @one cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint
            [$0], [$1], {128 * source.shape[0]}, passing; cp.async.bulk.commit_group;""",
            "l,r",
            [address_of(target), address_of(source_ref)],
        )

    send(source, target)


def bulk_load(source: Ref, target: Ref, barriers: Ref, number: jax.Array) -> None:
    """Starts to load what `bulk_store` wrote. The mbarrier's current phase waits for it."""
    size = 128 * source.shape[0]

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, plgpu.RefType(SWIZZLED), plgpu.RefType()))
    def fetch(_: Any, *refs: Any) -> None:
        assemble(
            f"""{ONE_THREAD} {_EVICT_FIRST} @one mbarrier.expect_tx.shared.b64 [$2], {size};
            @one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint
            [$1], [$0], {size}, [$2], passing;""",
            "l,r,r",
            [address_of(ref) for ref in refs],
        )

    fetch(source, target, _mbarrier(barriers, number))


def tma_add(source: Ref, target: Ref) -> None:
    """Atomically adds a tile in SMEM to GMEM. Pallas has it, but its interpreter does not."""
    plgpu.copy_smem_to_gmem(source, target, reduction_op="add")


def mbarriers(count: int) -> Any:
    """Scratch for mbarriers that one warpgroup arrives on. Pallas's own cannot be passed to PTX."""
    return plgpu.SMEM((2 * count,), jnp.int32)


def init_mbarriers(barriers: Ref) -> None:
    """All of a block's warpgroups call this first."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def start(_: Any, ref: Any) -> None:
        starts = "".join(
            f"@first mbarrier.init.shared.b64 [$0+{4 * word}], 128;"
            for word in range(0, barriers.shape[0], 2)
        )
        assemble(
            f""".reg .b32 thread; .reg .pred first; mov.u32 thread, %tid.x;
            setp.eq.u32 first, thread, 0; {starts} bar.sync 0;""",
            "r",
            [address_of(ref)],
        )

    start(barriers)


def cp_async_arrive(barriers: Ref, number: jax.Array) -> None:
    """Arrives without waiting. The phase completes once the warpgroup's copies so far have."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def signal(_: Any, ref: Any) -> None:
        text = "cp.async.mbarrier.arrive.shared.b64 [$0]; mbarrier.arrive.shared.b64 _, [$0];"
        assemble(text, "r", [address_of(ref)])

    signal(_mbarrier(barriers, number))


def mbarrier_wait(barriers: Ref, number: jax.Array, phase: jax.Array) -> None:
    """`phase` counts from 0."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
    def wait(_: Any, ref: Any, parity: Any) -> None:
        assemble(
            """.reg .pred open; again: mbarrier.try_wait.parity.shared.b64 open, [$0], $1;
            @!open bra again;""",
            "r,r",
            [address_of(ref), parity.registers.item()],
        )

    wait(_mbarrier(barriers, number), phase & 1)


def _mbarrier(barriers: Ref, number: jax.Array) -> Ref:
    return barriers.at[pl.ds(2 * number, 2)]
