"""The portable kernels beside Hopper's and the XLA path. Whichever comes last checks the others.

python -m benchmarks.operations.families [--xla] [--whole-memory] [--compile-only] [ROW...]

Without `--xla`, only the grouped and decoding rows run the XLA path, unless there is no Hopper.
Each row compiles in a process of its own. Once all have, they take the GPU in turns.
The portable kernels get 99 KB of shared memory, or what `JAXDSA_SHARED_MEMORY_KB` says.
A decoding step is so short that the host may set its pace, so the sum of its kernels is given too.
"""

import argparse
import functools
import multiprocessing
import os
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdsa
from benchmarks.common.measuring import kernel_times, milliseconds, normal, relative_error, report
from benchmarks.common.published_layer import COMPILER_OPTIONS, TWO_RUNS_TOLERANCE
from benchmarks.common.published_models import fresh_model
from benchmarks.layers.expert_block import expert_passes
from benchmarks.operations import (
    causal_attention,
    gated_delta_rule,
    indexer,
    sparse_attention,
    sparse_mla,
)
from jaxdsa._src.ops.causal_attention.core import dense_options
from jaxdsa._src.ops.implementation import families_here
from jaxdsa._src.ops.sparse_attention.core import sparse_attention_options
from jaxdsa._src.sequence.selection import Selection

TOKENS, GROUPED_TOKENS, STEPS = 32_768, 65_536, 32


class Row(NamedTuple):
    function: Callable  # Of the inputs, and `implementation=`.
    inputs: Callable
    with_xla: bool = False
    steps: int = 1
    updates_first_input: bool = False  # It then gives that input anew, before its results.


def dense(case):
    passes, inputs = causal_attention.both_passes, causal_attention.inputs_of
    return Row(functools.partial(passes, case), functools.partial(inputs, case))


def delta_rule(kind):
    sizes = gated_delta_rule.CASES["one document"]
    inputs = functools.partial(gated_delta_rule.delta_inputs, kind, *sizes)
    return Row(gated_delta_rule.both_passes, inputs)


def selection(*inputs, **options):
    """The mean row, since a near tie may fall either way."""
    return jaxdsa.indexer_topk(*inputs, topk=indexer.TOPK, **options).mean(axis=-1)


def sparse_mla_inputs():
    """Each query's keys are distinct and shuffled."""
    query, kv, d_out = sparse_mla.inputs_of(sparse_mla.HEADLINE)
    order = jnp.argsort(normal(3, (1, query.shape[1], kv.shape[1]), jnp.float32))
    return query, kv, order[..., : indexer.TOPK], d_out


def sparse_loss_inputs():
    lists = sparse_attention.uniform_lists(sparse_attention.Shape(1, 1, 0, 1), TOKENS)[:, :, 0]
    teacher = normal(3, (1, TOKENS, 128, 576)), normal(4, (1, TOKENS, 576))
    per_token = jnp.zeros((1, TOKENS, 128)), jnp.ones((1, TOKENS))
    return indexer.index_inputs(TOKENS), *teacher, lists, *per_token


def grouped(shape):
    def both_passes(inputs, indices, d_out, **options):
        options |= {"indices": indices, "block_size": shape.block}
        out, pull_back = jax.vjp(functools.partial(jaxdsa.sparse_attention, **options), *inputs)
        return out, *pull_back(d_out)

    def inputs():
        arrays, _, d_out = causal_attention.inputs_of(
            sparse_attention.dense_case(shape, GROUPED_TOKENS)
        )
        return arrays, sparse_attention.uniform_lists(shape, GROUPED_TOKENS), d_out

    return Row(both_passes, inputs, with_xla=True)


def new_model(name, changes=None, implementation=None):
    model = fresh_model(name, changes, implementation=implementation)
    model.source = None
    return model


def with_weights(new, weights, implementation):
    """The implementation is part of a module's structure, so modules are passed as their leaves."""
    return jax.tree.structure(jax.eval_shape(lambda: new(implementation))).unflatten(weights)


def experts():
    def new(implementation=None):
        model = new_model("qwen3.5-35b", {"num_hidden_layers": 1, "vocab_size": 8}, implementation)
        return model.stacks[0].blocks[0].mlp

    def both_passes(weights, x, d_y, implementation):
        return jax.tree.leaves(expert_passes(with_weights(new, weights, implementation), x, d_y))

    def inputs():
        return jax.tree.leaves(new()), normal(0, (1, TOKENS, 2048)), normal(1, (1, TOKENS, 2048))

    return Row(both_passes, inputs)


def training_step():
    """`qwen3-1.7b` on 8 rows of 2,048, with every block recomputed."""

    optimizer = optax.adamw(1e-5)

    def new(implementation=None):
        model = new_model("qwen3-1.7b", None, implementation)
        model.remat = True
        return model

    def step(held, tokens, implementation):
        weights, state = held
        model = with_weights(new, weights, implementation)
        loss, gradients = jax.value_and_grad(lambda x: -x.log_probs(tokens)[0].mean())(model)
        updates, state = optimizer.update(jax.tree.leaves(gradients), state, weights)
        return (jax.tree.map(jnp.add, weights, updates), state), (loss, optax.tree.norm(gradients))

    def inputs():
        weights = jax.tree.leaves(new())
        tokens = jax.random.randint(jax.random.key(0), (8, 2048), 0, 100_000)
        return (weights, optimizer.init(weights)), tokens

    return Row(step, inputs, updates_first_input=True)


def decoding(step, query_shape, held):
    """`step(query, held, implementation)` gives what is held next, and its result."""

    def steps(queries, held, implementation):
        return jax.lax.scan(lambda held, x: step(x, held, implementation), held, queries)[1]

    return Row(steps, lambda: (normal(0, (STEPS, *query_shape)), held()), True, STEPS)


def dense_step(query, held, implementation):
    backend = dense_options(query.dtype, 128, 128, 0.1, implementation, False).backend
    stop, sinks = jnp.full((len(query), 1), 4096), jnp.full(query.shape[::2], -jnp.inf)
    return held, backend.forward(query, *held, (0 * stop, stop), sinks, scale=0.1)[0]


def sparse_step(query, held, implementation):
    options = {"scale": 0.04, "value_dim": 512, "implementation": implementation}
    kv, indices = held
    query, indices = jax.lax.optimization_barrier((query, indices))  # As if they were new too.
    return held, jaxdsa.sparse_mla(query, kv, indices, **options)


def sparse_steps(batch):
    def cache():
        return normal(1, (batch, 131_072, 576)), random_rows(batch, 1)

    return decoding(sparse_step, (batch, 1, 128, 576), cache)


def grouped_step(query, held, implementation):
    backend = sparse_attention_options(query.dtype, 128, 128, 8, 0.1, implementation, False).backend
    (key, value, indices), sinks = held, jnp.full(query.shape[::2], -jnp.inf)
    query, indices = jax.lax.optimization_barrier((query, indices))
    return held, backend.forward(query, key, value, Selection(indices), sinks, scale=0.1)[0]


def grouped_steps(batch):
    def cache():
        key, value = (normal(seed, (batch, 131_072, 4, 128)) for seed in (1, 2))
        return key, value, random_rows(batch, 1, 4)

    return decoding(grouped_step, (batch, 1, 32, 128), cache)


def random_rows(*lists):
    return jax.random.randint(jax.random.key(0), (*lists, indexer.TOPK), 0, 131_072)


def selection_step(query, held, implementation):
    last, weights = jnp.full(len(query), 131_071), query[..., 0].astype(jnp.float32)
    options = {"topk": indexer.TOPK, "first_query": last, "implementation": implementation}
    return held, jaxdsa.indexer_topk(query, held, weights, **options).mean(axis=-1)


def delta_step(x, state, implementation):
    gate = jax.nn.sigmoid(x[..., 0].astype(jnp.float32))
    options = {"normalize_qk": True, "return_final_state": True, "implementation": implementation}
    out, state = jaxdsa.gated_delta_rule(
        x, x, x, log_decay=-gate / 16, beta=gate, initial_state=state, **options
    )
    return state, out


ROWS = {
    "dense": dense(causal_attention.Case()),
    "dense_256": dense(causal_attention.Case((16, 2, 256, 256))),
    "gdn": delta_rule("GDN"),
    "kda": delta_rule("KDA"),
    "sparse_mla": Row(sparse_mla.both_passes, sparse_mla_inputs),
    "topk": Row(selection, functools.partial(indexer.index_inputs, TOKENS)),
    "sparse_loss": Row(functools.partial(indexer.both_passes, jaxdsa), sparse_loss_inputs),
    "experts": experts(),
    **{f"grouped_{name}": grouped(shape) for name, shape in sparse_attention.SHAPES.items()},
    "dense_step": decoding(
        dense_step, (32, 1, 16, 128), lambda: [normal(n, (32, 4096, 8, 128)) for n in (1, 2)]
    ),
    "sparse_step_1": sparse_steps(1),
    "sparse_step_8": sparse_steps(8),
    "grouped_step_1": grouped_steps(1),
    "grouped_step_8": grouped_steps(8),
    "topk_step": decoding(selection_step, (8, 1, 64, 128), lambda: normal(1, (8, 131_072, 128))),
    "delta_step": decoding(
        delta_step, (128, 1, 32, 128), lambda: normal(1, (128, 32, 128, 128), jnp.float32)
    ),
    "training_step": training_step(),
}


def lowered(row, options):
    """The program that makes the inputs, and one for each implementation."""
    names = {"portable": "portable"}
    if (best := families_here()[0].name) != "portable":
        names[best] = "mosaic_gpu"
    if options.xla or row.with_xla or len(names) == 1:
        names["xla"] = "xla"
    make, donated = jax.jit(row.inputs).trace(), (0,) if row.updates_first_input else ()

    def lower(implementation):
        function = functools.partial(row.function, implementation=implementation)
        traced = jax.jit(function, donate_argnums=donated).trace(*make.out_info)
        return traced.lower(lowering_platforms=("cuda",))

    programs = {name: lower(implementation) for name, implementation in names.items()}
    if options.whole_memory and not (row.with_xla or row.updates_first_input):
        jax.clear_caches()  # The kernels' traces hold their tiles.
        with mock.patch.dict(os.environ, JAXDSA_SHARED_MEMORY_KB=""):
            programs["whole memory"] = lower("portable")
    return make.lower(lowering_platforms=("cuda",)), programs


def compiled(row, options):
    make, programs = lowered(row, options)
    results = programs["portable"].out_info
    results = results[1] if row.updates_first_input else results
    compare = jax.jit(functools.partial(jax.tree.map, relative_error))
    make, programs = jax.tree.map(lambda x: x.compile(COMPILER_OPTIONS), (make, programs))
    return make, programs, compare.lower(results, results).compile()


def results_and_time(row, program, inputs, samples):
    def run():
        nonlocal inputs
        if not row.updates_first_input:
            return program(*inputs)
        updated, results = program(*inputs)
        inputs = updated, *inputs[1:]
        return results

    return jax.block_until_ready(run()), milliseconds(run, samples=samples) / row.steps


def measure(name, make, programs, compare):
    order = [x for x in ("portable", "whole memory", "hopper", "xla") if x in programs]
    row, found = ROWS[name], {}
    for x in order:
        samples = 1 if x == "xla" and row.steps == 1 else 3
        found[x] = results_and_time(row, programs[x], make(), samples)
    errors = [compare(results, found[order[-1]][0]) for results, _ in found.values()]
    error = np.max(jax.device_get(jax.tree.leaves(errors)))
    times = "".join(f"{x} {time:8.3f} ms   " for x, (_, time) in found.items())
    report(name, f"{times}error {error:.1e}")
    if not error < TWO_RUNS_TOLERANCE:
        raise SystemExit(f"{name} is wrong.")
    if row.steps > 1:
        inputs = jax.block_until_ready(make())
        sums = {x: sum(time for _, time in kernel_times(programs[x], *inputs)) for x in order}
        report("  kernels alone", "".join(f"{x} {sums[x] / row.steps:8.3f} ms   " for x in order))


def run_row(name, options, has_compiled, has_turn):
    try:
        programs = compiled(ROWS[name], options)
    finally:
        has_compiled.set()
    if has_turn is not None:
        has_turn.wait()
        measure(name, *programs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--xla", action="store_true", help="run the XLA path in every row")
    parser.add_argument(
        "--whole-memory",
        action="store_true",
        help="in the rows up to `experts`, also give the portable kernels all of the shared memory",
    )
    parser.add_argument("--compile-only", action="store_true", help="fill JAX's compilation cache")
    options, context, started = parser.parse_args(), multiprocessing.get_context("spawn"), []
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", ".85")
    os.environ.setdefault("JAXDSA_SHARED_MEMORY_KB", "99")
    for name in options.rows or ROWS:
        has_compiled, has_turn = context.Event(), context.Event()
        arguments = name, options, has_compiled, None if options.compile_only else has_turn
        started.append((context.Process(target=run_row, args=arguments), has_compiled, has_turn))
        started[-1][0].start()
    for process, has_compiled, _ in started:
        while process.is_alive() and not has_compiled.wait(1):
            pass
    for process, _, has_turn in started:
        has_turn.set()
        process.join()
    if any(process.exitcode for process, _, _ in started):
        raise SystemExit("A row failed.")


if __name__ == "__main__":
    main()
