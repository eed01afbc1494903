"""The choice between the kernels and the XLA path."""

import functools
import importlib
import re
import warnings
from types import ModuleType
from typing import Any, Literal, get_args

import jax
import jax.extend
import jax.numpy as jnp

from jaxdsa._src.sequence.checks import check_choice

Implementation = Literal["mosaic_gpu", "xla"]

_OLDEST_JAX = (0, 11, 2)
_HOPPER = re.compile(r"NVIDIA G?H\d+")


def choose(
    operation: str,
    implementation: Implementation | None,
    dtype: Any,
    obstacle: str | None = None,
    **limits: tuple[int, int],
) -> Implementation:
    """Resolves None, and refuses kernels that cannot run. `limits` are (size, largest allowed)."""
    check_choice("implementation", implementation, (*get_args(Implementation), None))
    if implementation == "xla":
        return "xla"
    platform, kind = target_device()
    reason = _obstacle(kind, jnp.dtype(dtype), limits) or obstacle
    if reason is None:
        return "mosaic_gpu"
    if implementation == "mosaic_gpu":
        raise ValueError(
            f"{operation} cannot use implementation='mosaic_gpu': {reason}. "
            "implementation='xla' runs anywhere."
        )
    if platform in ("gpu", "cuda", "rocm"):
        _warn_once(
            f"{operation} takes the slower XLA path: {reason}. "
            "Pass implementation='xla' to silence this."
        )
    return "xla"


def obstacle_here() -> str | None:
    """Why no kernel can run, whatever its inputs."""
    return _obstacle(target_device()[1], jnp.bfloat16, {})


def kernels_run_here() -> bool:
    return obstacle_here() is None


def target_device() -> tuple[str, str]:
    """The platform and kind of the mesh's devices, or else of the default device."""
    device: Any = jax.sharding.get_abstract_mesh().abstract_device
    device = device or jax.extend.backend.get_default_device()
    return device.platform, device.device_kind


def load(implementation: Implementation, xla: ModuleType, kernels: str) -> ModuleType:
    """Both modules offer the same functions. The kernels load late: old JAX cannot import them."""
    if implementation == "xla":
        return xla
    return importlib.import_module(f"jaxdsa._src.kernels.{kernels}")


def _obstacle(device_kind: str, dtype: Any, limits: dict[str, tuple[int, int]]) -> str | None:
    if not _HOPPER.match(device_kind):
        return f"the kernels need a Hopper GPU (H100, H200), and the device is {device_kind!r}"
    if jax.__version_info__ < _OLDEST_JAX:
        return f"the kernels need JAX 0.11.2 or later, and this is {jax.__version__}"
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the kernels need bfloat16 or float16 inputs, and these are {dtype}"
    for name, (size, largest) in limits.items():
        if size > largest:
            return f"the kernels take a {name.replace('_', ' ')} of at most {largest}, not {size}"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)
