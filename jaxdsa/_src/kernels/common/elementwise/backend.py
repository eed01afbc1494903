"""`ElementwiseBackend` for every GPU: padding to whole tiles, and launches."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.contracts.elementwise import Convolved, HeadOptions, Heads
from jaxdsa._src.kernels.common.elementwise import convolution
from jaxdsa._src.kernels.common.elementwise import heads as by_head
from jaxdsa._src.kernels.common.launch import launches_kernels, pad_to, round_up


@launches_kernels
def heads(inputs: Heads, *, options: HeadOptions) -> jax.Array:
    out = by_head.forward(_padded_heads(inputs), inputs.x.shape[3], options)
    return _own_channels(out, inputs)[:, : inputs.x.shape[1]]


@launches_kernels
def heads_backward(inputs: Heads, d_out: jax.Array, *, options: HeadOptions) -> Heads:
    padded = _padded_heads(inputs._replace(x=d_out)).x
    found = by_head.backward(_padded_heads(inputs), padded, d_out.shape[3], options)
    found = {
        name: _own_channels(x.sum(axis=1) if name == "scale" else x[:, : d_out.shape[1]], inputs)
        for name, x in found.items()
    }
    return Heads._make(map(found.get, Heads._fields))


@launches_kernels
def convolve(inputs: Convolved) -> jax.Array:
    return convolution.forward(_padded_filter(inputs))[..., : inputs.x.shape[2]]


@launches_kernels
def convolve_backward(inputs: Convolved, d_out: jax.Array) -> Convolved:
    batch, width, channels = inputs.taps.shape
    padded = _padded_filter(inputs), _pad_last(d_out, convolution.CHANNELS)
    d_x, terms = (x[..., :channels] for x in convolution.backward(*padded))
    return Convolved(d_x, terms.reshape(batch, -1, width, channels).sum(axis=1), None)


def _pad_last(x: jax.Array, multiple: int) -> jax.Array:
    return pad_to(x, *x.shape[:-1], round_up(x.shape[-1], multiple))


def _padded_filter(inputs: Convolved) -> Convolved:
    x, taps = (_pad_last(x, convolution.CHANNELS) for x in inputs[:2])
    return Convolved(x, taps, inputs.seen)


def _parts(x: jax.Array, widths: Any) -> list[jax.Array]:
    return jnp.split(x, list(itertools.accumulate(widths))[:-1], axis=-1)


def _padded_heads(inputs: Heads) -> Heads:
    def channels(x: jax.Array) -> jax.Array:
        widths = by_head.widths_of_parts(inputs)
        if not any(width % by_head.CHANNELS for width in widths):
            return x
        return jnp.concatenate([_pad_last(x, by_head.CHANNELS) for x in _parts(x, widths)], -1)

    def tokens(x: jax.Array) -> jax.Array:
        return pad_to(x, len(x), round_up(x.shape[1], by_head.TOKENS), *x.shape[2:])

    x, scale, gate = jax.tree.map(channels, inputs[:3])
    rotation = jax.tree.map(lambda x: _pad_last(x, by_head.CHANNELS), inputs.rotation)
    x, gate, rotation = jax.tree.map(tokens, (x, gate, rotation))
    return Heads(x, scale, gate, rotation)


def _own_channels(x: jax.Array, inputs: Heads) -> jax.Array:
    if x.shape[-1] == inputs.x.shape[3]:
        return x
    widths = by_head.widths_of_parts(inputs)
    parts = _parts(x, [round_up(width, by_head.CHANNELS) for width in widths])
    return jnp.concatenate([x[..., :n] for x, n in zip(parts, widths, strict=True)], axis=-1)
