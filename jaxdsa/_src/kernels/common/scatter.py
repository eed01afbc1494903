"""The scatter-add of gradients into the rows that were selected: atomic, or in a fixed order.

By default a kernel adds its tiles with atomics, which L2 bounds. For repeatable sums it stores them
in 16 bits, and each family's `ordered_row_sums` reduces them after a stable sort by row.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common import ptx
from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.tiles import PER_ROW, TILE

Results = TypeVar("Results")


class Scatter(NamedTuple):
    """Where a kernel adds its [64 keys, channels] tiles of updates. Each family subclasses it."""

    target: Ref  # The sums themselves, or [tile, slot, channel] in 16 bits to be summed later.
    rows: Ref = None  # With the latter: [tile, slot], -1 where nothing was added.

    def add(
        self, tile: jax.Array, ids: jax.Array, first_column: jax.Array | int, update: jax.Array
    ) -> None:
        if self.rows is None:
            self.add_atomically(ids, first_column, update)
            return
        slots = jnp.where(ids >= 0, row_numbers(), -1)
        ptx.scatter_rows(
            self.target.at[tile], slots, first_column, update.astype(self.target.dtype)
        )
        pl.when(first_column == 0)(lambda: store_small(self.rows.at[tile], ids))

    def add_atomically(
        self, ids: jax.Array, first_column: jax.Array | int, update: jax.Array
    ) -> None:
        raise NotImplementedError

    @staticmethod
    def add_in_order(updates: jax.Array, owners: jax.Array, sums: Ref, num_rows: int) -> None:
        """Adds each of the stored `updates` [slots, channels] to the row that owns it."""
        raise NotImplementedError

    @classmethod
    def run_launches(
        cls,
        sums: jax.Array,
        like: jax.Array | jax.ShapeDtypeStruct,
        launch: Callable[[jax.Array, "Scatter"], Results],
        launches: int,
        tiles: int,
        repeatable: bool,
    ) -> tuple[jax.Array, Results]:
        """`sums` after every `launch(number, scatter)`, and the stacked results of those."""
        (rows, width), total = like.shape, jax.new_ref(sums)

        def run(number: jax.Array) -> Results:
            if not repeatable:
                return launch(number, cls(total))
            updates = jax.new_ref(lax.empty((tiles, TILE, width), like.dtype))
            owners = jax.new_ref(jnp.full((tiles, TILE), -1, jnp.int32))
            results = launch(number, cls(updates, owners))
            cls.add_in_order(
                jax.freeze(updates).reshape(-1, width), jax.freeze(owners), total, rows
            )
            return results

        results = lax.map(run, jnp.arange(launches))
        return jax.freeze(total), results


def sort_by_row(owners: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For `owners` [tiles, 64]: the rows in ascending order, flat, and the slots in that order.

    Also, for every 64 rows, the first tile that holds one of their slots and how many such follow.
    """
    keys = jnp.where(owners < 0, jnp.iinfo(jnp.int32).max, owners).ravel()
    keys, order = lax.sort((keys, jnp.arange(owners.size)), num_keys=1, is_stable=True)
    order = jnp.where(keys < num_rows, order, -1).reshape(owners.shape)
    bounds = jnp.arange(pl.cdiv(num_rows, TILE) + 1) * TILE
    edges = jnp.searchsorted(keys, bounds, method="scan_unrolled")
    first, stop = edges[:-1] // TILE, pl.cdiv(edges[1:], TILE)
    span = jnp.stack([first, jnp.where(edges[1:] > edges[:-1], stop - first, 0)], axis=1)
    return keys, order, span


def row_numbers() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW)
