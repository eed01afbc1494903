"""Small helpers for shapes and types."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def fold_batch(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *x.shape[2:])


def made_in_order(x: jax.Array) -> jax.Array:
    """For what a kernel takes transposed. XLA would make it so, with slow strided accesses."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


def wide_type(dtype: Any) -> Any:
    """The type in which sums are kept."""
    return jnp.promote_types(dtype, jnp.float32)


def d_out_dot_out(d_out: jax.Array, out: jax.Array) -> jax.Array:
    """For the gradient of an attention's softmax. A rotation of both leaves it unchanged."""
    wide = wide_type(out.dtype)
    # A query with no keys gives zeros. Its cotangent may be NaN, as it often is on padding.
    return jnp.where(out.any(axis=-1), (d_out.astype(wide) * out.astype(wide)).sum(axis=-1), 0)


def numpy_for(*arrays: Any) -> Any:
    """NumPy unless an array is JAX's, so that work on the host stays on the host."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def project_groups(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """[B, T, group, in] and [in, group, out] give [B, T, group, out]."""
    # With the batch as an axis of its own, XLA transposes the result instead of laying it out.
    folded = jnp.einsum("ngi,igo->ngo", fold_batch(x), kernel)
    return folded.reshape(*x.shape[:3], -1)
