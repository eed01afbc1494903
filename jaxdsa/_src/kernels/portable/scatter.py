"""The portable kernels' atomic and repeatable sums into rows. `common/scatter.py` has the plan."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common import ptx as common_ptx
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.kv_tiles import KvTiles
from jaxdsa._src.kernels.common.scatter import Results, Scatter, row_numbers, sort_by_row
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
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
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.toolkit import launch, mma_sum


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
    zeros = ptx.new_sums(*like.shape)
    sums, results = _Scatter.run_launches(zeros, like, launch, launches, tiles, repeatable)
    sums = ptx.read_sums(sums)
    return common_ptx.read_scattered(sums) if repeatable else sums, results


class _Scatter(Scatter):
    def add_atomically(
        self, ids: jax.Array, first_column: jax.Array | int, update: jax.Array
    ) -> None:
        ptx.add_rows(self.target, ids, first_column, update)

    @staticmethod
    def add_in_order(updates: jax.Array, owners: jax.Array, sums: Ref, num_rows: int) -> None:
        """A block owns 64 rows. It gathers their updates, and sums them by a one-hot product."""
        keys, order, span = sort_by_row(owners, num_rows)
        width = slice_width(updates.shape[1])
        groups, slices = len(span), updates.shape[1] // width

        def ordered_row_sums(
            updates: Ref, owners: Ref, order: Ref, span: Ref, sums: Ref, buffers: Ref
        ) -> None:
            group, part = block_coordinates(groups, slices)
            kv_tiles = KvTiles(order, first=span[group, 0], ranges=[], steps=span[group, 1])
            rows, source = group * TILE + row_numbers(), updates.at[:, pl.ds(part * width, width)]

            def step(index: jax.Array, total: jax.Array) -> jax.Array:
                stage, next_ids = lax.rem(index, 2), kv_tiles.to_gather(index + 1, ptx.IDS_LAYOUT)
                owner = down_rows(load_small(owners.at[kv_tiles.first + index], PER_COLUMN), TILE)
                ptx.wait_for_copies()
                ptx.sync_warpgroup()
                ptx.gather_tile(source, next_ids, buffers.at[1 - stage])
                ones = jnp.where(
                    owner == across_columns(rows, TILE), jnp.float32(1), jnp.float32(0)
                )
                return mma_sum([(ones.astype(updates.dtype), buffers.at[stage])], plus=total)

            @pl.when(kv_tiles.steps > 0)
            def _() -> None:
                ptx.gather_tile(source, kv_tiles.load(0, ptx.IDS_LAYOUT), buffers.at[0])
                total = lax.fori_loop(0, kv_tiles.steps, step, full((TILE, width), 0, ACC_LAYOUT))
                ptx.wait_for_copies()
                ptx.add_rows(sums, jnp.where(rows < num_rows, rows, -1), part * width, total)

        buffers = swizzled_smem((2, TILE, width), updates.dtype)
        run = launch(ordered_row_sums, groups * slices, (), [buffers])
        run(updates, keys.reshape(owners.shape), order, span, sums)
