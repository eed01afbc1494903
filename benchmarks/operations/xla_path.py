"""Each operation on the XLA path, on the first shape of its own benchmark. The kernels check it."""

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
    random_indices,
    report,
    temporary_gigabytes,
)
from benchmarks.operations import causal_attention, gated_delta_rule, indexer, sparse_mla

TOKENS = indexer.TOKENS


def sparse_inputs():
    query, kv, d_out = sparse_mla.inputs_of(sparse_mla.HEADLINE)
    return query, kv, jnp.asarray(random_indices([TOKENS] * query.shape[1], indexer.TOPK)), d_out


def selection(*inputs, **options):
    """The mean row, since a near tie may fall either way."""
    return jaxdsa.indexer_topk(*inputs, topk=indexer.TOPK, **options).mean(axis=-1)


def sparse_loss_inputs():
    inputs = indexer.index_inputs(TOKENS)
    teacher = normal(3, (1, TOKENS, 128, 576)), normal(4, (1, TOKENS, 576))
    indices = jaxdsa.indexer_topk(*inputs, topk=indexer.TOPK)
    return inputs, *teacher, indices, jnp.zeros((1, TOKENS, 128)), jnp.ones((1, TOKENS))


def dense_loss_inputs():
    teacher = (normal(seed, (1, TOKENS, 128, 192)) for seed in (3, 4))
    per_token = jnp.zeros((1, TOKENS, 128)), jnp.ones((1, TOKENS))
    return indexer.index_inputs(TOKENS), *teacher, None, *per_token


CASES = {
    "sparse_mla, both passes": (sparse_mla.both_passes, sparse_inputs),
    "causal_attention, both passes": (
        functools.partial(causal_attention.both_passes, causal_attention.Case()),
        functools.partial(causal_attention.inputs_of, causal_attention.Case()),
    ),
    "indexer_topk": (selection, functools.partial(indexer.index_inputs, TOKENS)),
    **{
        f"{kind} loss, both passes": (functools.partial(indexer.both_passes, jaxdsa), inputs)
        for kind, inputs in (("sparse", sparse_loss_inputs), ("dense", dense_loss_inputs))
    },
    **{
        f"{kind}, both passes": (
            gated_delta_rule.both_passes,
            functools.partial(
                gated_delta_rule.delta_inputs, kind, *gated_delta_rule.CASES["one document"]
            ),
        )
        for kind in ("GDN", "KDA")
    },
}


def main():
    def compiled(function, inputs):
        shapes = jax.eval_shape(inputs)
        paths = (functools.partial(function, implementation=x) for x in ("xla", "mosaic_gpu"))
        return [compiler.start(path, *shapes) for path in paths]

    with Compiler() as compiler:
        programs = {name: compiled(*case) for name, case in CASES.items()}
    announce("the XLA path, its temporaries, and the kernels")
    for name, futures in programs.items():
        (xla, kernels), arguments = (future.result() for future in futures), CASES[name][1]()
        check(xla(*arguments), kernels(*arguments), 2e-2)
        slow, fast = milliseconds(xla, *arguments, samples=1), milliseconds(kernels, *arguments)
        report(name, f"{slow:8.1f} ms, {temporary_gigabytes(xla):.2f} GB; {fast:.2f} ms")
        del arguments


if __name__ == "__main__":
    main()
