"""Activations with their slopes. An exponential may overflow: its reciprocal is then 0."""

import jax
import jax.numpy as jnp

from jaxdsa._src.kernels.common.tiles import LOG2_E


def activate(name: str, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    sigmoid = 1 / (1 + jnp.exp2(x * -LOG2_E))
    slope = sigmoid * (1 - sigmoid)
    return (sigmoid, slope) if name == "sigmoid" else (x * sigmoid, sigmoid + x * slope)
