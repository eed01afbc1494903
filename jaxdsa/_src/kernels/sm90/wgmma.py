"""Hopper's matrix products."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def wgmma_sum(pairs: Sequence[tuple[Any, Ref]], plus: jax.Array | None = None) -> jax.Array:
    """`plus + sum(a @ b)` in float32. Each `b` is in SMEM, and each `a` in SMEM or registers."""

    def accumulate(accumulator: Ref) -> jax.Array | None:
        for a, b in pairs:
            plgpu.wgmma(accumulator, a, b)
        return accumulator[...] if plus is None else None

    if plus is None:
        shape = pairs[0][0].shape[0], pairs[0][1].shape[1]
        return pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))
    return pl.run_state(accumulate)(plgpu.ACC.init(plus))
