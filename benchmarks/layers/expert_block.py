"""Both passes of Qwen3.5-35B's block of experts, on the kernels and on the XLA path."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.common.measuring import (
    Compiler,
    announce,
    milliseconds,
    normal,
    relative_error,
    report,
    report_kernels,
    temporary_gigabytes,
    wait_for_the_gpu,
)
from benchmarks.common.published_layer import COMPILER_OPTIONS, TWO_RUNS_TOLERANCE
from benchmarks.common.published_models import fresh_model

TOKENS = 32_768


def expert_passes(stacked, x, d_y):
    def forward(stacked, x):
        block = jax.tree.map(lambda x: x[0], stacked)
        return block(x, jnp.ones(x.shape[:2], jnp.int32), None, None)[0]

    y, pull_back = jax.vjp(forward, stacked, x)
    return y, *pull_back(d_y)


def main():
    def inputs():
        with jax.default_prng_impl("rbg"):
            model = fresh_model("qwen3.5-35b", {"num_hidden_layers": 1, "vocab_size": 8})
        return model.stacks[0].blocks[0].mlp, *(normal(n, (1, TOKENS, 2048)) for n in range(2))

    def passes(implementation, block, x, d_y):
        block.implementation = implementation
        return jax.tree.leaves(expert_passes(block, x, d_y))

    shapes, compiler, started = jax.eval_shape(inputs), Compiler(), {}
    for name in "xla", "mosaic_gpu":
        run = functools.partial(passes, name)
        started[name] = compiler.start(run, *shapes, options=COMPILER_OPTIONS)
    draw = jax.jit(inputs).lower().compile()
    programs = {name: future.result() for name, future in started.items()}
    results = programs["xla"].out_info
    errors = jax.jit(functools.partial(jax.tree.map, relative_error)).lower(results, results)
    errors = errors.compile()

    wait_for_the_gpu()
    announce("a block of experts, both passes")
    arguments = draw()
    want = programs["xla"](*arguments)
    for name, program in programs.items():
        found = [float(x) for x in errors(program(*arguments), want)]
        if not all(error < TWO_RUNS_TOLERANCE for error in found):
            raise SystemExit(f"Wrong result from {name}: the relative errors are {found}.")
        elapsed, size = milliseconds(program, *arguments), temporary_gigabytes(program)
        report(f"Qwen3.5-35B's experts, {name}", f"{elapsed:8.1f} ms, {size:.1f} GB")
    report_kernels(programs["mosaic_gpu"], *arguments)


if __name__ == "__main__":
    main()
