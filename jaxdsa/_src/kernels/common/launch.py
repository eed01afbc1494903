"""What every launch needs: the batch folded into the tokens, and sizes padded to whole tiles."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.base.varying import varying_like

Function = TypeVar("Function", bound=Callable[..., Any])


def launches_kernels(function: Function) -> Function:
    """For a function of arrays [B, ...] and static keywords: `vmap` becomes a larger batch."""

    @functools.cache
    def specialised(**options: Any) -> Callable[..., Any]:
        @jax.custom_batching.custom_vmap
        @jax.jit  # So that layers of one shape trace and lower their kernels once.
        def launch(*arrays: Any) -> Any:
            with jax.enable_x64(False):  # The kernels count in 32 bits.
                return varying_like(function(*arrays, **options), arrays)

        @launch.def_vmap
        def _(size: int, mapped: list[Any], *arrays: Any) -> tuple[Any, Any]:
            def fold(x: jax.Array, is_mapped: bool) -> jax.Array:
                return fold_batch(x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)))

            results = launch(*jax.tree.map(fold, arrays, tuple(mapped)))
            unfolded = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)
            return unfolded, jax.tree.map(lambda _: True, results)

        return launch

    wrap = functools.wraps(function)
    return cast(Function, wrap(lambda *arrays, **options: specialised(**options)(*arrays)))


def launches_unbatched(function: Function) -> Function:
    """`launches_kernels` for a function whose arrays have no batch axis: `vmap` becomes a loop."""

    @launches_kernels
    def each(*arrays: object, **options: object) -> object:
        if len(jax.tree.leaves(arrays)[0]) > 1:
            return jax.lax.map(lambda one: function(*one, **options), arrays)
        return _with_batch(function(*_without_batch(arrays), **options))

    @functools.wraps(function)
    def launch(*arrays: object, **options: object) -> object:
        return _without_batch(each(*_with_batch(arrays), **options))

    return cast(Function, launch)


_with_batch = functools.partial(jax.tree.map, lambda x: x[None])
_without_batch = functools.partial(jax.tree.map, lambda x: x[0])


def pallas_kernel(body: Callable[..., None], **options: Any) -> Callable[..., Any]:
    """`plgpu.kernel`, with barriers against two faults of XLA in scans.

    XLA runs a kernel twice if a scan both keeps and uses its result. It also points a kernel's
    operands and results straight at a scan's stacked arrays. For a reference that the kernel
    updates, those are then two different buffers, and the update is lost.
    """
    run = plgpu.kernel(body, **options)

    def shield(references: list[jax.Ref]) -> None:
        for reference in references:
            reference[...] = jax.lax.optimization_barrier(reference[...])

    def launch(*arrays: Any) -> Any:
        references = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Ref)]
        shield(references)
        results = run(*arrays)
        shield(references)
        return jax.tree.map(jax.lax.optimization_barrier, results)

    return launch


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def pad_to(x: jax.Array, *shape: int, fill: float = 0) -> jax.Array:
    padding = [(0, size - old) for size, old in zip(shape, x.shape, strict=True)]
    return jnp.pad(x, padding, constant_values=jnp.array(fill, x.dtype))


def fold_and_pad(x: jax.Array, *sizes: int, fill: float = 0) -> jax.Array:
    """Folds the batch into the tokens, and pads the other axes to `sizes`."""
    return pad_to(fold_batch(x), x.shape[0] * x.shape[1], *sizes, fill=fill)


def unfold(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `fold_and_pad`, and any padding of the tokens."""
    return x[: shape[0] * shape[1], *(slice(size) for size in shape[2:])].reshape(shape)
