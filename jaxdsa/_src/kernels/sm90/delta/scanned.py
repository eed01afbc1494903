"""What the two scans leave for the last backward kernel, and how that kernel reads it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.sm90.delta.chunks import read, sum_rows, times_rows, write
from jaxdsa._src.kernels.sm90.delta.masks import positions


class Scanned(NamedTuple):
    d_out: Any  # [N, H, V]
    d_residual: Any  # Of `beta (V - K S)`, which T turns into v_new.
    v_new: Any
    states: Any  # [chunk * H, V, K]
    d_states: Any


def diagonal(matrix: jax.Array) -> jax.Array:
    row, column = positions()
    return sum_rows(jnp.where(row == column, matrix, 0.0))


def pull_back_values(d_residual: Ref, values: Ref, beta: jax.Array) -> jax.Array:
    """Overwrites V with dV, and gives V's term of dbeta."""
    d_weighted = read(d_residual)
    d_beta = sum_rows(d_weighted * read(values))
    write(values, times_rows(d_weighted, beta))
    return d_beta
