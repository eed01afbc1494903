"""The delta rule's kernels. The scans are nearly the same for both kinds, so only GDN has them."""

import jax
import jax.numpy as jnp

from jaxdsa._src.contracts.gated_delta_rule import DeltaInputs, DeltaOptions, StepInputs
from jaxdsa._src.kernels.common.delta.chunks import Scanned
from jaxdsa._src.kernels.portable.delta.backend import BACKEND
from jaxdsa._src.kernels.portable.delta.gradients import input_gradients
from jaxdsa._src.kernels.portable.delta.prepare import prepare_chunks

OPTIONS = DeltaOptions(scale=0.1, normalize=True, lower_bound=None)
TOKENS, HEADS, WIDTH = 128, 2, 128


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def inputs(tokens, channels):
    rows, roles = array(*tokens, HEADS, WIDTH, dtype=jnp.bfloat16), array(*tokens, dtype=jnp.int32)
    gate, beta = array(*tokens, HEADS, *channels), array(*tokens, HEADS)
    parameters = array(1, HEADS), array(1, HEADS, *channels)
    return DeltaInputs(rows, rows, rows, gate, beta, *parameters, roles)


def gdn():
    def run(inputs, state):
        prepared, d_out = BACKEND.prepare(inputs, options=OPTIONS), inputs.value
        return (
            BACKEND.forward(inputs, prepared, state, options=OPTIONS),
            BACKEND.backward(inputs, prepared, state, d_out, state, options=OPTIONS),
            BACKEND.summarize(inputs, prepared, options=OPTIONS),
            BACKEND.summarize_backward(inputs, prepared, d_out, state, options=OPTIONS),
        )

    return run, (inputs((1, TOKENS), ()), array(1, HEADS, WIDTH, WIDTH))


def kda():
    def run(inputs, padded, per_token, states):
        prepared = prepare_chunks(inputs, padded, OPTIONS)
        scanned = Scanned(inputs.value, per_token, per_token, states, states)
        return input_gradients(inputs, padded, prepared, scanned, OPTIONS)

    kept = (array(2 * HEADS, WIDTH, width, dtype=jnp.bfloat16) for width in (64, WIDTH))
    return run, (inputs((TOKENS,), (WIDTH,)), array(2, dtype=jnp.int32), *kept)


def step():
    row = array(1, HEADS, WIDTH)
    token = StepInputs(row, row, row, row, array(1, HEADS))
    return BACKEND.step, (token, array(1, HEADS, WIDTH, WIDTH))


CASES = {"gdn": gdn, "kda": kda, "step": step}
