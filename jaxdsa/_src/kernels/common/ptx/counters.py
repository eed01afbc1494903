"""A counter in GMEM, by which blocks keep pace. It orders no memory, so no result rests on it."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.ptx.assembly import ONE_THREAD, SCALAR, address_of, assemble


def count_up(counter: Ref) -> None:
    """Adds one for the warpgroup."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def add(_: Any, ref: Any) -> None:
        assemble(f"{ONE_THREAD} @one red.global.add.s32 [$0], 1;", "l", [address_of(ref)])

    add(counter)


def await_count(counter: Ref, count: jax.Array, cycles: int) -> None:
    """Gives up after `cycles`, since the blocks that it waits for may have no SM to run on."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
    def wait(_: Any, ref: Any, count: Any) -> None:
        assemble(
            f""".reg .b32 start, now, seen; .reg .pred early; mov.u32 start, %clock;
            again: ld.relaxed.gpu.global.s32 seen, [$0]; setp.lt.s32 early, seen, $1;
            @early nanosleep.u32 200; mov.u32 now, %clock; sub.u32 now, now, start;
            setp.lt.and.u32 early, now, {cycles}, early; @early bra again; bar.warp.sync -1;""",
            "l,r",
            [address_of(ref), count.registers.item()],
        )

    wait(counter, count)
