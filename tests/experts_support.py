"""Routed experts, and every expert on every token to compare them with."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxdsa._src.contracts.experts import Matrices, Swiglu
from jaxdsa._src.ops.experts.core import Experts, Routed, experts_backend
from jaxdsa._src.ops.experts.passes import (
    Biases,
    InputAdapter,
    Options,
    OutputAdapter,
    Parameters,
    Stored,
)
from jaxdsa._src.ops.probes.experts import random_narrow
from tests.support import assert_close, in_float64, normal, with_gradients

FORMATS = "fp8", "mxfp4", "nvfp4"


def experts_case(path, routes, hidden=20, inner=6, rank=0, biases=False):
    def matrices(seed, inputs, outputs):
        return (normal(seed, 5, inputs, outputs) * inputs**-0.5).astype(path.dtype)

    x, cotangent = (normal(seed, len(routes), hidden, dtype=path.dtype) for seed in range(2))
    held = Parameters(
        matrices(2, hidden, inner), matrices(3, hidden, inner), matrices(5, inner, hidden)
    )
    if rank:
        of_inputs = matrices(6, hidden, rank), matrices(7, rank, inner), matrices(8, rank, inner)
        of_outputs = matrices(9, inner, rank), matrices(10, rank, hidden)
        held = Parameters(*held[:3], InputAdapter(*of_inputs), OutputAdapter(*of_outputs))
    if biases:
        sizes = enumerate((inner, inner, hidden), start=11)
        held = held._replace(biases=Biases(*(matrices(i, 1, size)[:, 0] for i, size in sizes)))
    return (x, normal(4, *routes.shape), held), cotangent


def widened_by_numpy(narrow, dtype):
    codes, scales = np.asarray(narrow.codes), np.asarray(narrow.scales)
    if narrow.format == "fp8":
        values = codes.view(ml_dtypes.float8_e4m3fn)
    else:
        halves = np.stack([codes & 15, codes >> 4], axis=-2).reshape(narrow.shape)
        values = halves.view(ml_dtypes.float4_e2m1fn)
        if narrow.format == "mxfp4":
            scales = np.float32(2.0 ** (scales - 127.0))
        else:
            scales = np.float32(scales.view(ml_dtypes.float8_e4m3fn)) * narrow.factor
    scales = scales.repeat(narrow.block[0], axis=-2).repeat(narrow.block[1], axis=-1)
    return (np.float32(values) * scales[..., : values.shape[-2], : values.shape[-1]]).astype(dtype)


def _with_frozen(held, frozen):
    return Parameters(*frozen, *held[3:]) if frozen else held


@functools.cache
def routed(path, in_stack=False, keeps=False, fp8=False):
    def run(x, weights, held, routes, *frozen):
        held, stored = _with_frozen(held, frozen), None
        backend = experts_backend(x.dtype, path.implementation, frozen)
        if in_stack:
            stacks = jax.tree.map(lambda x: jnp.stack([x[::-1], 2 * x, x]), held[:3])
            stored = Stored(*(Matrices(jax.lax.stop_gradient(x), jnp.int32(2)) for x in stacks))
        experts = Experts(0, 5, held, Options(Swiglu(), backend, keeps, fp8), stored)
        return experts.apply(Routed(x, routes, weights))

    return with_gradients(run)


@with_gradients
def every_expert(x, weights, held, routes, *frozen):
    gate, up, down, inputs, outputs, biases = _with_frozen(held, frozen)
    if inputs is not None:
        gate, up = gate + inputs.first @ inputs.gate, up + inputs.first @ inputs.up
        down = down + outputs.first @ outputs.second
    of_gate, of_up, of_down = (0, 0, 0) if biases is None else (x[None] for x in biases)
    hidden = jax.nn.silu(jnp.einsum("nd,edf->nef", x, gate) + of_gate)
    hidden *= jnp.einsum("nd,edf->nef", x, up) + of_up
    shares = jnp.einsum("nk,nke->ne", weights, jax.nn.one_hot(routes, 5))
    return jnp.einsum("ned,ne->nd", jnp.einsum("nef,efd->ned", hidden, down) + of_down, shares)


def frozen_case(path, routes, *sizes, format=None, **parts):
    """With a `format`, the three matrices are apart from the inputs, and narrow."""
    (x, weights, held), cotangent = experts_case(path, routes, *sizes, **parts)
    if format is None:
        return (x, weights, held), [], cotangent
    narrow = [random_narrow(seed, own.shape, format) for seed, own in enumerate(held[:3])]
    return (x, weights, Parameters(None, None, None, *held[3:])), narrow, cotangent


def relative_errors(got, want):
    """Of each array, in the root of its mean square."""
    pairs = zip(*(map(np.float64, jax.tree.leaves(x)) for x in (got, want)), strict=True)
    return np.array([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs])


def check_fp8_experts(path, routes, *sizes, **parts):
    """Against the XLA path's FP8. Where the two round a row apart, FP8 widens that difference."""
    inputs, narrow, cotangent = frozen_case(path, routes, *sizes, **parts)
    has_fp8 = experts_backend(path.dtype, path.implementation).fp8 is not None
    judge = routed(path._replace(implementation="xla"), fp8=has_fp8)
    got, want = (
        jax.jit(function)(inputs, (routes, *narrow), cotangent)
        for function in (routed(path, in_stack=True, fp8=True), judge)
    )
    errors = relative_errors(got, want)
    assert errors.max() < 0.025, errors  # Without FP8, they would be up to 0.07 apart.


def check_experts(path, routes, *sizes, rank=0, biases=False, format=None, **options):
    inputs, narrow, cotangent = frozen_case(
        path, routes, *sizes, rank=rank, biases=biases, format=format
    )
    wide = [widened_by_numpy(own, path.dtype) for own in narrow]
    got = jax.jit(routed(path, **options))(inputs, (routes, *narrow), cotangent)
    assert_close(got, in_float64(every_expert, inputs, (routes, *wide), cotangent), path.tolerance)
