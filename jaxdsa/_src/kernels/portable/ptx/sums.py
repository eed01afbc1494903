"""Atomic adds of an accumulator to float32 sums in GMEM. Before Hopper, each adds one number."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.ptx.assembly import address_of, assemble, scalars_of, strides_of
from jaxdsa._src.kernels.common.tiles import ACC_LAYOUT, PER_ROW


def new_sums(rows: int, width: int) -> jax.Array:
    """Zeros for `add_rows`, which only `read_sums` may read."""
    return jnp.zeros((rows, width), jnp.float32)


def read_sums(sums: jax.Array) -> jax.Array:
    return sums


def add_rows(sums: Ref, ids: jax.Array, first_column: Any, update: jax.Array) -> None:
    """Atomically adds `update[r]` to row `ids[r]` from `first_column` on; id -1 is skipped.

    Four lanes hold a row, two columns each. They swap one column with the four that hold the next
    row, so that eight lanes add to a whole 32-byte sector.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, ACC_LAYOUT))
    def add(_: Any, sums: Any, ids: Any, update: Any) -> None:
        # The axes are 64 rows, eight columns, the upper or the lower row, and a pair.
        values = scalars_of(update).reshape(-1, update.shape[1] // 8, 2, 2)
        row_bytes = 4 * strides_of(sums)[0]
        for index, row_id in enumerate(scalars_of(ids)):
            text = f""".reg .b32 lane, bit, other, even_id, odd_id; .reg .b64 even_row, odd_row;
                .reg .pred odd, even_ok, odd_ok; .reg .f32 swapped, x, y;
                mov.u32 lane, %laneid; bfe.u32 bit, lane, 2, 1; setp.ne.u32 odd, bit, 0;
                shfl.sync.bfly.b32 other, $1, 4, 31, -1;
                selp.b32 even_id, other, $1, odd; selp.b32 odd_id, $1, other, odd;
                setp.ge.s32 even_ok, even_id, 0; setp.ge.s32 odd_ok, odd_id, 0;
                and.b32 lane, lane, 3; mad.lo.u32 lane, lane, 2, bit;
                mad.wide.u32 odd_row, lane, 4, $0;
                mad.wide.u32 even_row, even_id, {row_bytes}, odd_row;
                mad.wide.u32 odd_row, odd_id, {row_bytes}, odd_row;"""
            row = values[index // 2, :, index % 2]
            for sector in range(len(row)):
                low, high = f"${2 + 2 * sector}", f"${3 + 2 * sector}"
                text += f"""selp.f32 swapped, {low}, {high}, odd;
                    shfl.sync.bfly.b32 swapped, swapped, 4, 31, -1;
                    selp.f32 x, swapped, {low}, odd; selp.f32 y, {high}, swapped, odd;
                    @even_ok red.global.add.f32 [even_row+{32 * sector}], x;
                    @odd_ok red.global.add.f32 [odd_row+{32 * sector}], y;"""
            assemble(text, "l,r" + ",f" * row.size, [address_of(sums), row_id, *row.flat])

    add(sums.at[:, pl.ds(first_column, update.shape[1])], ids, update)
