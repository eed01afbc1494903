"""How the delta rule's portable kernels multiply, load and store their tiles of 64 x 64."""

from collections.abc import Sequence

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.delta.chunks import HALVES, Products, write
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.toolkit import mma_sum, transposed

# Pallas puts a barrier before and after each of its writes to SMEM, so products need no fence.
WITH_BARRIERS = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0)
MMA = Products(mma_sum, transposed, fence=lambda: None)


def start_loading(source: Ref, tiles: Sequence[Ref]) -> None:
    """Each tile gets 64 of the source's columns."""
    for half, tile in zip(HALVES, tiles, strict=False):
        ptx.copy_rows(source.at[:, half], 0, tile)


def finish_loading() -> None:
    ptx.commit_copies()
    ptx.wait_for_copies(0)
    ptx.sync_warpgroup()


def store(target: Ref, matrix: jax.Array, staging: Ref) -> None:
    """Goes through SMEM, so that each warp writes whole lines."""
    write(staging, matrix)
    ptx.store_rows(staging, target, 0)
