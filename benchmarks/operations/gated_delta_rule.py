"""`gated_delta_rule`: 32,768 tokens, 32 heads of 128, with the L2 norm."""

import functools

import jax
import jax.numpy as jnp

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
from jaxdsa import reference

TOKENS, HEADS, WIDTH, CHECKED_TOKENS = 32_768, 32, 128, 4096
# Tokens, heads and documents.
CASES = {
    "one document": (TOKENS, HEADS, 1),
    "8 documents": (TOKENS, HEADS, 8),
    "8 heads": (TOKENS, 8, 1),
    "327,680 tokens": (10 * TOKENS, HEADS, 1),
}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def delta_inputs(kind, tokens, heads, documents):
    """The five inputs, the segment ids and the output's gradient."""
    query, key, value, d_out = (normal(seed, (1, tokens, heads, WIDTH)) for seed in range(4))
    gates = normal(4, value.shape[: 3 + (kind == "KDA")], jnp.float32)
    beta = jax.nn.sigmoid(normal(5, value.shape[:3], jnp.float32))
    ids = jnp.arange(tokens)[None] // (tokens // documents) + 1
    return (query, key, value, jax.nn.log_sigmoid(gates) / 16, beta), ids, d_out


def forward(inputs, ids, d_out, module=jaxdsa, **options):
    *tokens, log_decay, beta = inputs
    return module.gated_delta_rule(
        *tokens, log_decay=log_decay, beta=beta, normalize_qk=True, segment_ids=ids, **options
    )


def both_passes(inputs, ids, d_out, **options):
    out, pull_back = jax.vjp(lambda *inputs: forward(inputs, ids, None, **options), *inputs)
    return out, *pull_back(d_out)


def check_the_end(results, inputs, ids, d_out):
    """The last head's last tokens. These gates leave nothing of a state after half of them."""
    inputs, d_out, results = jax.tree.map(
        lambda x: x[:, -CHECKED_TOKENS:, -1:], (inputs, d_out, results)
    )
    want = reference_passes(inputs, ids[:, -CHECKED_TOKENS:], d_out)
    check(*([x[:, CHECKED_TOKENS // 2 :] for x in arrays] for arrays in (results, want)))


reference_passes = jax.jit(functools.partial(both_passes, module=reference))


def main(cases=CASES):
    def compiled(kind, sizes, function):
        shapes = delta_inputs.eval_shape(kind, *sizes)
        return compiler.start(function, *shapes)

    with Compiler() as compiler:
        programs = {
            (kind, name): [compiled(kind, sizes, f) for f in (forward, both_passes)]
            for name, sizes in cases.items()
            for kind in ("GDN", "KDA")
        }
    announce("the gated delta rule")
    for (kind, name), futures in programs.items():
        one, both = (future.result() for future in futures)
        arguments = delta_inputs(kind, *cases[name])
        check_the_end(both(*arguments), *arguments)
        one(*arguments).block_until_ready()
        times = (milliseconds(run, *arguments) for run in (one, both))
        report(
            f"{kind}, {name}: forward, both passes",
            "{:8.2f} ms {:8.2f} ms, {:.2f} GB".format(*times, temporary_gigabytes(both)),
        )
        if name == "one document":
            report_kernels(both, *arguments)
        del arguments


if __name__ == "__main__":
    main()
