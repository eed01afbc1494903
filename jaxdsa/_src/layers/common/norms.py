"""The layers' norms. Users may put any module in a norm's place."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.contracts.elementwise import ElementwiseBackend, HeadOptions, Heads
from jaxdsa._src.ops.elementwise.core import transform_heads

Norm = Callable[[jax.Array], jax.Array]


class ZeroCenteredNorm(nnx.Module):
    """An RMS norm that scales by `1 + scale`, which it adds up in float32.

    A `scale` that is longer than the input's last axis covers the last two axes.
    """

    def __init__(self, scale: nnx.Param, epsilon: float) -> None:
        self.scale, self.epsilon = scale, epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(wide_type(x.dtype))
        unit = wide * lax.rsqrt(jnp.square(wide).mean(axis=-1, keepdims=True) + self.epsilon)
        scale = self.scale[...].astype(wide.dtype)
        if len(scale) != x.shape[-1]:
            scale = scale.reshape(x.shape[-2:])
        return (unit * (1 + lax.broadcast_to_rank(scale, x.ndim))).astype(x.dtype)


def normalise(norm: Norm, x: jax.Array) -> jax.Array:
    """The result, in the type of `x`. A float32 scale would otherwise widen all that follows."""
    return norm(x).astype(x.dtype)


def normalise_heads(
    backend: ElementwiseBackend,
    norm: Norm | None,
    x: jax.Array,
    *,
    rotation: jax.Array | None = None,
    gate: jax.Array | None = None,
    activation: Literal["silu", "sigmoid"] = "silu",
) -> jax.Array:
    """Normalises each head of [B, T, H, D], and then rotates or gates it, in one pass.

    The backend knows only our own two norms, so any other module is called first.
    """
    scale, epsilon = None, 0.0
    if type(norm) is ZeroCenteredNorm:
        scale, epsilon = 1 + norm.scale[...].astype(wide_type(x.dtype)), norm.epsilon
    elif type(norm) is nnx.RMSNorm and norm.scale is not None and _is_over_channels(norm):
        scale, epsilon = norm.scale[...], norm.epsilon
    elif norm is not None:
        x = normalise(norm, x)
    heads = Heads(x, scale, gate, rotation)
    return transform_heads(backend, heads, HeadOptions(epsilon, activation))


def _is_over_channels(norm: nnx.RMSNorm) -> bool:
    return (norm.reduction_axes, norm.feature_axes, norm.axis_name) == (-1, -1, None)
