"""`jaxdsa doctor`: what is installed, what will run, and whether it is right."""

import collections
import functools
import importlib
import importlib.metadata
import platform
import shutil
import statistics
import sys
import time
from collections.abc import Callable

import jax

from jaxdsa._src.ops.implementation import Implementation, families_here, obstacle_here
from jaxdsa._src.ops.probes import cases
from jaxdsa._src.ops.probes.probe import Probe

_PACKAGES = "jaxdsa", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint"
_PLUGINS = "jax-cuda12-plugin", "jax-cuda13-plugin"
_TOKENS_FOR_KERNELS, _TOKENS_FOR_XLA = (
    2000,
    70,
)  # The first fills a GPU, and the second suits a CPU.


def doctor(*, implementation: Implementation | None = None) -> None:
    """Show versions, devices and implementations, and check each operation.

    Args:
      implementation: What to check. By default, what operations take on this machine.
    """
    _show("Python", platform.python_version())
    for package in *_PACKAGES, *_PLUGINS:
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        _show(package, found.version if found else "not installed")
    healthy = [_attempt("layers", _import_layers), _attempt("devices", _devices)]
    if healthy[-1]:
        taken = implementation or ("xla" if obstacle_here() else "mosaic_gpu")
        tokens = _TOKENS_FOR_XLA if obstacle_here() else _TOKENS_FOR_KERNELS
        print(f"\n{_what_runs()}")
        print(f"Largest errors of results and gradients on {tokens:,} tokens, against float32:")
        for probe in _probes(cases.Sample("bfloat16", tokens)):
            healthy.append(_attempt(probe.name, functools.partial(_examine, probe, taken)))
    print("\nAll is well." if all(healthy) else "\nSomething FAILED; see above.")
    sys.exit(0 if all(healthy) else 1)


def _show(label: str, text: str) -> None:
    print(f"{label:<36}{text}", flush=True)


def _attempt(label: str, examine: Callable[[], str]) -> bool:
    try:
        _show(label, examine())
    except Exception as error:  # Whatever is broken, the rest of the report is still wanted.
        _show(label, f"FAILED: {type(error).__name__}: {error}")
        return False
    return True


def _import_layers() -> str:
    importlib.import_module("flax.nnx")
    return "Flax NNX imports"


def _devices() -> str:
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    found = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi"):
        return f"{found}. If this machine has a GPU, JAX does not see it: install the cuda extra"
    return found


def _what_runs() -> str:
    if obstacle := obstacle_here():
        return f"Operations take xla: {obstacle}."
    return (
        f"In 16 bits, operations take the {families_here()[0].name} kernels. float32 and heads "
        "wider than any published would take xla."
    )


def _probes(sample: cases.Sample) -> list[Probe]:
    """At published widths."""
    return [
        cases.selection(sample, 4, 128),
        cases.latent(sample, 64, 576, 512),
        cases.sparse_loss(sample, 4, 128, 576),
        cases.dense_loss(sample, 4, 128, (2, 192)),
        cases.dense(sample, 8, 2, 128, 128),
        cases.dense(sample, 4, 2, 256, 256),
        cases.grouped(sample, 16, 2, 128, 1),
        cases.grouped(sample, 16, 2, 128, 32),
        cases.delta(sample, "GDN", 128, 128),
        cases.delta(sample, "KDA", 128, 128),
        cases.experts(sample),
        cases.elementwise(sample, 128),
        cases.norm(sample, 1024),
        cases.queries(sample, 512, 32),
        cases.streams(sample, 4),
        cases.decoding(sample),
    ]


def _examine(probe: Probe, implementation: Implementation) -> str:
    run = probe.compiled(implementation)
    found = f"{implementation:<12}{probe.checked_error(run()):.1e}"
    if implementation == "xla":
        return found
    ours, plain = _milliseconds(run), _milliseconds(probe.compiled("xla"))
    return f"{found} {ours:8.2f} ms, and {plain:.2f} on the XLA path"


def _milliseconds(run: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(run())
        return 1e3 * (time.perf_counter() - start)

    return statistics.median(once() for _ in range(5))
