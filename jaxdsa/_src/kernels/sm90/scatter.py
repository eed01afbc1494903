"""Hopper's atomic and repeatable sums into rows. `common/scatter.py` has the plan.

`ordered_row_sums` has one warpgroup, which both gathers and multiplies, and HBM bounds it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.kv_tiles import KvTiles
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.scatter import Results, Scatter, row_numbers, sort_by_row
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    COMPILER_PARAMS,
    PER_COLUMN,
    TILE,
    across_columns,
    block_coordinates,
    down_rows,
    full,
    load_small,
    slice_width,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.wgmma import wgmma_sum


class _Scatter(Scatter):
    def add_atomically(
        self, ids: jax.Array, first_column: jax.Array | int, update: jax.Array
    ) -> None:
        ptx.atomic_add_rows(self.target, ids, first_column, update)

    @staticmethod
    def add_in_order(updates: jax.Array, owners: jax.Array, sums: Ref, num_rows: int) -> None:
        _add_in_order(updates, owners, sums, num_rows)


def scatter_add_rows(
    like: jax.Array | jax.ShapeDtypeStruct,
    launch: Callable[[jax.Array, Scatter], Results],
    launches: int,
    tiles: int,
    repeatable: bool,
) -> tuple[jax.Array, Results]:
    """Float32 sums in the shape of `like`, and the stacked results of `launch(number, scatter)`.

    Each launch adds up to `tiles` tiles.
    """
    zeros = ptx.new_accumulator(*like.shape)
    sums, results = _Scatter.run_launches(zeros, like, launch, launches, tiles, repeatable)
    return ptx.read_accumulator(sums, stored=repeatable), results


def _add_in_order(updates: jax.Array, owners: jax.Array, sums: Ref, num_rows: int) -> None:
    """A block owns 64 rows. It gathers their updates, and sums them by a one-hot WGMMA."""
    keys, order, span = sort_by_row(owners, num_rows)
    groups, width = len(span), slice_width(updates.shape[1])
    slices = updates.shape[1] // width

    def ordered_row_sums(
        updates: Ref, owners: Ref, order: Ref, span: Ref, sums: Ref, buffers: Ref
    ) -> None:
        group, part = block_coordinates(groups, slices)
        kv_tiles = KvTiles(order, first=span[group, 0], ranges=[], steps=span[group, 1])
        rows = group * TILE + row_numbers()
        source, layout = updates.at[:, pl.ds(part * width, width)], ptx.GATHER_LAYOUT

        def step(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            (total, ids), stage = carry, lax.rem(index, 2)
            owner = down_rows(load_small(owners.at[kv_tiles.first + index], PER_COLUMN), TILE)
            ptx.cp_async_wait()
            plgpu.commit_smem()
            ptx.gather_rows(source, kv_tiles.masked(index + 1, ids), buffers.at[1 - stage])
            ones = jnp.where(owner == across_columns(rows, TILE), jnp.float32(1), jnp.float32(0))
            ids = kv_tiles.load(index + 2, layout)
            return wgmma_sum([(ones.astype(updates.dtype), buffers.at[stage])], total), ids

        @pl.when(kv_tiles.steps > 0)
        def _() -> None:
            ptx.gather_rows(source, kv_tiles.load(0, layout), buffers.at[0])
            start = full((TILE, width), 0, ACC_LAYOUT), kv_tiles.load(1, layout)
            total, _ = lax.fori_loop(0, kv_tiles.steps, step, start)
            ptx.cp_async_wait()
            ptx.atomic_add_rows(sums, jnp.where(rows < num_rows, rows, -1), part * width, total)

    pallas_kernel(
        ordered_row_sums,
        scratch_types=[swizzled_smem((2, TILE, width), updates.dtype)],
        grid=(groups * slices,),
        grid_names=("block",),
        num_threads=1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(updates, keys.reshape(owners.shape), order, span, sums)
