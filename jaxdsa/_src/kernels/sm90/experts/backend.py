"""`ExpertsBackend` on Hopper: padding to whole tiles, and launches."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.contracts.experts import ExpertTiles
from jaxdsa._src.kernels.common.family import beyond_limits
from jaxdsa._src.kernels.common.launch import launches_kernels, pad_to, round_up
from jaxdsa._src.kernels.common.tiles import BLOCK
from jaxdsa._src.kernels.sm90.experts.products import rows_by_expert, rows_times_kernels


def declines(dtype: Any) -> str | None:
    return beyond_limits(dtype)


@launches_kernels
def product(
    rows: jax.Array, kernels: jax.Array, groups: ExpertTiles, *, transposed: bool
) -> jax.Array:
    earlier = kernels.shape[1] * jnp.arange(len(rows))[:, None]
    expert = jnp.where(groups.expert >= 0, groups.expert + earlier, -1).ravel()
    out = rows_times_kernels(_fold(rows), _fold(kernels), expert, transposed)
    return out.reshape(*rows.shape[:2], -1)[..., : kernels.shape[2 if transposed else 3]]


@launches_kernels
def kernel_gradients(rows: jax.Array, d_out: jax.Array, groups: ExpertTiles) -> jax.Array:
    earlier = groups.expert.shape[1] * jnp.arange(len(rows))[:, None]
    spans = fold_batch(jnp.stack([groups.first_tile + earlier, groups.tiles], axis=-1))
    sums = rows_by_expert(_fold(rows), _fold(d_out), spans)
    return sums.reshape(*groups.tiles.shape, -1, sums.shape[1])[
        ..., : rows.shape[2], : d_out.shape[2]
    ]


def _fold(x: jax.Array) -> jax.Array:
    return fold_batch(pad_to(x, *x.shape[:2], *(round_up(size, BLOCK) for size in x.shape[2:])))
