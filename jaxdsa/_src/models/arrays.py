"""A model's arrays, by their names."""

import jax
from flax import nnx

from jaxdsa._src.layers.common.layer import names_along


def arrays_of(model: nnx.Module) -> dict[str, jax.Array]:
    """A name is the path of attributes, such as `stacks.0.blocks.0.mlp.up_proj.kernel`."""
    return {".".join(names_along(keys)): array for keys, array in jax.tree.leaves_with_path(model)}


def part_at(model: nnx.Module, path: str) -> nnx.Module:
    """The submodule with that name. A number in the path is a place in a list."""
    part = model
    for step in filter(None, path.split(".")):
        part = part[int(step)] if isinstance(part, nnx.List) else getattr(part, step)
    return part
