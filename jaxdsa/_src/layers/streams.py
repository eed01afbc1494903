"""DeepSeek-V4's hyper-connections: several residual streams, mixed anew for each token."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.checks import check_sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamsConfig:
    hidden_size: int
    hc_mult: int
    hc_sinkhorn_iters: int
    hc_eps: float
    rms_norm_eps: float

    def __post_init__(self) -> None:
        check_sizes(self)


class HyperConnection(nnx.Module):
    """Reads an input from the streams [B, T, n, hidden], and may add a result to them."""

    def __init__(
        self, config: StreamsConfig, param_dtype: Any, rngs: nnx.Rngs, only_reads: bool = False
    ) -> None:
        self.config, count = config, config.hc_mult
        outputs, width = count if only_reads else (2 + count) * count, count * config.hidden_size
        self.fn = nnx.Param(0.02 * jax.random.normal(rngs.params(), (outputs, width), param_dtype))
        self.base = nnx.Param(jnp.zeros(outputs, param_dtype))
        self.scale = nnx.Param(jnp.ones(1 if only_reads else 3, param_dtype))

    def read(self, streams: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """The input, and the way from a result to the next streams."""
        config, count = self.config, self.config.hc_mult
        wide = streams.astype(wide_type(streams.dtype))
        flat = lax.collapse(wide, 2)
        logits = jnp.matmul(flat, self.fn[...].astype(wide.dtype).T, precision="highest")
        logits *= lax.rsqrt(jnp.square(flat).mean(axis=-1, keepdims=True) + config.rms_norm_eps)

        def part(number: int, start: int, stop: int | None) -> jax.Array:
            return (
                logits[..., start:stop] * self.scale[number]
                + self.base[...][None, None, start:stop]
            )

        def write(y: jax.Array) -> jax.Array:
            mixing = self._doubly_stochastic(
                part(2, 2 * count, None).reshape(*y.shape[:2], count, count)
            )
            mixed = sum(mixing[:, :, i, :, None] * wide[:, :, i, None] for i in range(count))
            added = 2 * jax.nn.sigmoid(part(1, count, 2 * count))[..., None] * y[:, :, None]
            return (mixed + added).astype(streams.dtype)

        shares = jax.nn.sigmoid(part(0, 0, count)) + config.hc_eps
        return (shares[..., None] * wide).sum(axis=2).astype(streams.dtype), write

    def _doubly_stochastic(self, logits: jax.Array) -> jax.Array:
        """Nearly so, by Sinkhorn's iteration."""

        def unit_sums(x: jax.Array, axis: int) -> jax.Array:
            return x / (x.sum(axis=axis, keepdims=True) + self.config.hc_eps)

        start = unit_sums(jax.nn.softmax(logits) + self.config.hc_eps, 2)
        steps = self.config.hc_sinkhorn_iters - 1
        return lax.fori_loop(0, steps, lambda _, x: unit_sums(unit_sums(x, 3), 2), start)
