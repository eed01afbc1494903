"""The short causal convolution of the delta rule layers."""

import jax
from flax import nnx

from jaxdsa._src.contracts.elementwise import ElementwiseBackend
from jaxdsa._src.layers.common.parts import Parts
from jaxdsa._src.ops.elementwise.core import convolve


class ShortConvolution(nnx.Module):
    """One filter for each channel, then SiLU. It reads nothing before a document's start."""

    def __init__(self, width: int, channels: int, parts: Parts) -> None:
        shape = width, 1, channels  # As in `nnx.Conv`. The last tap meets the token itself.
        draw = nnx.initializers.lecun_normal()
        self.kernel = nnx.Param(draw(parts.rngs.params(), shape, parts.param_dtype))

    def __call__(
        self, x: jax.Array, segment_ids: jax.Array, backend: ElementwiseBackend
    ) -> jax.Array:
        return convolve(backend, x, segment_ids, self.kernel[:, 0])
