"""`sparse_attention` on one document, with 2,048 rows for each query and key head.

python -m benchmarks.operations.sparse_attention [TOKENS [SHAPE...]]
"""

import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxdsa
from benchmarks.common.measuring import (
    Compiler,
    announce,
    check,
    milliseconds,
    report,
    report_kernels,
    temporary_gigabytes,
)
from benchmarks.operations import causal_attention

ROWS, CHECKED = 2048, 16


class Shape(NamedTuple):
    heads: int
    key_heads: int
    dim: int
    block: int


SHAPES = {
    "blocks": Shape(64, 4, 128, 128),
    "quads": Shape(16, 2, 256, 4),
    "rows": Shape(32, 4, 128, 1),
}


def dense_case(shape, tokens):
    return causal_attention.Case((*shape[:3], shape.dim), tokens)


@functools.partial(jax.jit, static_argnums=(0, 1))
def uniform_lists(shape, tokens):
    """Distinct and ascending. Exponential gaps give the order statistics of uniform draws."""
    count, visible = ROWS // shape.block, (jnp.arange(tokens) + 1) // shape.block
    slot = jnp.arange(count)

    def one_query(inputs):
        key, visible = inputs
        sums = jax.random.exponential(key, (shape.key_heads, count + 1)).cumsum(axis=1)
        spare = jnp.maximum(visible - count, 0)
        extra = (sums[:, :-1] / sums[:, -1:] * (spare + 1)).astype(jnp.int32)
        return jnp.where(slot < visible, slot + jax.lax.cummax(extra, 1).clip(max=spare), -1)

    keys = jax.random.split(jax.random.key(0), tokens)
    return jax.lax.map(one_query, (keys, visible), batch_size=4096)[None]


@functools.partial(jax.jit, static_argnums=(0, 1))
def shared_lists(shape, tokens):
    """Each slot has its own stretch of the blocks, and draws anew at every fourth query."""
    count, token = ROWS // shape.block, jnp.arange(tokens)[:, None, None]
    slot, visible = jnp.arange(count)[None, None], (token // 256 * 256 + 1) // shape.block
    low, high = slot * visible // count, (slot + 1) * visible // count
    draws = jax.random.uniform(jax.random.key(0), (tokens // 4 + 1, shape.key_heads, count))
    draws = jnp.take_along_axis(draws, (token + slot % 4) // 4, axis=0)
    return jnp.where(low < high, low + (draws * (high - low)).astype(jnp.int32), -1)[None]


def forward(shape, inputs, indices):
    return jaxdsa.sparse_attention(*inputs, indices, block_size=shape.block)


def both_passes(shape, inputs, indices, d_out):
    out, pull_back = jax.vjp(lambda *inputs: forward(shape, inputs, indices), *inputs)
    return out, *pull_back(d_out)


def last_passes(shape, inputs, indices, d_out):
    blocks = jnp.arange(d_out.shape[1]) // shape.block
    listed = jax.vmap(jax.vmap(lambda own: jnp.zeros_like(blocks, bool).at[own].set(True)))
    sees = listed(indices[0, -CHECKED:])[..., blocks].swapaxes(0, 1)[:, None]
    query, d_out = inputs[0][:, -CHECKED:], d_out[:, -CHECKED:]
    return causal_attention.exact_passes(query, *inputs[1:], sees, d_out)


def compile_passes(compiler, shape, tokens):
    make = functools.partial(causal_attention.inputs_of, dense_case(shape, tokens))
    (inputs, ids, d_out), indices = jax.eval_shape(make), uniform_lists.eval_shape(shape, tokens)
    dense = functools.partial(causal_attention.both_passes, dense_case(shape, tokens))
    return (
        compiler.start(make),
        compiler.start(functools.partial(both_passes, shape), inputs, indices, d_out),
        compiler.start(functools.partial(last_passes, shape), inputs, indices, d_out),
        compiler.start(dense, inputs, ids, d_out) if tokens <= 2**17 else None,
    )


def time_passes(shape, tokens, programs):
    make, both, exact, dense = (program and program.result() for program in programs)
    inputs, ids, d_out = make()
    for name, lists in ("uniform", uniform_lists), ("shared", shared_lists):
        indices = lists(shape, tokens)
        # Only the last queries get a cotangent, so the reference needs no others.
        out, d_query, *of_keys = both(inputs, indices, d_out.at[:, :-CHECKED].set(0))
        got = out[:, -CHECKED:], d_query[:, -CHECKED:], *of_keys
        errors = " ".join(f"{x:.2%}" for x in check(got, exact(inputs, indices, d_out)))
        del out, d_query, of_keys, got
        time, size = milliseconds(both, inputs, indices, d_out), temporary_gigabytes(both)
        report(f"{tuple(shape)}, {tokens}, {name}", f"{time:8.1f} ms, {size:.1f} GB, {errors}")
        if name == "uniform":
            report_kernels(both, inputs, indices, d_out)
        del indices
    if dense:
        jax.block_until_ready(dense(inputs, ids, d_out))
        report("  dense", f"{milliseconds(dense, inputs, ids, d_out, samples=1):8.1f} ms")


def main(tokens=2**17, *names):
    shapes, tokens = [SHAPES[name] for name in names or SHAPES], int(tokens)
    with Compiler() as compiler:
        programs = {shape: compile_passes(compiler, shape, tokens) for shape in shapes}
    announce("sparse_attention: both passes, temporaries, errors of out, dQ, dK and dV")
    for shape, futures in programs.items():
        time_passes(shape, tokens, futures)


if __name__ == "__main__":
    main(*sys.argv[1:])
