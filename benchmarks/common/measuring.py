"""Inputs, checks and timing that the benchmarks share."""

import collections
import concurrent.futures
import fcntl
import functools
import os
import re
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

from jaxdsa._src.training.costs.cluster import Cluster

BF16_TOLERANCE = 1e-2
_OUR_KERNELS = re.compile(
    r"((sparse|dense|grouped|block)_attention|decoding|experts|indexer|delta|elementwise|ordered)_[a-z_]+?(_fp8)?(?=_mosaic|_*\d*$)"
)


def announce(title):
    print(f"\n{title} ({jax.devices()[0].device_kind}, JAX {jax.__version__})", flush=True)


def report(name, text):
    print(f"  {name:<52}{text}", flush=True)


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed, shape, dtype=jnp.bfloat16):
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def random_indices(visible, topk, ascending=False):
    """[1, T, topk]: for each token, distinct rows drawn uniformly from its first `visible[t]`."""
    random, indices = np.random.default_rng(0), np.full((len(visible), topk), -1, np.int32)
    for row, count in zip(indices, visible, strict=True):
        chosen = random.choice(count, min(count, topk), replace=False)
        row[: len(chosen)] = np.sort(chosen) if ascending else chosen
    return indices[None]


@jax.jit
def relative_error(ours, theirs):
    ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
    return jnp.sqrt(jnp.square(ours - theirs).sum() / jnp.square(theirs).sum())


def check(got, want, tolerance=BF16_TOLERANCE):
    """Stops the benchmark unless each array is right to bfloat16's rounding. Gives the errors."""
    errors = []
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        errors.append(float(relative_error(ours, theirs)))
        if not errors[-1] < tolerance:
            raise SystemExit(f"Wrong result: a relative error of {errors[-1]} in {ours.shape}.")
    return errors


@functools.cache
def _take_turn(path):
    file = open(path, "w")  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def wait_for_the_gpu():
    """Benchmarks that name one file in `TIMING_LOCK` compile side by side, and then take turns.

    A turn lasts until the process ends, since only then does JAX give its memory back.
    """
    if path := os.environ.get("TIMING_LOCK"):
        _take_turn(path)


def milliseconds(function, *arguments, samples=3):
    """The median of the samples. The function has already run once, to be checked.

    Short calls are timed as the peers' are: after a pause, in a burst of about 50 ms.
    """

    def seconds(calls):
        start = time.perf_counter()
        for _ in range(calls - 1):
            function(*arguments)
        jax.block_until_ready(function(*arguments))
        return (time.perf_counter() - start) / calls

    def burst():
        time.sleep(0.15)
        seconds(1)
        return seconds(calls)

    first = seconds(1)
    if (calls := min(round(0.05 / first), 15)) < 2:
        return 1e3 * statistics.median([first, *(seconds(1) for _ in range(samples - 1))])
    return 1e3 * statistics.median(burst() for _ in range(samples))


class Compiler(concurrent.futures.ThreadPoolExecutor):
    """Compiles programs side by side, which is most of a benchmark's time."""

    def start(self, function, *arguments, options=None):
        return self.submit(jax.jit(function).lower(*arguments).compile, options)


def absent_h100s(count):
    """A mesh to compile for, with the one axis "cp"."""
    return jax.sharding.Mesh(Cluster(count).devices(), ("cp",))


def temporary_gigabytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes / 1e9


def kernel_times(function, *arguments):
    """One run's kernels, with their milliseconds."""

    def run():
        return function(*arguments)

    run.trace = run.lower = run  # Else the profiler wraps it in `jit`.
    return profiler.measure(run, aggregate=False)()[1]


def kind_of_kernel(name):
    if ours := _OUR_KERNELS.search(name):
        return ours[0]
    is_product = re.search("gemm|nvjet|cutlass", name)
    return "XLA's matrix products" if is_product else "XLA's other kernels"


def report_kernels(function, *arguments, steps=1):
    totals = collections.Counter()
    for name, duration in kernel_times(function, *arguments):
        totals[kind_of_kernel(name)] += duration
    for name, duration in totals.most_common():
        report(f"  {name}", f"{duration / steps:8.3f} ms")
