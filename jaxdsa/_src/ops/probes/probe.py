"""An operation with inputs, to show on a user's own device that its kernels are right."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.ops.implementation import Implementation

Inputs = dict[str, np.ndarray]

_TOLERANCE = 2**-6  # Of an array's largest entry: four units in bfloat16's last place.
# Tuning XLA's own products would take longer than all the rest.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Probe(NamedTuple):
    name: str
    function: Callable[..., object]  # Of the inputs by name, and `implementation=`.
    reference: Callable[..., object] | None  # Without one, the XLA path is the judge.
    learning: Inputs  # Their gradients are checked too.
    fixed: Inputs

    def compiled(self, implementation: Implementation | None) -> Callable[[], list[jax.Array]]:
        function = functools.partial(self.function, implementation=implementation)
        return _compiled(function, self.learning, self.fixed)

    def checked_error(self, results: list[jax.Array]) -> float:
        """The largest, against float32. Raises an `ArithmeticError` unless rounding explains it."""
        judge = self.reference or functools.partial(self.function, implementation="xla")
        with jax.default_matmul_precision("highest"):
            wanted = _compiled(judge, *jax.tree.map(_widened, (self.learning, self.fixed)))()
        errors = []
        for result, want in zip(results, wanted, strict=True):
            ours, theirs = np.asarray(result, np.float32), np.asarray(want, np.float32)
            errors.append(float(abs(ours - theirs).max() / abs(theirs).max()))
            allowed = 0 if want.dtype == jnp.int32 else _TOLERANCE
            if not errors[-1] <= allowed:
                raise ArithmeticError(
                    f"it is off by {errors[-1]:.1e}, and {allowed:.1e} is allowed"
                )
        return max(errors)


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _compiled(
    function: Callable[..., object], learning: Inputs, fixed: Inputs
) -> Callable[[], list[jax.Array]]:
    def results(learning: Inputs, fixed: Inputs) -> list[jax.Array]:
        if not learning:
            return jax.tree.leaves(function(**fixed))
        out, pull_back = jax.vjp(lambda learning: function(**learning, **fixed), learning)
        return jax.tree.leaves((out, pull_back(jax.tree.map(_signs_like, out))))

    inputs = jax.device_put((learning, fixed))
    return functools.partial(jax.jit(results).lower(*inputs).compile(_COMPILER_OPTIONS), *inputs)


def _signs_like(x: jax.Array) -> jax.Array:
    return jax.random.rademacher(jax.random.key(0), x.shape).astype(x.dtype)
