"""The short causal convolution of the delta rule layers."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.layers.base import Parts


class ShortConvolution(nnx.Module):
    """One filter for each channel, then SiLU. It reads nothing before a document's start."""

    def __init__(self, width: int, channels: int, parts: Parts) -> None:
        shape = width, 1, channels  # As in `nnx.Conv`. The last tap meets the token itself.
        draw = nnx.initializers.lecun_normal()
        self.kernel = nnx.Param(draw(parts.rngs.params(), shape, parts.param_dtype))

    def __call__(self, x: jax.Array, segment_ids: jax.Array) -> jax.Array:
        """Both arguments start `width - 1` tokens before the result does."""
        return _convolve(x, segment_ids, self.kernel[:, 0])


@functools.partial(jax.checkpoint, prevent_cse=False)  # Else every tap is kept, in float32.
def _convolve(x: jax.Array, segment_ids: jax.Array, taps: jax.Array) -> jax.Array:
    reach, wide = len(taps) - 1, wide_type(x.dtype)
    own = segment_ids[:, reach:]
    terms, same_document = [], own != 0
    for first in range(reach, -1, -1):
        tokens = slice(first, first + own.shape[1])
        same_document &= segment_ids[:, tokens] == own
        seen = jnp.where(same_document[..., None], x[:, tokens], 0)
        terms.append(seen.astype(wide) * taps[None, None, first].astype(wide))
    return jax.nn.silu(sum(terms)).astype(x.dtype)
