"""`StreamReadingBackend` in plain XLA."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.contracts.stream_reading import GradientTerms


def declines(dtype: DTypeLike) -> None:
    return None


def products_and_squares(flat: jax.Array, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    wide = wide_type(flat.dtype)
    products = jnp.matmul(flat, matrix.T, precision="highest", preferred_element_type=wide)
    return products, jnp.square(flat.astype(wide)).sum(axis=-1)


def streams_gradient(terms: GradientTerms) -> jax.Array:
    streams = terms.streams
    total = terms.shares[..., None] * terms.d_read[:, :, None]
    total += jnp.matmul(terms.d_products, terms.matrix, precision="highest").reshape(streams.shape)
    total -= terms.along[..., None, None] * streams
    return (total if terms.d_later is None else total + terms.d_later).astype(streams.dtype)
