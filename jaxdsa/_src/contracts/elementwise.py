"""The work between a layer's products and its attention, which memory traffic bounds."""

from typing import Any, Literal, NamedTuple, Protocol

import jax


class Heads(NamedTuple):
    """`x` is normalised, rotated and gated, in that order. What is None is left out."""

    x: jax.Array  # [B, T, H, D]
    scale: Any  # float32 [B, D], of the RMS norm.
    gate: Any  # As `x`, before its activation.
    # float32 [B, T, 2, P]: the cosines and sines for channels i and P + i. They get no gradient.
    rotation: Any


class HeadOptions(NamedTuple):
    epsilon: float
    activation: Literal["silu", "sigmoid"]


class Convolved(NamedTuple):
    x: jax.Array  # [B, halo + T, C]. The halo is from 0 to W - 1 tokens before the first.
    taps: jax.Array  # float32 [B, W, C]. The last meets the token itself.
    seen: Any  # int32 [B, T]: so many of the last taps count.


class ElementwiseBackend(Protocol):
    """Each computes in float32 and rounds once. A backward pass is given only the inputs."""

    def heads(self, inputs: Heads, /, *, options: HeadOptions) -> jax.Array: ...

    def heads_backward(
        self, inputs: Heads, d_out: jax.Array, /, *, options: HeadOptions
    ) -> Heads: ...

    def convolve(self, inputs: Convolved, /) -> jax.Array:
        """[B, T, C]: a filter for each channel, and then SiLU."""

    def convolve_backward(self, inputs: Convolved, d_out: jax.Array, /) -> Convolved: ...
