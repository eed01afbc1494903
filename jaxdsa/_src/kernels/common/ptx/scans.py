"""Histograms, prefix sums and scatters of integers, over one warpgroup."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.mosaic.gpu import utils as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith, llvm, vector

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.ptx.assembly import (
    SCALAR,
    address_of,
    assemble,
    scalars_of,
    words_of,
)

SCAN_TILE = 2048
# CUB's two arrangements: 16 neighbours to a thread, or coalesced loads of 16 bytes.
BLOCKED = plgpu.Layout.WG_STRIDED((SCAN_TILE,), vec_size=SCAN_TILE // 128)
STRIPED = plgpu.Layout.WG_STRIDED((SCAN_TILE,), vec_size=4)


def histogram_add(bins: Ref, digits: jax.Array) -> None:
    """Adds one to `bins[digit]`, in SMEM, for each of a tile of unsigned digits.

    The last bin takes all larger ones too: skipping them would cost a branch each.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), STRIPED))
    def count(_: Any, bins_ref: Any, digits: Any) -> None:
        for digit in scalars_of(digits):
            assemble(
                f""".reg .b32 at; min.u32 at, $1, {bins.shape[0] - 1};
                mad.lo.u32 at, at, 4, $0; red.shared.add.u32 [at], 1;""",
                "r,r",
                [address_of(bins_ref), digit],
            )

    count(bins, digits)


def prefix_sum(warp_sums: Ref, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inclusive prefix sum of int32, and the total. `warp_sums` is four words of SMEM."""
    results = (
        plgpu.ShapeDtypeStruct((SCAN_TILE,), jnp.int32, layout=BLOCKED),
        plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR),
    )

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), BLOCKED), return_type=results)
    def scan(_: Any, warp_sums: Any, tile: Any) -> tuple[Any, Any]:
        in_thread = list(itertools.accumulate(scalars_of(tile), arith.addi))
        address, int32 = address_of(warp_sums), tile.mlir_dtype
        across_lanes = "".join(
            f"shfl.sync.up.b32 other|ok, sum, {1 << level}, 0, -1; @ok add.s32 sum, sum, other;"
            for level in range(5)
        )
        across_warps = "".join(
            f"setp.gt.u32 ok, warp, {warp}; @ok add.s32 sum, sum, w{warp};" for warp in range(3)
        )
        both = assemble(
            f""".reg .b32 sum, other, warp, w<4>; .reg .pred ok; mov.b32 sum, $3; {across_lanes}
            mov.u32 warp, %tid.x; bfe.u32 warp, warp, 5, 2;
            mov.u32 other, %laneid; setp.eq.u32 ok, other, 31; mad.lo.u32 other, warp, 4, $2;
            bar.sync $4, 128; @ok st.shared.b32 [other], sum; bar.sync $4, 128;
            ld.shared.v4.b32 {{w0, w1, w2, w3}}, [$2]; {across_warps}
            sub.s32 $0, sum, $3; add.s32 w0, w0, w1; add.s32 w2, w2, w3; add.s32 $1, w0, w2;""",
            "=r,=r,r,r,r",
            [address, in_thread[-1], mgpu.warpgroup_barrier_idx(sync=False)],
            returns="!llvm.struct<(i32, i32)>",
        )
        before, total = (llvm.extractvalue(int32, both, [field]) for field in range(2))
        sums = [arith.addi(before, value) for value in in_thread]
        registers = np.full_like(
            tile.registers, vector.from_elements(tile.registers.item().type, sums)
        )
        return (
            FragmentedArray(_registers=registers, _layout=tile.layout, _is_signed=True),
            FragmentedArray.splat(total, (), is_signed=True),
        )

    return scan(warp_sums, tile)


def scatter(target: Ref, places: jax.Array, values: jax.Array, layout: Any = BLOCKED) -> None:
    """`target[places] = values` in GMEM, for a tile of 32-bit values. Skips place -1."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def store(_: Any, target: Any, places: Any, values: Any) -> None:
        for place, value in zip(scalars_of(places), words_of(values), strict=True):
            assemble(
                """.reg .b64 at; .reg .pred ok; setp.ge.s32 ok, $1, 0;
                mad.wide.u32 at, $1, 4, $0; @ok st.global.b32 [at], $2;""",
                "l,r,r",
                [address_of(target), place, value],
            )

    store(target, places, values)
