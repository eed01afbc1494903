"""Atomic adds of an accumulator to float32 sums in GMEM. Before Hopper, each adds one number."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.ptx.assembly import (
    SCALAR,
    address_of,
    assemble,
    scalars_of,
    strides_of,
)
from jaxdsa._src.kernels.common.tiles import ACC_LAYOUT, PER_ROW, TILE


def new_sums(rows: int, width: int) -> jax.Array:
    """Zeros for `add_rows`, which only `read_sums` may read."""
    return jnp.zeros((rows, width), jnp.float32)


def read_sums(sums: jax.Array) -> jax.Array:
    return sums


def add_rows(sums: Ref, ids: jax.Array, first_column: Any, update: jax.Array) -> None:
    """Atomically adds `update[r]` to row `ids[r]` from `first_column` on; id -1 is skipped.

    The width is a multiple of 32. L2 is fastest when a warp's add covers a whole 128-byte line,
    but its lanes hold eight rows, four lanes each. So the rows first trade their columns.
    """
    assert update.shape[1] % 32 == 0, update.shape

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, ACC_LAYOUT))
    def add(_: Any, sums: Any, ids: Any, update: Any) -> None:
        # The axes are 64 rows, eight columns, the upper or the lower row, and a pair.
        values = scalars_of(update).reshape(-1, update.shape[1] // 8, 2, 2)
        for index, row_id in enumerate(scalars_of(ids)):
            held, text = values[index // 2, :, index % 2], _eight_rows(4 * strides_of(sums)[0])
            for line in range(held.size // 8):
                text += "".join(f"mov.f32 x{i}, ${2 + 8 * line + i};" for i in range(8))
                text += _transposition()
                for row in range(8):
                    text += f"@ok{row} red.global.add.f32 [row{row}+{128 * line}], x{row};"
            assemble(text, "l,r" + ",f" * held.size, [address_of(sums), row_id, *held.flat])

    add(sums.at[:, pl.ds(first_column, update.shape[1])], ids, update)


def _eight_rows(row_bytes: int) -> str:
    """Sets the address of this lane's column in each of the warp's rows, whose ids are in $1."""
    text = """.reg .b32 lane, pair, bit, column, holder, id; .reg .b64 start, row<8>;
        .reg .pred odd<3>, ok<8>; .reg .f32 traded, x<8>;
        mov.u32 lane, %laneid; and.b32 pair, lane, 3; bfe.u32 bit, lane, 2, 1;
        mad.lo.u32 column, pair, 2, bit; and.b32 bit, lane, 24; add.u32 column, column, bit;
        mad.wide.u32 start, column, 4, $0;"""
    for level in range(3):
        text += f"and.b32 bit, lane, {4 << level}; setp.ne.u32 odd{level}, bit, 0;"
    for row in range(8):
        text += f"""add.u32 holder, pair, {4 * row}; shfl.sync.idx.b32 id, $1, holder, 31, -1;
            setp.ge.s32 ok{row}, id, 0; mad.wide.u32 row{row}, id, {row_bytes}, start;"""
    return text


def _transposition() -> str:
    """Register `x{i}` of row r's lanes changes places with `x{r}` of row i's, in three levels."""
    text = ""
    for level in range(3):
        distance, odd = 1 << level, f"odd{level}"
        for low, high in ((f"x{i}", f"x{i + distance}") for i in range(8) if not i & distance):
            text += f"""selp.f32 traded, {low}, {high}, {odd};
                shfl.sync.bfly.b32 traded, traded, {4 * distance}, 31, -1;
                selp.f32 {low}, traded, {low}, {odd}; selp.f32 {high}, {high}, traded, {odd};"""
    return text


def add_tile(sums: Ref, number: jax.Array, update: jax.Array) -> None:
    """Atomically adds to one of the 64 x 64 tiles of `new_sums`, which are numbered row by row.

    A tile is kept in the order of the registers, so that each add of a warp covers a whole line.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, ACC_LAYOUT))
    def add(_: Any, sums: Any, number: Any, update: Any) -> None:
        text = f""".reg .b32 thread; .reg .b64 own; mov.u32 thread, %tid.x;
            and.b32 thread, thread, 127; mad.wide.u32 own, thread, 4, $0;
            mad.wide.u32 own, $1, {4 * TILE * TILE}, own;"""
        text += "".join(f"red.global.add.f32 [own+{512 * i}], ${2 + i};" for i in range(32))
        operands = [address_of(sums), number.registers.item(), *scalars_of(update)]
        assemble(text, "l,r" + ",f" * 32, operands)

    add(sums, number, update)


def read_tiles(sums: jax.Array) -> jax.Array:
    """What `add_tile` summed, in true order."""
    # A tile's registers are 8 groups of columns, 2 halves of a warp's rows and a pair of columns.
    # Its threads are 4 warps, 8 rows and 4 pairs.
    held = sums.reshape(len(sums) // TILE, -1, 8, 2, 2, 4, 8, 4)
    return jnp.einsum("MNghcwrp->MwhrNgpc", held).reshape(sums.shape)
