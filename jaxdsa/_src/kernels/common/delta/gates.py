"""The log decay inside the kernels: its activation, and decays over spans of tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.contracts.gated_delta_rule import LOWEST_LOG_DECAY, DeltaInputs, DeltaOptions
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.delta import masks
from jaxdsa._src.kernels.common.delta.chunks import Chunk, Products
from jaxdsa._src.kernels.common.tiles import LOG2_E, PER_COLUMN, TILE, down_rows, load_small
from jaxdsa._src.sequence.documents import CONTINUES, PADDING

# Log decays enter the products in float16. This lifts the smallest clear of its subnormals.
_LIFT = 256.0


class Gate(NamedTuple):
    """For each token, or each token and channel."""

    log_decay: jax.Array
    slope: Any  # Its derivative for the raw input, or None if it is the input.
    rate_slope: Any  # Its derivative for a_log.
    roles: jax.Array

    @classmethod
    def of(
        cls,
        raw: jax.Array,
        roles: jax.Array,
        inputs: DeltaInputs,
        chunk: Chunk,
        options: DeltaOptions,
        channels: Any = None,
    ) -> "Gate":
        """`roles` has the shape of `raw`, which holds `channels` if there is a decay for each."""
        raw = jnp.where(roles == PADDING, 0.0, raw)
        slopes: list[Any] = [None, None]
        if inputs.a_log is not None:
            row = lax.div(chunk.number, inputs.roles.shape[0] // TILE // inputs.a_log.shape[0])
            if channels is None:
                bias = inputs.dt_bias[row, chunk.head]
            else:
                bias = load_small(inputs.dt_bias.at[row, chunk.head, channels], PER_COLUMN)
                bias = down_rows(bias, TILE)
            rate = jnp.exp(inputs.a_log[row, chunk.head])
            raw, *slopes = _activate(raw + bias, rate, options.lower_bound)
        lowest = jnp.float32(LOWEST_LOG_DECAY)
        idle = jnp.where(roles == PADDING, jnp.float32(0), lowest)
        # Not `maximum`, which would hide a NaN.
        log_decay = jnp.where(roles == CONTINUES, jnp.where(raw < lowest, lowest, raw), idle)
        return cls(log_decay, slopes[0], slopes[1], roles)

    def pull_back(self, d_log_decay: jax.Array) -> tuple[jax.Array, Any]:
        """The gradient of the raw input, and the terms of a_log's."""
        d_log_decay = jnp.where(self.roles == CONTINUES, d_log_decay, 0.0)
        if self.slope is None:
            return d_log_decay, None
        d_raw = d_log_decay * self.slope
        # Where the gate is saturated, `rate_slope` may be infinite or NaN.
        return d_raw, jnp.where(d_raw == 0, 0.0, d_log_decay * self.rate_slope)


def as_exponents(log_decay: jax.Array) -> jax.Array:
    """In the form that `decay_over` reads."""
    return (log_decay * (LOG2_E * _LIFT)).astype(jnp.float16)


def decay_over(products: Products, spans: masks.Mask, exponents: Ref) -> jax.Array:
    """exp of each row's span of log decays. Unlike a difference of cumsums, nothing cancels."""
    return jnp.exp2(products.total([(spans.as_operand(jnp.float16, 1 / _LIFT), exponents)]))


def decay_between_tokens(products: Products, log_decay: jax.Array, scratch: Ref) -> jax.Array:
    """From one log decay for each row, repeated across the columns. 1 above the diagonal."""
    scratch[...] = masks.earlier().keep(as_exponents(log_decay))
    products.fence()
    return decay_over(products, masks.earlier(or_same=True), scratch)


def _activate(z: jax.Array, rate: jax.Array, lower_bound: float | None) -> tuple[jax.Array, ...]:
    argument = z if lower_bound is None else z * rate
    small = jnp.exp(-jnp.abs(argument))
    share = 1 / (1 + small)
    sigmoid = jnp.where(argument > 0, share, small * share)
    if lower_bound is not None:
        slope = small * share * share * (lower_bound * rate)
        return lower_bound * sigmoid, slope, slope * z
    # The hardware's logarithm has an absolute error, too large for a slow decay.
    series = small * (1 - small * (0.5 - small * (1 / 3)))
    log_decay = (jnp.maximum(z, 0.0) + jnp.where(small < 2**-5, series, jnp.log(1 + small))) * -rate
    return log_decay, sigmoid * -rate, log_decay
