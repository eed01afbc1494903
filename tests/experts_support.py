"""Routed experts, and every expert on every token to compare them with."""

import functools

import jax
import jax.numpy as jnp

from jaxdsa._src.ops.experts.core import Experts, Routed, experts_backend
from tests.support import assert_close, in_float64, normal, with_gradients


def activation(gate, up):
    return jax.nn.silu(gate.astype(jnp.promote_types(gate.dtype, "float32"))) * up


def experts_case(path, routes, hidden=20, inner=6):
    x, cotangent = (normal(seed, len(routes), hidden, dtype=path.dtype) for seed in range(2))
    gate_and_up = (normal(2, 5, hidden, 2 * inner) * hidden**-0.5).astype(path.dtype)
    down = (normal(3, 5, inner, hidden) * inner**-0.5).astype(path.dtype)
    return (x, normal(4, *routes.shape), gate_and_up, down), cotangent


@functools.cache
def routed(path):
    def run(x, weights, gate_and_up, down, routes):
        backend = experts_backend(x.dtype, path.implementation)
        return Experts(0, 5, [gate_and_up], down, activation, backend).apply(
            Routed(x, routes, weights)
        )

    return with_gradients(run)


@with_gradients
def every_expert(x, weights, gate_and_up, down, routes):
    hidden = activation(*jnp.split(jnp.einsum("nd,edf->nef", x, gate_and_up), 2, axis=-1))
    shares = jnp.einsum("nk,nke->ne", weights, jax.nn.one_hot(routes, 5))
    return jnp.einsum("nef,efd->nd", hidden * shares[..., None], down)


def check_experts(path, routes, *sizes):
    inputs, cotangent = experts_case(path, routes, *sizes)
    got = jax.jit(routed(path))(inputs, (routes,), cotangent)
    assert_close(got, in_float64(every_expert, inputs, (routes,), cotangent), path.tolerance)
