"""One query a row, against the reference. `size` multiplies the rows' lengths."""

import functools

import jax
import numpy as np

import jaxdsa
from jaxdsa._src.ops.causal_attention.core import dense_options
from jaxdsa._src.ops.sparse_mla.core import sparse_mla_options
from jaxdsa._src.sequence.selection import Selection, as_mask
from tests.delta_support import both_passes, delta_case, expected
from tests.support import (
    XLA,
    assert_close,
    attention_case,
    check_attention,
    in_float64,
    index_case,
    normal,
    segments,
    with_rotation,
)


def softmax_over(query, key, value, ranges, sinks):
    key, value = (x.repeat(query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    logits = 0.1 * jax.numpy.einsum("bthd,bshd->bths", query, key)
    logits = jax.numpy.where(as_mask(ranges, key.shape[1])[:, :, None], logits, -np.inf)
    lse = jax.nn.logsumexp(logits, axis=-1)
    weights = jax.numpy.exp(logits - jax.numpy.logaddexp(lse, sinks[:, None])[..., None])
    return jax.numpy.einsum("bths,bshd->bthd", weights, value), lse


def ranges_within(rows):
    """Most of the row, and nothing."""
    return np.int32([[67], [5]]), np.int32([[rows - 3], [5]])


def dense(path, size, heads=(6, 2), widths=(72, 136)):
    rows = 520 * size
    shapes = (1, heads[0], widths[0]), (rows, heads[1], widths[0]), (rows, heads[1], widths[1])
    arrays = [normal(seed, 2, *shape, dtype=path.dtype) for seed, shape in enumerate(shapes)]
    given = *arrays, ranges_within(rows), 4 + normal(3, 2, heads[0])
    backend = dense_options(path.dtype, *widths, 0.1, path.implementation, False).backend
    got = jax.jit(lambda *given: backend.forward(*given, scale=0.1))(*given)
    assert_close(got, in_float64(softmax_over, *given), path.tolerance)


def latent(path, size):
    rows, sinks = 300 * size, 4 + normal(3, 1, 3)
    query, kv = normal(0, 1, 1, 3, 24, dtype=path.dtype), normal(1, 1, rows, 24, dtype=path.dtype)
    ranges = tuple(bound[:1] for bound in ranges_within(rows))
    backend = sparse_mla_options(path.dtype, 24, 16, 0.1, path.implementation, False).backend
    got = jax.jit(lambda *given: backend.forward(*given, None, scale=0.1, value_dim=16))(
        query, kv, Selection(ranges=(ranges,), longest_ranges=(rows,)), sinks
    )
    want = in_float64(softmax_over, query, kv[:, :, None], kv[:, :, None, :16], ranges, sinks)
    assert_close(got, want, path.tolerance)


def sparse(path, size):
    inputs, indices, cotangent, options = attention_case(path, 1, 3, 200 * size + 1)
    check_attention(path, inputs, indices, cotangent, with_rotation(options, indices, 4))


def mixed(path, size, batch=2, heads=3, widths=(72, 40)):
    """A list and a range, against the XLA path. The last query has no keys, and holds NaN."""
    (rows, slots, longest), (dim, value_dim) = (int(n * size) for n in (90, 50, 40)), widths
    query = normal(0, batch, 1, heads, dim, dtype=path.dtype)
    indices = np.random.default_rng(0).integers(-9, rows + 9, (batch, 1, slots), np.int32)
    start, stop = np.full((2, batch, 1), [[[7]], [[4 + longest]]], np.int32)
    query[-1], indices[-1], stop[-1] = np.nan, -1, 7
    selection = Selection(indices, ((start, stop),), longest_ranges=(longest,))
    given = query, normal(1, batch, rows, dim, dtype=path.dtype), selection
    given += 4 + normal(2, batch, heads), normal(3, batch, 1, 4)

    def forward(implementation):
        backend = sparse_mla_options(path.dtype, *widths, 0.1, implementation, False).backend
        return functools.partial(backend.forward, scale=0.1, value_dim=value_dim)

    got = jax.jit(forward(path.implementation))(*given)
    assert_close(got, in_float64(forward("xla"), *given), path.tolerance)


def topk(path, size, count=70, heads=3, dim=8):
    """Long enough to select twice. Scores are exact, and many tie."""
    rows = int(18_500 * size)
    query, key, weights = index_case(path, 2, 1, heads, dim, rows)
    last = np.int32([rows - 2, 40])
    got = jax.jit(
        lambda *inputs: jaxdsa.indexer_topk(
            *inputs, topk=count, first_query=last, implementation=path.implementation
        )
    )(query, key, weights)
    products = np.einsum("bge,bse->bgs", np.float32(query[:, 0]), np.float32(key))
    for row, scores in enumerate((np.maximum(products, 0) * weights[:, 0, :, None]).sum(axis=1)):
        want = np.sort(np.argsort(-scores[: last[row] + 1], kind="stable")[:count])
        np.testing.assert_array_equal(got[row, 0], np.r_[want, [-1] * (count - len(want))])


def delta(path, size):
    for kind, gate, widths in ("gdn", "softplus", (128, 128)), ("kda", "bounded", (40, 72)):
        case = delta_case(path, kind, segments([1], [-1]), (1, 2), widths, gate)
        run = jax.jit(lambda case: both_passes(case, implementation=path.implementation)[0])
        (out, state), want = run(case), expected(case)[0]
        assert_close(out, want[0], path.tolerance)
        assert_close(state, want[1], XLA.tolerance)  # A step rounds nothing to 16 bits.


CHECKS = dense, latent, sparse, topk, delta
