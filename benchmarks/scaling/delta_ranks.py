"""KDA at 131,072 tokens and 32 heads: one rank's work, on one GPU. Transfers are not timed.

Copies of the rank's own summaries stand in for those of the others. It is rank 0, which holds the
row's end, so its last tokens can be checked.
"""

from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks.common.measuring import (
    Compiler,
    announce,
    check,
    milliseconds,
    report,
    report_kernels,
)
from benchmarks.operations.gated_delta_rule import (
    HEADS,
    WIDTH,
    check_the_end,
    delta_inputs,
    forward,
)
from jaxdsa import ContextParallel
from jaxdsa._src.contracts.gated_delta_rule import DeltaInputs, DeltaOptions
from jaxdsa._src.kernels.common.delta.backend import _operands
from jaxdsa._src.kernels.sm90.delta import scan
from jaxdsa._src.kernels.sm90.delta.backend import BACKEND
from jaxdsa._src.sequence.documents import roles_of

TOKENS = 131_072
# Ranks that share the tokens, and ranks that share the heads.
SPLITS = {"one GPU": (1, 1), "CP 8": (8, 1), "CP 2, heads 4": (2, 4)}


def as_first_of(ranks, received):
    def all_gather(x, _):
        received.append((ranks - 1) * x.size * x.dtype.itemsize)
        return jnp.stack([x] * ranks)

    real = jax.lax.axis_index
    return mock.patch.multiple(
        jax.lax,
        axis_size=lambda name: ranks,
        axis_index=lambda name: jnp.int32(0) if name == "cp" else real(name),
        pcast=lambda x, *_, **__: x,
        all_gather=all_gather,
    )


def compile_split(compiler, sizes, ranks):
    """The programs, and the bytes that each pass receives."""
    inputs, ids, d_out = delta_inputs.eval_shape(*sizes)
    cp, received = ContextParallel("cp") if ranks > 1 else None, []
    first = jax.jit(lambda inputs, ids: jax.vjp(lambda x: forward(x, ids, None, cp=cp), inputs))
    with as_first_of(ranks, received):
        programs = (
            compiler.start(first, inputs, ids),
            # Without the copies of the inputs that `first` returns.
            compiler.start(lambda inputs, ids: first(inputs, ids)[0], inputs, ids),
            compiler.start(lambda f, d: f(d)[0], first.eval_shape(inputs, ids)[1], d_out),
        )
    return programs, (received[0], received[-1]) if received else (0, 0)


def time_split(name, sizes, programs, received):
    first, out_alone, second = (program.result() for program in programs)
    inputs, ids, d_out = delta_inputs(*sizes)
    out, pull_back = out_alone(inputs, ids), first(inputs, ids)[1]
    check_the_end((out, *second(pull_back, d_out)), inputs, ids, d_out)
    passes = {"forward": (out_alone, inputs, ids), "backward": (second, pull_back, d_out)}
    for (label, call), size in zip(passes.items(), received, strict=True):
        report(f"{name}, {label}", f"{milliseconds(*call):8.2f} ms, receives {size / 1e6:.1f} MB")
        report_kernels(*call)


def summary_calls(tokens=TOKENS // 16, heads=HEADS):
    """Of the two pieces that one of eight ranks holds."""
    arrays = jax.tree.map(lambda x: jnp.concatenate([x, x]), delta_inputs("KDA", tokens, heads, 1))
    query, key, value, log_decay, beta = arrays[0]
    # Weak gates and writes, or nothing of M would be left to check.
    gates = log_decay / 1024, beta / 64
    inputs = DeltaInputs(query, key, value, *gates, None, None, roles_of(arrays[1]))
    prepared = BACKEND.prepare(inputs, options=DeltaOptions(WIDTH**-0.5, True, None))
    operands, padding = jax.jit(_operands)(inputs, prepared)
    start = jnp.broadcast_to(jnp.eye(2 * WIDTH, WIDTH, -WIDTH), (2, heads, 2 * WIDTH, WIDTH))
    summarize = jax.jit(scan.scan_summary)
    calls = {
        "h and M in one kernel": (operands, padding, start),
        "h alone": (operands, padding, start[:, :, :WIDTH]),
        "M alone": (operands._replace(value=0 * operands.value), padding, start[:, :, WIDTH:]),
    }
    both, *apart = (summarize(*call) for call in calls.values())
    check(apart, jnp.split(both, 2, axis=2))
    return {name: (summarize, *call) for name, call in calls.items()}


def main():
    with Compiler() as compiler:
        cases = []
        for name, (ranks, head_ranks) in SPLITS.items():
            sizes = "KDA", TOKENS // ranks, HEADS // head_ranks, 1
            cases.append((name, sizes, *compile_split(compiler, sizes, ranks)))
    summaries = summary_calls()
    announce("the delta rule on one rank of several")
    for case in cases:
        time_split(*case)
    for name, call in summaries.items():
        report(name, f"{milliseconds(*call):8.2f} ms")


if __name__ == "__main__":
    main()
