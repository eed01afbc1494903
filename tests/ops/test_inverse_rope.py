import jax
import numpy as np
import pytest

import jaxdsa
from jaxdsa import ContextParallel, reference
from tests.support import (
    XLA,
    assert_close,
    attention_case,
    check_attention,
    in_float64,
    on_ranks,
    with_rotation,
)


@pytest.mark.parametrize(
    ("heads", "widths", "pairs"),
    [
        (1, (96, 64), 32),
        (2, (512, 512), 32),
        (8, (24, 16), 1),
        (24, (300, 270), 60),
        (96, (576, 512), 32),
    ],
)
def test_any_heads_and_rotary_width(path, heads, widths, pairs):
    inputs, indices, cotangent, options = attention_case(path, 7, heads, 130, widths, batch=2)
    indices[0, 3], indices[1, 2, 9:] = -1, -1
    check_attention(path, inputs, indices, cotangent, with_rotation(options, indices, pairs))


def test_an_odd_value_width():
    inputs, indices, cotangent, options = attention_case(XLA, 7, 2, 9, (24, 15))
    check_attention(XLA, inputs, indices, cotangent, with_rotation(options, indices, 3))


def test_other_channels_keep_their_bits_and_sinks_may_be_infinite(path):
    (query, kv, _), indices, _, options = attention_case(path, 7, 3, 70, (512, 512))
    options |= {"sinks": np.float32([-np.inf, 0, np.inf]), "implementation": path.implementation}
    plain, turned = (
        jaxdsa.sparse_mla(query, kv, indices, **o)
        for o in (options, with_rotation(options, indices, 20))
    )
    np.testing.assert_array_equal(turned[..., :-40], plain[..., :-40])
    assert (turned[:, :, :2, -40:] != plain[:, :, :2, -40:]).mean() > 0.9
    assert not turned[:, :, 2].any()


def test_a_broadcast_cotangent_and_an_output_used_twice(path):
    (query, kv, _), indices, _, options = attention_case(path, 7, 2, 9)
    options = with_rotation(options, indices, 4)

    def gradient(module, **more):
        def objective(query, kv):
            out = module.sparse_mla(query, kv, indices, **options, **more).astype(float)
            return out.sum() + (out * out).sum()

        return jax.grad(objective, (0, 1))

    got = jax.jit(gradient(jaxdsa, implementation=path.implementation))(query, kv)
    assert_close(got, in_float64(gradient(reference), query, kv), path.tolerance)


def test_positions_travel_with_their_tokens(path):
    (query, kv, _), indices, _, options = attention_case(path, 12, 2, 9, rows=12)
    turned = with_rotation(options, indices, 4)
    positions, frequencies = turned["inverse_rope"]

    def run(query, kv, indices, positions, **placement):
        rope = jaxdsa.InverseRope(positions, frequencies)
        return jaxdsa.sparse_mla(
            query,
            kv,
            indices,
            inverse_rope=rope,
            implementation=path.implementation,
            **options,
            **placement,
        )

    got = on_ranks(
        run, ContextParallel("cp", exchange="streaming"), 3, None, query, kv, indices, positions
    )
    assert_close(got, reference.sparse_mla(query, kv, indices, **turned), path.tolerance)
