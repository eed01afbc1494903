"""FP8 index vectors, as DeepSeek serves them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.ops.blocks import product

FP8 = jnp.float8_e4m3fn


class Quantized(NamedTuple):
    values: jax.Array
    scales: jax.Array


def quantize(x: jax.Array) -> Quantized:
    """Vectors in FP8 and their float32 scales, after a rotation that spreads outlying channels.

    The Hadamard rotation keeps every dot product. Its size is the width's next power of two.
    """
    hadamard: np.ndarray = np.ones((1, 1))
    while len(hadamard) < x.shape[-1]:
        hadamard = np.kron(hadamard, [[1, 1], [1, -1]])
    rotated = product("...e,ef->...f", x, jnp.asarray(hadamard[: x.shape[-1]], x.dtype))
    largest = jnp.abs(rotated).max(axis=-1).astype(jnp.float32)
    scale = jnp.where(largest > 0, largest, 1) / float(jnp.finfo(FP8).max)
    return Quantized((rotated / scale[..., None]).astype(FP8), scale * len(hadamard) ** -0.5)
