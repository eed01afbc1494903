"""The choice among the families of kernels and the XLA path."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeVar, get_args

import jax

from jaxdsa._src.base import device
from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.contracts.costs import Costs

if TYPE_CHECKING:
    from jaxdsa._src.kernels.common.family import KernelFamily, Kernels

Implementation = Literal["mosaic_gpu", "portable", "xla"]
Backend = TypeVar("Backend")


def choose(
    operation: str,
    implementation: Implementation | None,
    xla: Backend,
    among: Callable[["Kernels"], Backend | None],
    declines: Callable[[Backend], str | None],
) -> Backend:
    """The backend from the first family that has one `among` its kernels, and never `declines`.

    If there is none, a demand for kernels raises, and otherwise the result is `xla`.
    """
    check_choice("implementation", implementation, (*get_args(Implementation), None))
    if implementation == "xla":
        return xla
    reason = obstacle_here()
    for family in families_here(implementation):
        backend = among(family.load())
        if backend is None:
            continue
        refusal = declines(backend)
        if refusal is None:
            return backend
        reason = reason or refusal
    reason = reason or f"it has no kernels for {device.target_device().kind!r}"
    if implementation is not None:
        raise ValueError(
            f"{operation} cannot use implementation={implementation!r}: {reason}. "
            "implementation='xla' runs anywhere."
        )
    if device.target_device().is_gpu:
        _warn_once(
            f"{operation} takes the slower XLA path: {reason}. "
            "Pass implementation='xla' to silence this."
        )
    return xla


def families_here(implementation: Implementation | None = None) -> list["KernelFamily"]:
    """The families that can run on the target device and that are allowed, the best first."""
    from jaxdsa._src.kernels.families import FAMILIES

    target = device.target_device()
    return [
        family
        for family in FAMILIES
        if implementation in (None, "mosaic_gpu", family.name)
        and family.runs_on(target)
        and jax.__version_info__ >= family.oldest_jax
    ]


def costs_here(implementation: Implementation | None) -> Costs:
    """Those of the best family that is allowed. The XLA path has none, and borrows Hopper's."""
    from jaxdsa._src.kernels.families import FAMILIES

    return (families_here(implementation) or FAMILIES)[0].costs


def obstacle_here() -> str | None:
    """Why no kernel can run, whatever its inputs."""
    from jaxdsa._src.kernels.families import FAMILIES

    if families_here():
        return None
    target, widest = device.target_device(), FAMILIES[-1]
    if not widest.runs_on(target):
        return f"the kernels need {widest.description}, and the device is {target.kind!r}"
    oldest = ".".join(map(str, widest.oldest_jax))
    return f"the kernels need JAX {oldest} or later, and this is {jax.__version__}"


def kernels_run_here() -> bool:
    return obstacle_here() is None


def kernels_are_untried_here() -> bool:
    """Whether kernels can run on this kind of GPU, although our tests never have."""
    from jaxdsa._src.kernels.families import TRIED_ON

    return kernels_run_here() and not re.search(TRIED_ON, device.target_device().kind)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)
