"""One V3.2 or GLM-5 layer, forward and backward, in its sparse, dense and warm-up stages."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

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
from benchmarks.common.published_layer import (
    COMPILER_OPTIONS,
    CONFIG,
    TWO_RUNS_TOLERANCE,
    both_passes,
    new_layer,
)
from jaxdsa.nnx import DeepSeekSparseAttentionConfig


class Case(NamedTuple):
    tokens: int = 32_768
    documents: int = 1
    stages: tuple[str, ...] = "sparse", "dense"
    config: Any = CONFIG


CASES = {
    "8,192 tokens": Case(8192),
    "16,384 tokens": Case(16_384),
    "32,768 tokens": Case(stages=("sparse", "dense", "warmup")),
    "65,536 tokens": Case(65_536),
    "32 documents of 1,024": Case(documents=32),
    "GLM-5": Case(config=DeepSeekSparseAttentionConfig.glm_5()),
}


def arguments_of(case):
    weights = jax.tree.leaves(jax.jit(new_layer, static_argnums=0)(case.config))
    x, d_y = (normal(seed, (1, case.tokens, case.config.hidden_size)) for seed in range(2))
    return weights, x, d_y, jnp.arange(case.tokens)[None] // (case.tokens // case.documents) + 1


def compile_stage(compiler, stage, case):
    structure = jax.tree.structure(jax.eval_shape(lambda: new_layer(case.config, stage=stage)))

    def run(weights, x, d_y, ids):
        return both_passes(jax.tree.unflatten(structure, weights), x, d_y, segment_ids=ids)

    shapes = jax.eval_shape(lambda: arguments_of(case))
    return compiler.start(run, *shapes, options=COMPILER_OPTIONS)


def of_first_tokens(run, weights, x, d_y, ids):
    """Their output and gradients. They select all that they see, so all stages must agree."""
    first = CONFIG.index_topk
    (y, _), (d_layer, d_x) = run(weights, x, d_y.at[:, first:].set(0), ids)
    d_layer.indexer = None
    return y[:, :first], d_x[:, :first], jax.tree.leaves(d_layer)


def main(cases=CASES):
    with Compiler() as compiler:
        shared = {(x._replace(documents=1), stage) for x in cases.values() for stage in x.stages}
        programs = {(case, stage): compile_stage(compiler, stage, case) for case, stage in shared}
    announce("a DeepSeek-V3.2 layer, both passes")
    for name, case in cases.items():
        arguments = arguments_of(case)
        runs = {
            stage: programs[case._replace(documents=1), stage].result() for stage in case.stages
        }
        want = of_first_tokens(runs["sparse"], *arguments)
        for stage, run in runs.items():
            compared = slice(2 if stage == "warmup" else 3)  # It holds the weights still.
            got = of_first_tokens(run, *arguments)
            error = max(check(got[compared], want[compared], TWO_RUNS_TOLERANCE))
            time, size = milliseconds(run, *arguments, samples=9), temporary_gigabytes(run)
            report(f"{name}, {stage}", f"{time:8.1f} ms, {size:.1f} GB, {error:.2%} apart")
            if case.tokens == Case().tokens:
                report_kernels(run, *arguments)


if __name__ == "__main__":
    main()
