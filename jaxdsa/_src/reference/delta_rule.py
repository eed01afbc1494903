"""The gated delta rule token by token, with ordinary autodiff, which keeps every token's state."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

_einsum = functools.partial(jnp.einsum, precision="highest")


def gated_delta_rule(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    log_decay: Any,
    beta: jax.Array,
    scale: float | None = None,
    normalize_qk: bool = False,
    segment_ids: jax.Array | None = None,
    initial_state: jax.Array | None = None,
    return_final_state: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The reference for `jaxdsa.gated_delta_rule`."""
    (batch, tokens, heads, value_dim), key_dim = value.shape, key.shape[-1]
    wide = jnp.promote_types(value.dtype, jnp.float32)
    ids = jnp.ones((batch, tokens), int) if segment_ids is None else segment_ids

    def without_padding(x: jax.Array) -> jax.Array:
        x = x.astype(wide).reshape(batch, tokens, x.shape[2], -1)
        return jnp.where(ids[:, :, None, None] != 0, x, 0)

    def for_each_head(x: jax.Array) -> jax.Array:
        x = without_padding(x)
        if normalize_qk:
            x = x / jnp.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
        return jnp.repeat(x, heads // x.shape[2], axis=2)

    if hasattr(log_decay, "raw"):
        # Autodiff would multiply an infinite factor by a gradient of 0.
        largest = float(jnp.finfo(wide).max) / 1e3
        rate = jnp.exp(jnp.minimum(log_decay.a_log.astype(wide), math.log(largest)))[:, None]
        z = without_padding(log_decay.raw) + log_decay.dt_bias.reshape(heads, -1)
        z = z.clip(-largest, largest)
        if log_decay.lower_bound is None:
            log_decay = -rate * jax.nn.softplus(z)
        else:
            log_decay = log_decay.lower_bound * jax.nn.sigmoid(rate * z)

    def step(state: jax.Array, token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q, k, v, g, beta, restarts = token
        state = jnp.where(restarts[:, None, None, None], 0, state) * jnp.exp(g)[..., None]
        update = beta * (v - _einsum("bhk,bhkv->bhv", k, state))
        state = state + _einsum("bhk,bhv->bhkv", k, update)
        return state, _einsum("bhk,bhkv->bhv", q, state)

    starts = (ids != 0) & jnp.pad(ids[:, 1:] != ids[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    restarts = starts & (starts.cumsum(axis=1) > 1)
    if initial_state is None:
        initial_state = jnp.zeros((batch, heads, key_dim, value_dim))
    inputs = *map(for_each_head, (query, key)), *map(without_padding, (value, log_decay, beta))
    by_token = tuple(x.swapaxes(0, 1) for x in (*inputs, restarts))
    state, out = jax.lax.scan(step, initial_state.astype(wide), by_token)
    out = (out.swapaxes(0, 1) * (key_dim**-0.5 if scale is None else scale)).astype(value.dtype)
    return (out, state) if return_final_state else out
