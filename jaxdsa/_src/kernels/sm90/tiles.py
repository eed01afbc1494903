"""Tile sizes, layouts and small helpers that Hopper's kernels share."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.base import device
from jaxdsa._src.kernels.common.compat import Ref

TILE = 64  # WGMMA's M, and the 16-bit channels in one 128-byte swizzled line.
LOG2_E = math.log2(math.e)
LOWEST = -1e30  # The online softmax's first maximum. It is finite, to keep inf - inf out.

SWIZZLED = (plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128))
# An accumulator's register layout, and those of a value for each of its rows or columns.
ACC_LAYOUT = plgpu.Layout.WGMMA
PER_ROW = ACC_LAYOUT.reduce(1)
PER_COLUMN = ACC_LAYOUT.reduce(0)

# The kernels place every barrier themselves: automatic ones surround each store.
COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True, reduction_scratch_bytes=0, unsafe_no_auto_barriers=True
)


def sm_count() -> int:
    """The target's SMs. A device that is only named is taken for an H100 SXM."""
    return device.target_device().cores or 132


def block_coordinates(*sizes: int) -> list[jax.Array]:
    """Unravels the grid's one axis, last size fastest. Only that axis can pass 65,535 blocks."""
    rest, coordinates = lax.axis_index("block"), []
    for size in reversed(sizes[1:]):
        coordinates.append(lax.rem(rest, size))
        rest = lax.div(rest, size)
    return [rest, *reversed(coordinates)]


def slice_width(channels: int) -> int:
    """The widest slice that divides the channels, up to the 192 that one accumulator can hold."""
    return next(width for width in (3 * TILE, 2 * TILE, TILE) if channels % width == 0)


def load_small(ref: Ref, layout: Any) -> jax.Array:
    """Loads a few values in any access pattern."""
    return plgpu.load(ref, layout=layout, optimized=False)


def full(shape: tuple[int, ...], value: float, layout: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def across_columns(per_row: jax.Array, columns: int) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (len(per_row), columns), [0])


def down_rows(per_column: jax.Array, rows: int) -> jax.Array:
    spread = lax.broadcast_in_dim(per_column, (rows, len(per_column)), [1])
    return plgpu.layout_cast(spread, ACC_LAYOUT)


def rowsum_of_product(*buffers: Ref) -> jax.Array:
    left, right = (plgpu.load(x, layout=ACC_LAYOUT).astype(jnp.float32) for x in buffers)
    return plgpu.layout_cast((left * right).sum(axis=1), PER_ROW)


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def wgmma_sum(pairs: Sequence[tuple[Any, Ref]], plus: jax.Array | None = None) -> jax.Array:
    """`plus + sum(a @ b)` in float32. Each `b` is in SMEM, and each `a` in SMEM or registers."""

    def accumulate(accumulator: Ref) -> jax.Array | None:
        for a, b in pairs:
            plgpu.wgmma(accumulator, a, b)
        return accumulator[...] if plus is None else None

    if plus is None:
        shape = pairs[0][0].shape[0], pairs[0][1].shape[1]
        return pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))
    return pl.run_state(accumulate)(plgpu.ACC.init(plus))


def swizzled_smem(shape: tuple[int, ...], dtype: Any) -> Any:
    """Scratch that WGMMA can read, with the 128-byte swizzle."""
    line = 128 // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform((8, line)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, dtype, transforms=transforms)
