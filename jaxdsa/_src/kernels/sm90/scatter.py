"""The scatter-add of gradients into the rows that were selected: atomic, or in a fixed order.

By default a kernel adds its tiles with atomics, which L2 bounds. For repeatable sums it stores them
in 16 bits, and `ordered_row_sums` reduces them after a stable sort by row. That kernel has one
warpgroup, which both gathers and multiplies, and HBM bounds it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.kv_tiles import KvTiles
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    COMPILER_PARAMS,
    PER_COLUMN,
    PER_ROW,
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


class Scatter(NamedTuple):
    """Where a kernel adds its [64 keys, channels] tiles of updates."""

    target: Ref  # The sums themselves, or [tile, slot, channel] in 16 bits to be summed later.
    rows: Ref = None  # With the latter: [tile, slot], -1 where nothing was added.

    def add(self, tile: jax.Array, ids: jax.Array, first_column: Any, update: jax.Array) -> None:
        if self.rows is None:
            ptx.atomic_add_rows(self.target, ids, first_column, update)
            return
        slots = jnp.where(ids >= 0, _row_numbers(), -1)
        ptx.scatter_rows(
            self.target.at[tile], slots, first_column, update.astype(self.target.dtype)
        )
        pl.when(first_column == 0)(lambda: store_small(self.rows.at[tile], ids))


def scatter_add_rows(
    like: jax.Array,
    launch: Callable[[jax.Array, Scatter], Any],
    launches: int,
    tiles: int,
    repeatable: bool,
) -> tuple[jax.Array, Any]:
    """Float32 sums in the shape of `like`, and the stacked results of `launch(number, scatter)`.

    Each launch adds up to `tiles` tiles.
    """
    rows, width = like.shape
    sums = jax.new_ref(ptx.new_accumulator(rows, width))

    def run(number: jax.Array) -> Any:
        if not repeatable:
            return launch(number, Scatter(sums))
        updates = jax.new_ref(lax.empty((tiles, TILE, width), like.dtype))
        owners = jax.new_ref(jnp.full((tiles, TILE), -1, jnp.int32))
        results = launch(number, Scatter(updates, owners))
        _add_in_order(jax.freeze(updates).reshape(-1, width), jax.freeze(owners), sums, rows)
        return results

    results = lax.map(run, jnp.arange(launches))
    return ptx.read_accumulator(jax.freeze(sums), stored=repeatable), results


def _add_in_order(updates: jax.Array, owners: jax.Array, sums: Ref, num_rows: int) -> None:
    """A block owns 64 rows. It gathers their updates, and sums them by a one-hot WGMMA."""
    keys = jnp.where(owners < 0, jnp.iinfo(jnp.int32).max, owners).ravel()
    keys, order = lax.sort((keys, jnp.arange(owners.size)), num_keys=1, is_stable=True)
    order = jnp.where(keys < num_rows, order, -1).reshape(owners.shape)
    groups, width = pl.cdiv(num_rows, TILE), slice_width(updates.shape[1])
    edges = jnp.searchsorted(keys, jnp.arange(groups + 1) * TILE, method="scan_unrolled")
    first, stop = edges[:-1] // TILE, pl.cdiv(edges[1:], TILE)
    span = jnp.stack([first, jnp.where(edges[1:] > edges[:-1], stop - first, 0)], axis=1)
    slices = updates.shape[1] // width

    def ordered_row_sums(
        updates: Ref, owners: Ref, order: Ref, span: Ref, sums: Ref, buffers: Ref
    ) -> None:
        group, part = block_coordinates(groups, slices)
        kv_tiles = KvTiles(order, first=span[group, 0], ranges=[], steps=span[group, 1])
        rows = group * TILE + _row_numbers()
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


def _row_numbers() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW)
