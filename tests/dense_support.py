"""Inputs and checks for `causal_attention`."""

import jax
import numpy as np

import jaxdsa
from jaxdsa import reference
from tests.support import assert_close, in_float64, normal, with_gradients


def dense_case(path, ids, heads=(4, 2), widths=(24, 16)):
    """The inputs with sinks, and the cotangents of both results. Padding holds NaN."""

    def tokens(seed, *shape):
        x = normal(seed, *ids.shape, *shape, dtype=path.dtype)
        x[ids == 0] = np.nan
        return x

    inputs = tokens(0, heads[0], widths[0]), tokens(1, heads[1], widths[0])
    inputs += tokens(2, heads[1], widths[1]), normal(3, heads[0])
    return inputs, (tokens(4, heads[0], widths[1]), normal(5, *ids.shape, heads[0]))


def dense_attention(module, **options):
    return with_gradients(
        lambda query, key, value, sinks, ids: module.causal_attention(
            query, key, value, sinks=sinks, segment_ids=ids, return_lse=True, **options
        )
    )


def check_dense(path, ids, inputs, cotangent, repeatable=False, **options):
    ours = {"implementation": path.implementation, "repeatable": repeatable}
    got = jax.jit(dense_attention(jaxdsa, **options, **ours))(inputs, (ids,), cotangent)
    got = jax.device_get(got)
    want = in_float64(dense_attention(reference, **options), inputs, (ids,), cotangent)
    assert_close(got, want, path.tolerance)
    return got
