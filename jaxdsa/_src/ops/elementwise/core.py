"""The norms of heads and the short convolution, with gradients that keep only their inputs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.contracts.elementwise import Convolved, ElementwiseBackend, HeadOptions, Heads
from jaxdsa._src.ops.elementwise import xla

_XLA: ElementwiseBackend = xla


def transform_heads(backend: ElementwiseBackend, inputs: Heads, options: HeadOptions) -> jax.Array:
    """Normalises each head, and rotates or gates it. The scale is [D] here."""
    backend, scale = _for_tokens(backend, inputs.x.shape[1]), _for_each_row(inputs.scale, inputs.x)
    passes = (
        functools.partial(x, options=options) for x in (backend.heads, backend.heads_backward)
    )
    return _apply(*passes, varying_like(inputs._replace(scale=scale)))


def convolve(
    backend: ElementwiseBackend, x: jax.Array, segment_ids: jax.Array, taps: jax.Array
) -> jax.Array:
    """A causal convolution with `taps` [W, C] within each document, and then SiLU.

    `segment_ids` start W - 1 tokens before the result does. So does `x`, unless all those tokens
    are padding.
    """
    own = segment_ids[:, len(taps) - 1 :]
    seen, same_document = jnp.zeros_like(own, jnp.int32), own != 0
    for first in reversed(range(len(taps))):
        same_document &= segment_ids[:, first : first + own.shape[1]] == own
        seen += same_document
    backend, inputs = _for_tokens(backend, own.shape[1]), Convolved(x, _for_each_row(taps, x), seen)
    return _apply(backend.convolve, backend.convolve_backward, varying_like(inputs))


def _for_tokens(backend: ElementwiseBackend, tokens: int) -> ElementwiseBackend:
    """A decoding step takes XLA's path, which fuses with its neighbours and saves a launch."""
    return _XLA if tokens == 1 else backend


def _for_each_row(parameter: jax.Array | None, x: jax.Array) -> Any:
    if parameter is None:
        return None
    return jnp.broadcast_to(parameter.astype(wide_type(x.dtype)), (len(x), *parameter.shape))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply(forward: Callable[..., Any], _: Callable[..., Any], inputs: Any) -> jax.Array:
    return forward(inputs)


_apply.defvjp(
    lambda forward, _, inputs: (forward(inputs), inputs),
    lambda _, backward, inputs, d_out: (backward(inputs, d_out),),
)
