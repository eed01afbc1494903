"""The portable kernels of `sparse_mla` and `sparse_attention`, in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsa
from jaxdsa import reference
from jaxdsa._src.ops.sparse_mla import xla
from jaxdsa._src.sequence.selection import Selection
from tests import step_support as steps
from tests.grouped_support import check_grouped, check_grouped_step, grouped_case
from tests.kernels.interpreter import interpreting
from tests.ops.test_found_on_the_way import check_targets
from tests.support import (
    PORTABLE,
    PORTABLE_FP16,
    assert_close,
    attention,
    attention_case,
    in_float64,
    normal,
    segments,
    with_rotation,
)

pytestmark = pytest.mark.interpreted


@pytest.fixture(autouse=True)
def interpreter():
    with interpreting():
        yield


def test_inverse_rope_and_a_query_with_no_key_that_holds_nan():
    inputs, indices, cotangent, options = attention_case(PORTABLE_FP16, 3, 96, 270, (300, 250))
    indices[0, 1], indices[0, 2, :200] = -1, -1
    options = with_rotation(options, indices, 70)
    want = in_float64(attention(reference, **options), inputs, (indices,), cotangent)
    inputs[0][0, 1] = cotangent[0][0, 1] = np.nan
    got = jax.jit(attention(jaxdsa, **options))(inputs, (indices,), cotangent)
    assert_close(got, want, PORTABLE_FP16.tolerance)


def test_repeatable_sums_of_a_list_and_ranges_in_several_chunks(monkeypatch):
    from jaxdsa._src.kernels.portable.sparse import backend

    monkeypatch.setattr(backend, "_CHUNK_BYTES", 1_000_000)  # Two tokens, and then one.
    (query, kv, _), indices, (d_out, delta), options = attention_case(PORTABLE, 3, 130, 5, rows=90)
    ranges = np.int32([[[[3, 0, 80]], [[70, 0, 90]]], [[[80, 1, 0]], [[83, 2, 0]]]])
    selection = Selection(indices, tuple(map(tuple, ranges)), longest_ranges=(67, 4))
    given = query, jnp.asarray(kv), selection

    def both_passes(backend):
        out, lse = backend.forward(*given, normal(2, 1, 130), None, **options)
        rest = d_out, None, lse, delta, None
        return out, lse, backend.backward(*given, *rest, scale=options["scale"], repeatable=True)

    assert_close(both_passes(backend), both_passes(xla), PORTABLE.tolerance)


def test_targets():
    check_targets(PORTABLE, 3, 3, 200)


def test_a_decoding_step():
    steps.latent(PORTABLE, 1)


@pytest.mark.parametrize(("size", "heads", "widths"), [(1, 3, (300, 250)), (0.5, 70, (72, 40))])
def test_a_short_decoding_step(size, heads, widths):
    steps.mixed(PORTABLE, size, 2, heads, widths)


@pytest.mark.parametrize(
    ("lengths", "heads", "widths", "size", "slots", "repeatable"),
    [([3, -1], (6, 2), (72, 64), 1, 70, False), ([5], (17, 1), (256, 64), 4, 1, True)],
)
def test_grouped_attention(lengths, heads, widths, size, slots, repeatable):
    case = grouped_case(PORTABLE, segments(lengths), heads, widths, size, slots)
    check_grouped(PORTABLE, case, size, True, repeatable=repeatable)


@pytest.mark.parametrize(
    ("batch", "heads", "size", "slots"), [(1, (6, 2), 1, 200), (2, (3, 1), 4, 20)]
)
def test_a_grouped_decoding_step(batch, heads, size, slots):
    check_grouped_step(PORTABLE, batch, heads, (72, 40), size, slots)
