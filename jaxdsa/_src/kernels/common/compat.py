"""What differs in Pallas Mosaic GPU between the JAX versions that the kernels support."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

# Pallas has no public types for references to memory, barriers or MLIR values.
Ref = Any

_pallas: Any = plgpu

# From JAX 0.12, inlined code must declare that it only reads a kernel's input.
READ_ONLY = _pallas.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def store_small(ref: Ref, value: jax.Array) -> None:
    """Stores a few values in any access pattern, which JAX 0.12 refuses unless told."""
    if hasattr(plgpu, "store"):
        _pallas.store(ref, value, optimized=False)
    else:
        ref[...] = value
