"""How the delta rule's kernels for Hopper move and multiply their tiles of 64 x 64."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.delta.chunks import HALVES, Products
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum

WGMMA = Products(wgmma_sum, transposed, fence=plgpu.commit_smem)


def tma_store(*copies: tuple[Ref, Ref]) -> None:
    """Fences this warpgroup's writes to SMEM, and starts the copies."""
    plgpu.commit_smem()
    for source, target in copies:
        plgpu.copy_smem_to_gmem(source, target)


def tma_store_wait() -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def tma_load_halves(source: Ref, tiles: Sequence[Ref], barrier: Ref) -> None:
    for half, tile in zip(HALVES, tiles, strict=True):
        plgpu.copy_gmem_to_smem(source.at[:, half], tile, barrier)


def wgmma_halves(left: Iterable[Any], right: Iterable[Ref]) -> jax.Array:
    """A product over the channels. Each operand comes in two halves of them."""
    return wgmma_sum(list(zip(left, right, strict=True)))
