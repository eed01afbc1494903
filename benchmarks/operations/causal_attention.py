"""`causal_attention`: one document of 32,768 tokens, and some departures from that."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdsa
from benchmarks.common.measuring import (
    Compiler,
    announce,
    check,
    milliseconds,
    normal,
    report,
    report_kernels,
    temporary_gigabytes,
)

CHECKED = 64


class Case(NamedTuple):
    shape: tuple[int, ...] = (32, 8, 128, 128)  # Heads, key heads, key width, value width.
    tokens: int = 32_768
    documents: int = 1
    window: int | None = None
    repeatable: bool = False

    def __str__(self):
        changed = (f"{k}={v}" for k, v in self._asdict().items() if v != self._field_defaults[k])
        return ", ".join(changed) or f"{self.shape}"


CASES = (
    *(Case(), Case((16, 2, 256, 256)), Case((32, 32, 192, 128)), Case((32, 8, 64, 64))),
    *(Case(documents=16), Case(tokens=4096), Case(tokens=131_072)),
    *(Case(window=512), Case(repeatable=True)),
)


def inputs_of(case):
    """Query, key and value, the segment ids, and the output's gradient."""
    heads, key_heads, dim, value_dim = case.shape
    sizes = (heads, dim), (key_heads, dim), (key_heads, value_dim), (heads, value_dim)
    *inputs, d_out = (normal(seed, (1, case.tokens, *size)) for seed, size in enumerate(sizes))
    return inputs, jnp.arange(case.tokens)[None] // (case.tokens // case.documents) + 1, d_out


def forward(case, inputs, ids, **options):
    options |= {"window": case.window, "repeatable": case.repeatable}
    return jaxdsa.causal_attention(*inputs, segment_ids=ids, **options)


def both_passes(case, inputs, ids, d_out, **options):
    out, pull_back = jax.vjp(lambda *inputs: forward(case, inputs, ids, **options), *inputs)
    return out, *pull_back(d_out)


def exact_passes(query, key, value, sees, d_out):
    """For a few queries, in float32. `sees` is [queries, keys]."""

    def attend(query, key, value):
        groups = query.reshape(*query.shape[:2], key.shape[2], -1, query.shape[3])
        logits = jnp.einsum("btkgd,bskd->bkgts", groups, key) * query.shape[3] ** -0.5
        weights = jax.nn.softmax(logits, where=sees)
        return jax.lax.collapse(jnp.einsum("bkgts,bskd->btkgd", weights, value), 2, 4)

    with jax.default_matmul_precision("highest"):
        out, pull_back = jax.vjp(attend, *(x.astype(jnp.float32) for x in (query, key, value)))
        return out, *pull_back(d_out.astype(jnp.float32))


def last_passes(case, inputs, d_out):
    back = np.arange(case.tokens)[-CHECKED:, None] - jnp.arange(case.tokens)
    sees = (back >= 0) & (back < (case.window or case.tokens))
    sees &= jnp.arange(case.tokens) >= case.tokens - case.tokens // case.documents
    return exact_passes(inputs[0][:, -CHECKED:], *inputs[1:], sees, d_out[:, -CHECKED:])


def compile_passes(compiler, case):
    inputs, ids, d_out = jax.eval_shape(lambda: inputs_of(case))
    return (
        compiler.start(functools.partial(forward, case), inputs, ids),
        compiler.start(functools.partial(both_passes, case), inputs, ids, d_out),
        compiler.start(functools.partial(last_passes, case), inputs, d_out),
        compiler.start(functools.partial(inputs_of, case)),
    )


def time_passes(case, programs):
    one, both, exact, make = (program.result() for program in programs)
    inputs, ids, d_out = make()
    # Only the last queries get a cotangent, so the reference needs no others.
    _, d_query, *of_keys = both(inputs, ids, d_out.at[:, :-CHECKED].set(0))
    got = one(inputs, ids)[:, -CHECKED:], d_query[:, -CHECKED:], *of_keys
    errors = " ".join(f"{x:.2%}" for x in check(got, exact(inputs, d_out)))
    times = milliseconds(one, inputs, ids), milliseconds(both, inputs, ids, d_out)
    size = temporary_gigabytes(both)
    report(f"{case}", "{:7.2f} ms {:7.2f} ms, {:.2f} GB, ".format(*times, size) + errors)
    if case in (*CASES[:3], CASES[4]):
        report_kernels(both, inputs, ids, d_out)


def main():
    with Compiler() as compiler:
        programs = {case: compile_passes(compiler, case) for case in CASES}
    announce("causal_attention: forward, both passes, temporaries, errors of out, dQ, dK and dV")
    for case, futures in programs.items():
        time_passes(case, futures)


if __name__ == "__main__":
    main()
