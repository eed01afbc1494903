"""`ElementwiseBackend` in plain XLA."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.contracts.elementwise import Convolved, HeadOptions, Heads


def heads(inputs: Heads, *, options: HeadOptions) -> jax.Array:
    x = inputs.x.astype(wide_type(inputs.x.dtype))
    if inputs.scale is not None:
        factor = lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + options.epsilon)
        x = x * factor * inputs.scale[:, None, None]
    if inputs.rotation is not None:
        cos, sin = jnp.split(inputs.rotation, 2, axis=2)
        a, b, plain = jnp.split(x, [cos.shape[3], 2 * cos.shape[3]], axis=-1)
        x = jnp.concatenate([a * cos - b * sin, a * sin + b * cos, plain], axis=-1)
    if inputs.gate is not None:
        x *= getattr(jax.nn, options.activation)(inputs.gate.astype(x.dtype))
    return x.astype(inputs.x.dtype)


def heads_backward(inputs: Heads, d_out: jax.Array, *, options: HeadOptions) -> Heads:
    def run(*floats: jax.Array) -> jax.Array:
        return heads(Heads._make((*floats, inputs.rotation)), options=options)

    return Heads._make((*jax.vjp(run, *inputs[:3])[1](d_out), None))


def convolve(inputs: Convolved) -> jax.Array:
    (x, taps, seen), width = inputs, inputs.taps.shape[1]
    x = jnp.pad(x, ((0, 0), (width - 1 + seen.shape[1] - x.shape[1], 0), (0, 0)))
    terms = (
        jnp.where(seen[..., None] >= width - tap, x[:, tap : tap + seen.shape[1]], 0).astype(
            taps.dtype
        )
        * taps[:, None, tap]
        for tap in range(width)
    )
    return jax.nn.silu(sum(terms)).astype(x.dtype)


def convolve_backward(inputs: Convolved, d_out: jax.Array) -> Convolved:
    _, pull_back = jax.vjp(lambda x, taps: convolve(Convolved(x, taps, inputs.seen)), *inputs[:2])
    return Convolved._make((*pull_back(d_out), None))
