"""Row scatters of an accumulator, from registers straight to GMEM."""

from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.ptx.assembly import (
    address_of,
    assemble,
    scalars_of,
    strides_of,
    words_of,
)
from jaxdsa._src.kernels.common.tiles import ACC_LAYOUT, PER_ROW


def scatter_rows(target: Ref, ids: jax.Array, first_column: Any, update: jax.Array) -> None:
    """Stores 16-bit `update[r]` in row `ids[r]` from `first_column` on; id -1 is skipped.

    Within each 32 channels, channel 8a + 2b + c lands at 8b + 2a + c.
    """
    to_rows("st.global.v4.b32", target, ids, first_column, update)


def read_scattered(rows: jax.Array) -> jax.Array:
    """What `scatter_rows` stored, or sums of it, in true channel order."""
    return rows[..., np.arange(rows.shape[-1]).reshape(-1, 4, 4, 2).swapaxes(1, 2).ravel()]


def to_rows(
    instruction: str, target: Ref, ids: jax.Array, first_column: Any, update: jax.Array
) -> None:
    """Four lanes hold a row. They swap half of it with the four that hold the next, so that eight
    lanes write a whole 128-byte line.
    """
    size = update.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, ACC_LAYOUT))
    def write(_: Any, target: Any, ids: Any, update: Any) -> None:
        words = words_of(update).reshape(-1, 2, size // 2)  # Eight columns, upper or lower row.
        row_bytes = size * strides_of(target)[0]
        for half, row_id in enumerate(scalars_of(ids)):
            text = f""".reg .b32 lane, bit, other, even_id, odd_id; .reg .b64 even_row, odd_row;
                .reg .pred odd, even_ok, odd_ok; .reg .b32 swapped, x<4>, y<4>;
                mov.u32 lane, %laneid; and.b32 bit, lane, 4; setp.ne.u32 odd, bit, 0;
                shfl.sync.bfly.b32 other, $1, 4, 31, -1;
                selp.b32 even_id, other, $1, odd; selp.b32 odd_id, $1, other, odd;
                setp.ge.s32 even_ok, even_id, 0; setp.ge.s32 odd_ok, odd_id, 0;
                and.b32 lane, lane, 7; mad.wide.u32 odd_row, lane, 16, $0;
                mad.wide.u32 even_row, even_id, {row_bytes}, odd_row;
                mad.wide.u32 odd_row, odd_id, {row_bytes}, odd_row;"""
            row = words[:, half].flatten()
            for line in range(len(row) // 8):
                for i in range(4):
                    low, high = f"${2 + 8 * line + i}", f"${6 + 8 * line + i}"
                    text += f"""selp.b32 swapped, {low}, {high}, odd;
                        shfl.sync.bfly.b32 swapped, swapped, 4, 31, -1;
                        selp.b32 x{i}, swapped, {low}, odd; selp.b32 y{i}, {high}, swapped, odd;"""
                text += f"""
                    @even_ok {instruction} [even_row+{line * 128}], {{x0, x1, x2, x3}};
                    @odd_ok {instruction} [odd_row+{line * 128}], {{y0, y1, y2, y3}};"""
            assemble(text, "l,r" + ",r" * len(row), [address_of(target), row_id, *row])

    write(target.at[:, pl.ds(first_column, update.shape[1])], ids, update)
