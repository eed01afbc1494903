"""The work around a layer's products and its attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdsa._src.ops.elementwise.pooling import pool
from jaxdsa._src.ops.stream_reading.core import (
    Reader,
    ReadingOptions,
    read_streams,
    reading_backend,
)
from tests.elementwise_support import (
    check_convolution,
    check_heads,
    check_mixing,
    check_queries,
    check_reading,
    reading_formula,
)
from tests.support import assert_close, in_float64, normal, segments, with_gradients


@pytest.mark.parametrize(
    ("shape", "normalises", "pairs", "activation"),
    [
        ((2, 37, 3, 128), True, 64, None),
        ((1, 48, 2, 256), True, 32, None),
        ((2, 19, 3, 22), False, 5, None),
        ((2, 37, 5, 128), True, 0, "silu"),
        ((1, 17, 1, 40), True, 3, "sigmoid"),
    ],
)
def test_heads(path, shape, normalises, pairs, activation):
    check_heads(path, shape, normalises, pairs, activation)


@pytest.mark.parametrize(
    ("channels", "width", "has_halo"),
    [(1024, 4, True), (512, 4, False), (7, 1, True), (600, 10, False)],
)
def test_convolution(path, channels, width, has_halo):
    check_convolution(path, segments([124, 1, 2, -3, 171], [-2, 299]), channels, width, has_halo)


@pytest.mark.parametrize(
    ("shape", "pairs", "normalises"),
    [((2, 19, 12, 512), 32, True), ((1, 5, 3, 150), 37, True), ((2, 16, 3, 128), 32, False)],
)
def test_queries(path, shape, pairs, normalises):
    check_queries(path, shape, pairs, normalises)


@pytest.mark.parametrize(("shape", "steps"), [((2, 67, 4, 1024), 6), ((1, 7, 3, 600), 1)])
def test_mixing(path, shape, steps):
    check_mixing(path, shape, steps)


def test_pooling_reads_only_members():
    """Others hold NaN. One group is empty, and the gates would overflow a plain exponential."""
    members = np.int32(
        [[[-1, -1, 0], [4, 2, 5], [-1, -1, -1]], [[6, 5, 4], [1, -1, 3], [0, 2, -1]]]
    )
    values, gates, bias = normal(0, 2, 7, 5), 100 + normal(1, 2, 7, 5), normal(2, 3, 5)
    values[0, [1, 3, 6]] = gates[0, [1, 3, 6]] = np.nan
    counts, row = members[..., None] >= 0, np.arange(2)[:, None, None]

    def formula(values, gates, bias):
        values, gates = (jnp.where(counts, x[row, members], 0) for x in (values, gates))
        return (jax.nn.softmax(jnp.where(counts, gates + bias, -1e9), axis=2) * values).sum(axis=2)

    given = (values, gates, bias), (), normal(3, 2, 3, 5)
    got = jax.jit(with_gradients(lambda *x: pool(*x, members)))(*given)
    assert_close(got, in_float64(with_gradients(formula), *given), 2e-5)


@pytest.mark.parametrize(
    ("shape", "logits", "matrix_type"),
    [
        ((2, 131, 4, 1024), 24, np.float32),
        ((2, 131, 4, 192), 24, jnp.bfloat16),
        ((1, 7, 3, 70), 3, np.float32),  # The head's, which does not write.
        ((3, 2, 6, 64), 48, np.float32),  # More columns than a block takes.
    ],
)
def test_reading_streams(path, shape, logits, matrix_type):
    check_reading(path, shape, logits, matrix_type)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_logits_of_16_bit_streams_are_as_accurate_as_float32(path, dtype):
    """One row of the matrix is too small for float16."""
    streams, sizes = normal(0, 2, 5, 3, 70, dtype=dtype), np.float32([1] * 14 + [1e-5])
    reader = Reader(normal(1, 15, 210) * sizes[:, None], 1 / sizes, normal(2, 15))
    options = ReadingOptions(0.1, 0.01, reading_backend(dtype, path.implementation))
    got = jax.jit(lambda *x: read_streams(*x, options).logits)(streams, reader)
    assert_close(got, in_float64(reading_formula, streams, reader).logits, 2e-6)


def test_gradients_of_bfloat16_streams_on_the_xla_path():
    options = ReadingOptions(0.1, 0.01, reading_backend(jnp.bfloat16, "xla"))

    def logits_by(read):
        def logits(streams, matrix):
            return read(streams, Reader(matrix, jnp.ones(18), jnp.zeros(18))).logits

        return with_gradients(logits)

    inputs = normal(0, 2, 5, 3, 70, dtype=jnp.bfloat16), normal(1, 18, 210)
    given = inputs, (), normal(2, 2, 5, 15)
    got = jax.jit(logits_by(lambda *x: read_streams(*x, options)))(*given)
    assert_close(got[1], in_float64(logits_by(reading_formula), *given)[1], 2**-7)
