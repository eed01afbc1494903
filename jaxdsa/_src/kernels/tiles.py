"""Tile sizes, layouts and small helpers that the kernels share."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.compat import Ref

TILE = 64  # Rows of one matrix instruction, and 16-bit channels in one swizzled line.
LOG2_E = math.log2(math.e)
LOWEST = -1e30  # A finite floor for a running maximum keeps inf - inf out.

SWIZZLED = (plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128))
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)

# The kernels place every barrier themselves: automatic ones surround each store.
COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True, reduction_scratch_bytes=0, unsafe_no_auto_barriers=True
)

operand_buffer = functools.partial(plgpu.SMEM, transforms=SWIZZLED)


def block_coordinates(*sizes: int) -> list[jax.Array]:
    """Unravels the grid's one axis, last size fastest. Only that axis can pass 65,535 blocks."""
    rest, coordinates = lax.axis_index("block"), []
    for size in reversed(sizes[1:]):
        coordinates.append(lax.rem(rest, size))
        rest = lax.div(rest, size)
    return [rest, *reversed(coordinates)]


def slice_width(channels: int) -> int:
    """The most channels, up to 192, that divide these. One warpgroup can sum 64 rows of them."""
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
    return plgpu.layout_cast(spread, MATRIX)


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def sum_of_products(pairs: Sequence[tuple[Any, Ref]], plus: jax.Array | None = None) -> jax.Array:
    """`plus + sum(a @ b)` in float32, from shared memory; an `a` may be in registers."""

    def accumulate(accumulator: Ref) -> jax.Array | None:
        for a, b in pairs:
            plgpu.wgmma(accumulator, a, b)
        return accumulator[...] if plus is None else None

    if plus is None:
        shape = pairs[0][0].shape[0], pairs[0][1].shape[1]
        return pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))
    return pl.run_state(accumulate)(plgpu.ACC.init(plus))


def swizzled_buffer(shape: tuple[int, ...], dtype: Any) -> Any:
    """An operand buffer for elements of any size."""
    line = 128 // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform((8, line)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, dtype, transforms=transforms)
