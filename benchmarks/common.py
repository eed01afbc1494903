"""Inputs, checks and timing that the benchmarks share."""

import collections
import functools
import re
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

BF16_TOLERANCE = 1e-2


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
    return jnp.asarray(indices[None])


def check(got, want):
    """Stops the benchmark unless each array is right to bfloat16's rounding."""
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        if not error < BF16_TOLERANCE:
            raise SystemExit(f"Wrong result: a relative error of {error} in {ours.shape}.")


def milliseconds(function, *arguments, samples=5):
    """The median of the samples. Short calls run back to back, as they do in training.

    The function has already run once, to be checked.
    """

    def sample(calls):
        start = time.perf_counter()
        for _ in range(calls - 1):
            function(*arguments)
        jax.block_until_ready(function(*arguments))
        return (time.perf_counter() - start) / calls

    calls = min(max(int(0.1 / sample(1)), 1), 8)
    return 1e3 * statistics.median(sample(calls) for _ in range(samples))


def temporary_gigabytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes / 1e9


def report_kernels(compiled, *arguments):
    """One run's time on the device, by kernel."""
    totals = collections.Counter()
    for name, duration in profiler.measure(compiled, aggregate=False)(*arguments)[1]:
        if ours := re.search(r"(sparse_attention|indexer|delta|ordered)_[a-z_]+?(?=_mosaic|_*\d*$)", name):
            totals[ours[0]] += duration
        else:
            is_product = re.search("gemm|nvjet|cutlass", name)
            totals["XLA's matrix products" if is_product else "XLA's other kernels"] += duration
    for name, duration in totals.most_common():
        report(f"  {name}", f"{duration:8.2f} ms")
