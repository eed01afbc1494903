"""DeepSeek-V4's layer at V4-Flash's sizes and 16,384 tokens, with and without saving one output."""

import concurrent.futures
import functools
import multiprocessing

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.common.measuring import (
    Compiler,
    announce,
    check,
    milliseconds,
    normal,
    report,
    report_kernels,
)
from benchmarks.common.published_layer import COMPILER_OPTIONS, both_passes
from jaxdsa.nnx import CompressedSparseAttention, CompressedSparseAttentionConfig

TOKENS, CHECKED_TOKENS, HIDDEN = 16_384, 1024, 4096
KINDS = {"window": 0, "ratio 4": 2, "ratio 128": 3}


def new_layer(number, saves, dtype=jnp.bfloat16, **options):
    config = CompressedSparseAttentionConfig.v4_flash(number)
    options |= {"dtype": dtype, "param_dtype": jnp.bfloat16, "save_one_output": saves}
    return nnx.eval_shape(lambda: CompressedSparseAttention(config, rngs=nnx.Rngs(0), **options))


def random_weights(shapes, *depth):
    """Made on the host, so that nothing but the weights counts towards the device's peak."""

    def weight(shape):
        values = np.resize(
            np.random.default_rng(0).standard_normal(1_000_003, np.float32), shape.shape
        )
        values = values * len(values) ** -0.5 if values.ndim == 2 else 1 + values / 10
        return jnp.asarray(np.broadcast_to(values.astype(shape.dtype), (*depth, *shape.shape)))

    return jax.tree.map(weight, shapes)


def stack_gradients(layers, x):
    def block(x, layer):
        y, aux = layer(x)
        return x + y, aux.indexer_loss.mean()

    def objective(layers, x):
        y, losses = jax.lax.scan(block, x, layers)
        return jnp.square(y.astype(jnp.float32)).mean() + losses.sum()

    return jax.value_and_grad(objective, (0, 1))(layers, x)


def peak_gibibytes(depth, saves):
    layers = random_weights(new_layer(KINDS["ratio 4"], saves), depth)
    x = normal(0, (1, TOKENS, HIDDEN))
    run = jax.jit(stack_gradients).lower(layers, x).compile(COMPILER_OPTIONS)
    if not np.isfinite(run(layers, x)[0]):
        raise SystemExit("The objective is not finite.")
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30


def report_peaks():
    """A peak never falls, so each run has a process of its own."""
    context, peaks = multiprocessing.get_context("spawn"), {}
    for saves in True, False:
        for depth in 4, 8:
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                peaks[saves, depth] = pool.submit(peak_gibibytes, depth, saves).result()
    announce("a stack of V4-Flash layers")
    for saves in True, False:
        few, many = peaks[saves, 4], peaks[saves, 8]
        report(
            f"peak, saving {saves}: 4 layers, 8, each",
            f"{few:8.2f} {many:8.2f} {(many - few) / 4:8.3f} GiB",
        )


def relative_errors(got, want):
    def error(ours, theirs):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)

    *d_layer, d_x = map(error, jax.tree.leaves(got), jax.tree.leaves(want))
    return f"input {d_x:.2e}, worst parameter {max(d_layer):.2e}"


def report_times():
    layers = {
        (kind, saves): new_layer(number, saves)
        for kind, number in KINDS.items()
        for saves in (True, False)
    }
    exact = new_layer(KINDS["ratio 4"], False, jnp.float32, implementation="xla")

    def compiled(layer, tokens):
        x = jax.ShapeDtypeStruct((1, tokens, HIDDEN), jnp.bfloat16)
        return compiler.start(both_passes, layer, x, x, options=COMPILER_OPTIONS)

    with Compiler() as compiler:
        programs = {key: compiled(layer, TOKENS) for key, layer in layers.items()}
        short = {
            saves: compiled(layers["ratio 4", saves], CHECKED_TOKENS) for saves in (True, False)
        }
        with jax.default_matmul_precision("highest"):
            in_float32 = compiled(exact, CHECKED_TOKENS)

    announce("a V4-Flash layer")
    # So few tokens select every row that they see, whatever the rounding of the scores.
    tokens = [normal(seed, (1, TOKENS, HIDDEN)) for seed in range(2)]
    first = [x[:, :CHECKED_TOKENS] for x in tokens]
    _, want = in_float32.result()(random_weights(exact), *first)
    for saves, program in short.items():
        _, got = program.result()(random_weights(layers["ratio 4", saves]), *first)
        report(f"gradients against float32, saving {saves}", relative_errors(got, want))

    for kind in KINDS:
        on, off = (
            functools.partial(
                programs[kind, saves].result(), random_weights(layers[kind, saves]), *tokens
            )
            for saves in (True, False)
        )
        check(*((y, d_x) for y, (_, d_x) in (on(), off())))
        # In turns, so that a drifting clock favours neither.
        times = np.median(
            [[milliseconds(run, samples=1) for run in (on, off)] for _ in range(3)], axis=0
        )
        report(f"{kind}: both passes, saving on, off", "{:8.2f} ms {:8.2f} ms".format(*times))
        report_kernels(on.func, *on.args)


if __name__ == "__main__":
    report_peaks()
    report_times()
