"""KDA at 131,072 tokens and 32 heads: one rank's work, on one GPU. Transfers are not timed.

Copies of the rank's own summaries stand in for those of the others. It is rank 0, which holds the
row's end, so its last tokens can be checked.
"""

from unittest import mock

import jax
import jax.numpy as jnp
from common import announce, check, milliseconds, report, report_kernels
from delta_rule import HEADS, WIDTH, check_the_end, delta_inputs, forward

from jaxdsa import ContextParallel
from jaxdsa._src.kernels import delta_rule as kernels
from jaxdsa._src.kernels.delta import scan
from jaxdsa._src.sequence.recurrence import DeltaInputs, DeltaOptions, roles_of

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


def time_split(name, ranks, head_ranks, tokens=TOKENS, heads=HEADS):
    inputs, ids, d_out = delta_inputs("KDA", tokens // ranks, heads // head_ranks, 1)
    cp, received = ContextParallel("cp") if ranks > 1 else None, []
    first = jax.jit(lambda inputs, ids: jax.vjp(lambda x: forward(x, ids, None, cp=cp), inputs))
    second = jax.jit(lambda pull_back, d_out: pull_back(d_out)[0])
    with as_first_of(ranks, received):
        out, pull_back = first(inputs, ids)
        check_the_end((out, *second(pull_back, d_out)), inputs, ids, d_out)

    # Without the copies of the inputs that `first` returns.
    out_alone = jax.jit(lambda inputs, ids: first(inputs, ids)[0])
    with as_first_of(ranks, []):
        out_alone(inputs, ids)
    passes = {"forward": (out_alone, inputs, ids), "backward": (second, pull_back, d_out)}
    sizes = (received[0], received[-1]) if received else (0, 0)
    for (label, call), size in zip(passes.items(), sizes, strict=True):
        report(f"{name}, {label}", f"{milliseconds(*call):8.2f} ms, receives {size / 1e6:.1f} MB")
        report_kernels(*call)


def time_summaries(tokens=TOKENS // 16, heads=HEADS):
    """Of the two pieces that one of eight ranks holds."""
    arrays = jax.tree.map(lambda x: jnp.concatenate([x, x]), delta_inputs("KDA", tokens, heads, 1))
    query, key, value, log_decay, beta = arrays[0]
    # Weak gates and writes, or nothing of M would be left to check.
    gates = log_decay / 1024, beta / 64
    inputs = DeltaInputs(query, key, value, *gates, None, None, roles_of(arrays[1]))
    prepared = kernels.prepare(inputs, options=DeltaOptions(WIDTH**-0.5, True, None))
    stream, padding = jax.jit(kernels._stream)(inputs, prepared)
    start = jnp.broadcast_to(jnp.eye(2 * WIDTH, WIDTH, -WIDTH), (2, heads, 2 * WIDTH, WIDTH))
    summarize = jax.jit(scan.scan_summary)
    calls = {
        "h and M in one kernel": (stream, padding, start),
        "h alone": (stream, padding, start[:, :, :WIDTH]),
        "M alone": (stream._replace(value=0 * stream.value), padding, start[:, :, WIDTH:]),
    }
    both, *apart = (summarize(*call) for call in calls.values())
    check(apart, jnp.split(both, 2, axis=2))
    for name, call in calls.items():
        report(name, f"{milliseconds(summarize, *call):8.2f} ms")


if __name__ == "__main__":
    announce("the delta rule on one rank of several")
    for name, split in SPLITS.items():
        time_split(name, *split)
    time_summaries()
