"""A layer's norm of each head, together with the rotation or the gate that follows it."""

from typing import Any, Literal

import jax
from flax import nnx

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.contracts.elementwise import ElementwiseBackend, HeadOptions, Heads
from jaxdsa._src.layers.common.layer import ZeroCenteredNorm
from jaxdsa._src.ops.elementwise.core import transform_heads


def normalise_heads(
    backend: ElementwiseBackend,
    norm: Any,
    x: jax.Array,
    *,
    rotation: jax.Array | None = None,
    gate: jax.Array | None = None,
    activation: Literal["silu", "sigmoid"] = "silu",
) -> jax.Array:
    """For [B, T, H, D]. `norm` may be None, or any module that a user has put in its place."""
    scale, epsilon = None, 0.0
    if type(norm) is ZeroCenteredNorm:
        scale, epsilon = 1 + norm.scale[...].astype(wide_type(x.dtype)), norm.epsilon
    elif _is_plain_rms_norm(norm):
        scale, epsilon = norm.scale[...], norm.epsilon
    elif norm is not None:
        x = norm(x).astype(x.dtype)
    return transform_heads(
        backend, Heads(x, scale, gate, rotation), HeadOptions(epsilon, activation)
    )


def _is_plain_rms_norm(norm: Any) -> bool:
    if type(norm) is not nnx.RMSNorm or norm.scale is None:
        return False
    return (norm.reduction_axes, norm.feature_axes, norm.axis_name) == (-1, -1, None)
