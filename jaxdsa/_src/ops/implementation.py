"""The choice between a GPU's kernels and the XLA path."""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeVar, get_args

import jax

from jaxdsa._src.base import device
from jaxdsa._src.base.checks import check_choice

if TYPE_CHECKING:
    from jaxdsa._src.kernels.common.generation import Kernels

Implementation = Literal["mosaic_gpu", "xla"]
Backend = TypeVar("Backend")


def choose(
    operation: str,
    implementation: Implementation | None,
    xla: Backend,
    among: Callable[["Kernels"], Backend | None],
    declines: Callable[[Backend], str | None],
) -> Backend:
    """The operation's backend `among` the device's kernels, unless it `declines`. Else `xla`."""
    check_choice("implementation", implementation, (*get_args(Implementation), None))
    if implementation == "xla":
        return xla
    kernels = _kernels_here()
    if isinstance(kernels, str):
        reason = kernels
    elif (backend := among(kernels)) is None:
        reason = f"it has no kernels for {device.target_device().kind!r}"
    elif (refusal := declines(backend)) is None:
        return backend
    else:
        reason = refusal
    if implementation == "mosaic_gpu":
        raise ValueError(
            f"{operation} cannot use implementation='mosaic_gpu': {reason}. "
            "implementation='xla' runs anywhere."
        )
    if device.target_device().is_gpu:
        _warn_once(
            f"{operation} takes the slower XLA path: {reason}. "
            "Pass implementation='xla' to silence this."
        )
    return xla


def obstacle_here() -> str | None:
    """Why no kernel can run, whatever its inputs."""
    kernels = _kernels_here()
    return kernels if isinstance(kernels, str) else None


def kernels_run_here() -> bool:
    return obstacle_here() is None


def _kernels_here() -> "Kernels | str":
    """Or the reason why there are none."""
    from jaxdsa._src.kernels.generations import GENERATIONS

    target = device.target_device()
    generation = next((known for known in GENERATIONS if known.includes(target)), None)
    if generation is None:
        needed = " or ".join(known.description for known in GENERATIONS)
        return f"the kernels need {needed}, and the device is {target.kind!r}"
    if jax.__version_info__ < generation.oldest_jax:
        oldest = ".".join(map(str, generation.oldest_jax))
        return f"the kernels need JAX {oldest} or later, and this is {jax.__version__}"
    return generation.load()


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)
