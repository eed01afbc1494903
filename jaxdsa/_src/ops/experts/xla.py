"""`ExpertsBackend` in plain XLA, a tile of rows at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.contracts.experts import ROW_TILE, ExpertTiles
from jaxdsa._src.ops import blocks


def declines(dtype: DTypeLike) -> None:
    """The XLA path takes every type and size."""


def product(
    rows: jax.Array, kernels: jax.Array, groups: ExpertTiles, *, transposed: bool
) -> jax.Array:
    def one(rows: jax.Array, kernels: jax.Array, groups: ExpertTiles) -> jax.Array:
        def step(tile: jax.Array, out: jax.Array) -> jax.Array:
            subscripts, kernel = (
                "mk,nk->mn" if transposed else "mk,kn->mn",
                kernels[groups.expert[tile]],
            )
            part = blocks.product(subscripts, _tile(rows, tile), kernel).astype(out.dtype)
            return lax.dynamic_update_slice_in_dim(out, part, tile * ROW_TILE, 0)

        zeros = jnp.zeros((len(rows), kernels.shape[1 if transposed else 2]), rows.dtype)
        return lax.fori_loop(0, groups.tiles.sum(), step, varying_like(zeros, rows, kernels))

    return lax.map(lambda row: one(*row), (rows, kernels, groups))


def kernel_gradients(rows: jax.Array, d_out: jax.Array, groups: ExpertTiles) -> jax.Array:
    def one(rows: jax.Array, d_out: jax.Array, groups: ExpertTiles) -> jax.Array:
        def step(tile: jax.Array, total: jax.Array) -> jax.Array:
            return total + blocks.product("mk,mn->kn", _tile(rows, tile), _tile(d_out, tile))

        def expert(span: Any) -> jax.Array:
            zeros = jnp.zeros((rows.shape[1], d_out.shape[1]), wide_type(rows.dtype))
            return lax.fori_loop(span[0], span[1], step, varying_like(zeros, rows, d_out)).astype(
                rows.dtype
            )

        return lax.map(expert, (groups.first_tile, groups.first_tile + groups.tiles))

    return lax.map(lambda row: one(*row), (rows, d_out, groups))


def _tile(rows: jax.Array, number: jax.Array) -> jax.Array:
    return lax.dynamic_slice_in_dim(rows, number * ROW_TILE, ROW_TILE)
