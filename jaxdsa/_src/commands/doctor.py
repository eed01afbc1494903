"""`jaxdsa doctor`: what is installed, what will run, and whether it is right."""

import collections
import functools
import importlib
import importlib.metadata
import platform
import shutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.ops.causal_attention.api import causal_attention
from jaxdsa._src.ops.gated_delta_rule.api import gated_delta_rule
from jaxdsa._src.ops.implementation import obstacle_here
from jaxdsa._src.ops.indexer_loss.api import indexer_loss
from jaxdsa._src.ops.indexer_topk.api import indexer_topk
from jaxdsa._src.ops.sparse_attention.api import sparse_attention
from jaxdsa._src.ops.sparse_mla.api import sparse_mla
from jaxdsa._src.reference import attention, delta_rule

_PACKAGES = "jaxdsa", "jax", "jaxlib", "jax-cuda13-plugin", "flax", "optax", "orbax-checkpoint"
_TOLERANCE = 2**-6  # Of an array's largest entry: four units in bfloat16's last place.
_TOKENS = 70


class _Check(NamedTuple):
    ours: Callable[..., Any]
    reference: Callable[..., Any]
    floats: dict[str, np.ndarray]
    fixed: dict[str, Any]


def doctor() -> None:
    sys.exit(0 if run_doctor() else 1)


def run_doctor() -> bool:
    """Whether all is well."""
    _show("Python", platform.python_version())
    for package in _PACKAGES:
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        _show(package, found.version if found else "not installed")
    healthy = [_attempt("layers", _import_layers), _attempt("devices", _devices)]
    if healthy[-1]:
        obstacle = obstacle_here()
        taken = "xla" if obstacle else "mosaic_gpu"
        reason = obstacle or "this GPU has kernels; float32 and wider heads would take xla"
        print(f"\nIn bfloat16, at the published widths, operations take {taken}: {reason}.")
        print("Largest errors of results and gradients, against the reference in float32:")
        for name, check in _checks().items():
            healthy.append(_attempt(name, functools.partial(_compare, check, taken)))
    print("\nAll is well." if all(healthy) else "\nSomething FAILED; see above.")
    return all(healthy)


def _show(label: str, text: str) -> None:
    print(f"{label:<24}{text}", flush=True)


def _attempt(label: str, probe: Callable[[], str]) -> bool:
    try:
        _show(label, probe())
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


def _checks() -> dict[str, _Check]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal((1, _TOKENS, *shape)).astype(jnp.bfloat16)

    def whole(*shape: int) -> np.ndarray:
        """Scores of these are exact, so rounding changes neither a selection nor a ReLU."""
        return np.round(normal(*shape))

    packed = {"segment_ids": np.repeat(np.array([[1, 2, 0]], np.int32), [50, 17, 3], axis=1)}
    indexer = {"query": whole(4, 128), "key": whole(128), "weights": whole(4) / 64}
    student = {f"index_{name}": array for name, array in indexer.items()}
    teacher = {"query": normal(4, 576), "kv": normal(576)}
    grouped = {"query": normal(4, 128), "key": normal(2, 128), "value": normal(2, 128)}
    selected = {"indices": random.integers(-1, _TOKENS, (1, _TOKENS, 20), np.int32), "scale": 0.04}

    def delta(*channels: int) -> _Check:
        floats = {name: normal(2, 128) for name in ("query", "key", "value")}
        floats |= {"log_decay": -abs(normal(2, *channels)) / 32, "beta": abs(normal(2)) / 4}
        fixed = packed | {"normalize_qk": True}
        return _Check(gated_delta_rule, delta_rule.gated_delta_rule, floats, fixed)

    return {
        "indexer_topk": _Check(indexer_topk, attention.indexer_topk, indexer, packed | {"topk": 9}),
        "sparse_mla": _Check(
            sparse_mla, attention.sparse_mla, teacher, selected | {"value_dim": 512}
        ),
        "indexer_loss": _Check(indexer_loss, attention.indexer_loss, student, teacher | selected),
        "causal_attention": _Check(causal_attention, attention.causal_attention, grouped, packed),
        "sparse_attention": _Check(
            sparse_attention, attention.sparse_attention, grouped, packed | selected
        ),
        "gated_delta_rule, GDN": delta(),
        "gated_delta_rule, KDA": delta(128),
    }


def _compare(check: _Check, implementation: str) -> str:
    @functools.partial(jax.jit, static_argnums=0)
    def results(function: Callable[..., Any], floats: dict[str, jax.Array]) -> list[jax.Array]:
        out, pull_back = jax.vjp(lambda floats: function(**floats, **check.fixed), floats)
        if out.dtype == jnp.int32:
            return [out]
        cotangent = jax.random.rademacher(jax.random.key(0), out.shape).astype(out.dtype)
        return [out, *jax.tree.leaves(pull_back(cotangent))]

    got = results(functools.partial(check.ours, implementation=implementation), check.floats)
    with jax.default_matmul_precision("highest"):
        want = results(check.reference, jax.tree.map(np.float32, check.floats))
    pairs = zip(map(np.float32, got), map(np.float32, want), strict=True)
    error = np.max([abs(ours - theirs).max() / abs(theirs).max() for ours, theirs in pairs])
    allowed = 0 if got[0].dtype == jnp.int32 else _TOLERANCE
    if not error <= allowed:
        raise ArithmeticError(f"{implementation} is off by {error:.1e}; {allowed:.1e} is allowed.")
    return f"{implementation:<12}{error:.1e}"
