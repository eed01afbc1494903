"""The experts' grouped products, as tiles of one matrix product that either family can run.

A tile of the result has 128 rows, and 128 or 256 columns. It is summed 64 terms at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.contracts.experts import ExpertTiles
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.family import beyond_limits
from jaxdsa._src.kernels.common.launch import launches_kernels, pad_to, round_up
from jaxdsa._src.kernels.common.tiles import BLOCK, TILE


class Work(NamedTuple):
    """One tile of the result. Places are rows and columns, in units of the operand's own tile."""

    steps: jax.Array
    is_wanted: Any
    left: Callable[[jax.Array], tuple[Any, Any]]
    right: Callable[[jax.Array], tuple[Any, Any]]


class Product(NamedTuple):
    name: str
    operands: tuple[jax.Array, jax.Array]
    table: jax.Array
    # From the table, a tile's row and column, and the number of tiles in a row.
    work_of: Callable[[Ref, jax.Array, jax.Array, int], Work]
    shape: tuple[int, int]
    turned: tuple[bool, bool]  # Whether each operand is stored transposed.


Multiply = Callable[[Product], jax.Array]


def declines(dtype: Any) -> str | None:
    return beyond_limits(dtype)


@launches_kernels
def product(
    rows: jax.Array,
    kernels: jax.Array,
    groups: ExpertTiles,
    *,
    transposed: bool,
    multiply: Multiply,
) -> jax.Array:
    earlier = kernels.shape[1] * jnp.arange(len(rows))[:, None]
    expert = jnp.where(groups.expert >= 0, groups.expert + earlier, -1).ravel()
    out = multiply(_rows_times_kernels(_fold(rows), _fold(kernels), expert, transposed))
    return out.reshape(*rows.shape[:2], -1)[..., : kernels.shape[2 if transposed else 3]]


@launches_kernels
def kernel_gradients(
    rows: jax.Array, d_out: jax.Array, groups: ExpertTiles, *, multiply: Multiply
) -> jax.Array:
    earlier = groups.expert.shape[1] * jnp.arange(len(rows))[:, None]
    spans = fold_batch(jnp.stack([groups.first_tile + earlier, groups.tiles], axis=-1))
    sums = multiply(_rows_by_expert(_fold(rows), _fold(d_out), spans))
    sums = sums.reshape(*groups.tiles.shape, -1, sums.shape[1])
    return sums[..., : rows.shape[2], : d_out.shape[2]]


def _fold(x: jax.Array) -> jax.Array:
    return fold_batch(pad_to(x, *x.shape[:2], *(round_up(size, BLOCK) for size in x.shape[2:])))


def _rows_times_kernels(
    rows: jax.Array, kernels: jax.Array, expert: jax.Array, is_transposed: bool
) -> Product:
    """[M, K] and [E, K, N], or [E, N, K], give [M, N]. `expert` is that of each 128 rows."""
    shape, steps = (len(rows), kernels.shape[1 if is_transposed else 2]), rows.shape[1] // TILE

    def work(expert: Ref, row: jax.Array, column: jax.Array, across: int) -> Work:
        own = expert[row]

        def right(step: jax.Array) -> tuple[Any, Any]:
            if is_transposed:
                return own * across + column, step
            return own * steps + step, column

        return Work(jnp.where(own >= 0, steps, 0), own >= 0, lambda step: (row, step), right)

    operands = rows, lax.collapse(kernels, 0, 2)
    return Product("experts_product", operands, expert, work, shape, (False, is_transposed))


def _rows_by_expert(rows: jax.Array, d_out: jax.Array, spans: jax.Array) -> Product:
    """[M, K] and [M, N] give [E * K, N]. `spans` [E, 2] are a first 128 rows, and how many."""
    blocks, halves = rows.shape[1] // BLOCK, BLOCK // TILE

    def work(spans: Ref, row: jax.Array, column: jax.Array, across: int) -> Work:
        first, steps = (spans[lax.div(row, blocks), x] * halves for x in range(2))
        channels = lax.rem(row, blocks)
        return Work(steps, True, lambda x: (first + x, channels), lambda x: (first + x, column))

    shape = len(spans) * rows.shape[1], d_out.shape[1]
    return Product("experts_kernel_gradients", (rows, d_out), spans, work, shape, (True, False))
