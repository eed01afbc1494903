"""One V3.2 layer, forward and backward, in its sparse, dense and warm-up stages."""

import jax
import jax.numpy as jnp
from common import (
    Compiler,
    announce,
    check,
    milliseconds,
    normal,
    report,
    report_kernels,
    temporary_gigabytes,
)
from published_layer import COMPILER_OPTIONS, CONFIG, TWO_RUNS_TOLERANCE, both_passes, new_layer

LENGTHS, SPLIT_AT = (8192, 16_384, 32_768, 65_536), 32_768


def compile_stage(compiler, stage, tokens):
    layer = jax.eval_shape(lambda: new_layer(stage=stage))
    weights, structure = jax.tree.flatten(layer)
    x = jax.ShapeDtypeStruct((1, tokens, CONFIG.hidden_size), jnp.bfloat16)

    def run(weights, x, d_y):
        return both_passes(jax.tree.unflatten(structure, weights), x, d_y)

    return compiler.start(run, weights, x, x, options=COMPILER_OPTIONS)


def of_first_tokens(run, weights, x, d_y):
    """Their output and gradients. They select all that they see, so all stages must agree."""
    first = CONFIG.index_topk
    (y, _), (d_layer, d_x) = run(weights, x, d_y.at[:, first:].set(0))
    d_layer.indexer = None
    return y[:, :first], d_x[:, :first], jax.tree.leaves(d_layer)


def main(lengths=LENGTHS):
    stages = {n: ("sparse", "dense", "warmup")[: 2 + (n == SPLIT_AT)] for n in lengths}
    with Compiler() as compiler:
        programs = {
            tokens: {stage: compile_stage(compiler, stage, tokens) for stage in names}
            for tokens, names in stages.items()
        }
        weights = jax.tree.leaves(jax.jit(new_layer)())
    announce("a DeepSeek-V3.2 layer, both passes")
    for tokens, futures in programs.items():
        arguments = weights, *(normal(seed, (1, tokens, CONFIG.hidden_size)) for seed in range(2))
        want = of_first_tokens(futures["sparse"].result(), *arguments)
        for stage, future in futures.items():
            run = future.result()
            compared = slice(2 if stage == "warmup" else 3)  # It holds the weights still.
            got = of_first_tokens(run, *arguments)
            error = max(check(got[compared], want[compared], TWO_RUNS_TOLERANCE))
            time, size = milliseconds(run, *arguments), temporary_gigabytes(run)
            report(f"{tokens} tokens, {stage}", f"{time:8.1f} ms, {size:.1f} GB, {error:.2%} apart")
            if tokens == SPLIT_AT:
                report_kernels(run, *arguments)


if __name__ == "__main__":
    main()
