"""A layer's projections, which users may replace by adapters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.base.arrays import wide_type

# Patterns of `run_sharded` for a projection's parameters, by that of its kernel: its outputs are
# split by head, or its inputs. With the latter, every device would add a bias.
_SPLITS = {
    "_ H": {"kernel": "_ H", "lora_a": "", "lora_b": "_ H", "bias": "H"},
    "H": {"kernel": "H", "lora_a": "H", "lora_b": ""},
}


def project(module: Any, x: jax.Array) -> jax.Array:
    """An adapter with float32 parameters would otherwise widen all that follows it."""
    return module(x).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def fanned_out(x: jax.Array, count: int) -> list[jax.Array]:
    """`x` for several projections. Their gradients are summed in the order in which XLA can fold
    every sum into a product.
    """
    return [x] * count


fanned_out.defvjp(
    lambda x, count: ([x] * count, None),
    lambda count, _, terms: (functools.reduce(lambda total, term: term + total, terms),),
)


def beside_a_copy(apply: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """For a product with [B, T, ...]. With a lone vector, XLA may do it slowly by itself."""
    if x.shape[:2] != (1, 1):
        return apply(x)
    return lax.optimization_barrier(apply(lax.optimization_barrier(x.repeat(2, axis=1))))[:, :1]


def merged_kernel(name: str, module: Any) -> jax.Array:
    """The one matrix [in, out] that the module applies, for work that cannot call it."""
    call = type(module).__call__
    if call is nnx.LoRA.__call__:
        a, b = module.lora_a[...], module.lora_b[...]
        update = jnp.matmul(a, b, preferred_element_type=wide_type(a.dtype), precision="highest")
        base = module.base_module
        return update if base is None else merged_kernel(name, base) + update
    is_linear = call in (nnx.Linear.__call__, nnx.LoRALinear.__call__)
    if not is_linear or module.bias is not None or module.dot_general is not lax.dot_general:
        raise ValueError(
            f"{name} is used as one matrix, so it must be an nnx.Linear, nnx.LoRALinear or "
            f"nnx.LoRA, with no bias and no dot_general of its own. This {type(module).__name__} "
            "is not."
        )
    kernel = module.kernel[...]
    return kernel if call is nnx.Linear.__call__ else kernel + merged_kernel(name, module.lora)


def split_of(path: list[str], pattern: str) -> str:
    """The pattern of the parameter at `path`, from that of the submodule that holds it."""
    return _SPLITS[pattern].get(path[-1], "") if path[1:] and pattern in _SPLITS else pattern


def check_split(path: list[str], pattern: str) -> None:
    if path[1:] and pattern in _SPLITS and path[-1] not in _SPLITS[pattern]:
        raise ValueError(
            f"{'.'.join(path)} cannot be split by head. Make {path[0]} an nnx.Linear, "
            "nnx.LoRALinear or nnx.LoRA with no bias, or leave the heads whole."
        )
