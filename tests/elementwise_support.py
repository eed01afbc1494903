"""Norms, rotations, the convolution and hyper-connections, against formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.contracts.elementwise import HeadOptions, Heads, Mixed, SinkhornOptions
from jaxdsa._src.ops.elementwise.core import (
    convolve,
    elementwise_backend,
    mix_streams,
    rotate_heads,
    sinkhorn,
    transform_heads,
    unit_queries,
)
from jaxdsa._src.ops.stream_reading.core import (
    Reader,
    Reading,
    ReadingOptions,
    read_streams,
    reading_backend,
)
from tests.support import assert_close, in_float64, normal, with_gradients


def check(path, ours, formula, inputs, cotangent):
    backend = elementwise_backend(path.dtype, path.implementation)
    got = jax.jit(with_gradients(lambda *x: ours(backend, *x)))(inputs, (), cotangent)
    assert_close(got, in_float64(with_gradients(formula), inputs, (), cotangent), path.tolerance)


def check_heads(path, shape, normalises, pairs, activation):
    x, gate, cotangent = (normal(seed, *shape, dtype=path.dtype) for seed in range(3))
    gate[0, 0, 0, :2] = -200, 200
    inputs = x, normal(3, shape[3]) if normalises else None, gate if activation else None
    angles = normal(4, *shape[:2], 1, pairs)
    rotation = np.concatenate([np.cos(angles), np.sin(angles)], axis=2) if pairs else None

    def formula(x, scale, gate):
        if normalises:
            x = scale * x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 0.1)
        turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * angles)
        x = jnp.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], axis=-1)
        return x * getattr(jax.nn, activation)(gate) if activation else x

    def ours(backend, *floats):
        return transform_heads(backend, Heads(*floats, rotation), HeadOptions(0.1, activation))

    check(path, ours, formula, inputs, cotangent)


def check_convolution(path, ids, channels, width, has_halo=True):
    """Padding holds NaN."""
    ids, first = ids.copy(), 0 if has_halo else width - 1
    ids[:, :first] = 0
    x, taps = normal(0, *ids.shape, channels, dtype=path.dtype), normal(1, width, channels)
    x[ids == 0] = np.nan
    own = np.arange(width - 1, ids.shape[1])
    window = own[:, None] + np.arange(1 - width, 1)
    counts = (ids[:, window] == ids[:, own, None]) & (ids[:, own, None] != 0)
    check(
        path,
        lambda backend, x, taps: convolve(backend, x[:, first:], jnp.asarray(ids), taps),
        lambda x, taps: jax.nn.silu((jnp.where(counts[..., None], x[:, window], 0) * taps).sum(2)),
        (x, taps),
        normal(2, len(ids), len(own), channels, dtype=path.dtype),
    )


def check_queries(path, shape, pairs, normalises):
    x, cotangent = (normal(seed, *shape, dtype=path.dtype) for seed in range(2))
    angles, first = 3 * normal(2, *shape[:2], pairs), shape[3] - 2 * pairs

    def formula(x):
        if normalises:
            x = x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 0.1)
        turned = (x[..., first::2] + 1j * x[..., first + 1 :: 2]) * np.exp(1j * angles[:, :, None])
        return x.at[..., first::2].set(turned.real).at[..., first + 1 :: 2].set(turned.imag)

    def ours(backend, x):
        if normalises:
            return unit_queries(backend, x, angles, 0.1)
        return rotate_heads(backend, x, angles)

    check(path, ours, formula, (x,), cotangent)


def check_mixing(path, shape, steps):
    """Sinkhorn's steps make the weights, from entries that differ by factors of thousands."""
    batch, tokens, count, width = shape
    streams, cotangent = (normal(seed, *shape, dtype=path.dtype) for seed in range(2))
    update = normal(2, batch, tokens, width, dtype=path.dtype)
    logits, shares = 3 * normal(3, batch, tokens, count, count), normal(4, batch, tokens, 1, count)

    def formula(streams, update, logits, shares):
        mixing = jnp.exp(logits)
        for axis in [2] + [3, 2] * (steps - 1):
            mixing /= mixing.sum(axis=axis, keepdims=True) + 0.01
        return mixing.mT @ streams + shares.mT * update[:, :, None]

    def ours(backend, streams, update, logits, shares):
        mixing = sinkhorn(backend, jnp.exp(logits), SinkhornOptions(steps, 0.01))
        return mix_streams(backend, Mixed(streams, update, jnp.concatenate([mixing, shares], 2)))

    check(path, ours, formula, (streams, update, logits, shares), cotangent)


def reading_formula(streams, reader):
    flat, count = streams.reshape(*streams.shape[:2], -1), streams.shape[2]
    unit = flat / jnp.sqrt(jnp.mean(flat * flat, axis=-1, keepdims=True) + 0.1)
    logits = unit @ reader.matrix.T * reader.scales + reader.biases
    x = jnp.einsum("btn,btnc->btc", jax.nn.sigmoid(logits[..., :count]) + 0.01, streams)
    return Reading(x, logits[..., count:], streams if logits.shape[2] > count else None)


def check_reading(path, shape, logits, matrix_type):
    """The cotangents are sized so that each term of the streams' gradient counts."""
    batch, tokens, count, width = shape
    streams, d_later = (normal(seed, *shape, dtype=path.dtype) for seed in range(2))
    matrix = (normal(2, logits, count * width) / (count * width) ** 0.5).astype(matrix_type)
    reader = Reader(matrix, 1 + normal(3, logits) / 4, normal(4, logits))
    d_logits = normal(5, batch, tokens, logits - count) * width**0.5
    d_x = normal(6, batch, tokens, width, dtype=path.dtype)
    given = (streams, reader), (), Reading(d_x, d_logits, d_later if logits > count else None)
    options = ReadingOptions(0.1, 0.01, reading_backend(path.dtype, path.implementation))
    got = jax.jit(with_gradients(lambda *x: read_streams(*x, options)))(*given)
    want = in_float64(with_gradients(reading_formula), *given)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        is_rounded = ours.dtype == jnp.bfloat16
        assert_close(ours, theirs, max(path.tolerance, 2**-8 * is_rounded))
