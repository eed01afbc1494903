"""V4-Flash's work around its layers: one hyper-connection, and the norm and rotation of queries."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.common.measuring import (
    Compiler,
    announce,
    check,
    kernel_times,
    kind_of_kernel,
    milliseconds,
    report,
    report_kernels,
    wait_for_the_gpu,
)
from benchmarks.common.published_layer import COMPILER_OPTIONS
from jaxdsa._src.layers.common.parts import Parts
from jaxdsa._src.layers.common.streams import StreamsConfig, read_residual
from jaxdsa._src.ops.elementwise.core import elementwise_backend, unit_queries

TOKENS = 32_768
CONFIG = StreamsConfig(
    hidden_size=4096, hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6, rms_norm_eps=1e-6
)
# How many arrays of the input's size a kernel reads and writes. A layer's output is a quarter.
TRIPS = {
    "elementwise_stream_products": 1,
    "elementwise_stream_gradient": 3.25,
    "elementwise_mix": 2.25,
    "elementwise_mix_backward": 3.5,
    "elementwise_queries": 2,
    "elementwise_queries_backward": 3,
}


def connection(implementation, streams):
    """Its weights are frozen, and the layer between reading and writing does nothing."""
    module = CONFIG.new(Parts(jnp.bfloat16, jnp.float32, nnx.Rngs(0), {}, CONFIG.rms_norm_eps))
    x, write = read_residual(module, streams, None, implementation)
    return write(x)


def queries(implementation, x):
    angles = jnp.arange(TOKENS * 32.0).reshape(1, TOKENS, 32)
    return unit_queries(elementwise_backend(x.dtype, implementation), x, angles, 1e-6)


CASES = {"a hyper-connection": (connection, (4, 4096)), "queries": (queries, (64, 512))}


def both_passes(function, implementation, x, d_out):
    out, pull_back = jax.vjp(functools.partial(function, implementation), x)
    return out, *pull_back(d_out)


def draw(shape):
    keys = (jax.random.key(seed, impl="rbg") for seed in range(2))
    return [jax.random.normal(key, (1, TOKENS, *shape), jnp.bfloat16) for key in keys]


def main():
    programs = {}
    with Compiler() as compiler:
        for name, (function, shape) in CASES.items():
            inputs = functools.partial(draw, shape)
            programs[name] = [compiler.start(inputs)]
            for implementation in "mosaic_gpu", "xla":
                run = functools.partial(both_passes, function, implementation)
                started = compiler.start(run, *jax.eval_shape(inputs), options=COMPILER_OPTIONS)
                programs[name].append(started)
    wait_for_the_gpu()
    announce("around V4-Flash's layers, both passes")
    for name, started in programs.items():
        inputs, *runs = (program.result() for program in started)
        arrays = inputs()
        check(*(run(*arrays) for run in runs))
        times = (milliseconds(run, *arrays) for run in runs)
        report(f"{name}: kernels, XLA path", "{:8.2f} ms {:8.2f} ms".format(*times))
        report_kernels(runs[0], *arrays)
        for kernel, duration in kernel_times(runs[0], *arrays):
            if (kind := kind_of_kernel(kernel)) in TRIPS:
                report(f"  {kind}", f"{TRIPS[kind] * arrays[0].nbytes / duration / 1e9:8.1f} TB/s")


if __name__ == "__main__":
    main()
