"""Bulk copies between GMEM and SMEM, and the mbarriers that copies signal."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import READ_ONLY, Ref
from jaxdsa._src.kernels.common.ptx.assembly import ONE_THREAD, SCALAR, address_of, assemble
from jaxdsa._src.kernels.common.ptx.gathers import EVICT_FIRST
from jaxdsa._src.kernels.common.tiles import SWIZZLED


def bulk_store(source: Ref, target: Ref) -> None:
    """Stores [rows, 64] as raw bytes: still swizzled, so only `bulk_load` can read them.

    Unlike `copy_smem_to_gmem` it takes a cache hint, so that L2 evicts them first.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), plgpu.RefType()))
    def send(_: Any, source_ref: Any, target: Any) -> None:
        assemble(
            f"""{ONE_THREAD} {EVICT_FIRST}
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
            f"""{ONE_THREAD} {EVICT_FIRST} @one mbarrier.expect_tx.shared.b64 [$2], {size};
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
