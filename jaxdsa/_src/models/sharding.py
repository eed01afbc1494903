"""Where a model's parameters live on the mesh."""

import math
from typing import Any, NamedTuple

import jax

from jaxdsa._src.layers.common.layer import names_along


class ParameterAxes(NamedTuple):
    fsdp_axes: tuple[str, ...]
    expert_axis: str | None

    def spec(self, path: list[str], shape: tuple[int, ...]) -> jax.P:
        """For one layer's parameter. Vectors, and matrices that nothing divides, stay whole."""
        parts: list[Any] = [None] * len(shape)
        axes, free = self.fsdp_axes, range(len(shape) if len(shape) > 1 else 0)
        if "experts" in path and self.expert_axis is not None:
            parts[0], free = self.expert_axis, free[1:]
            axes = tuple(axis for axis in axes if axis != self.expert_axis)
        count = math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)
        if axes and (fitting := [place for place in free if shape[place] % count == 0]):
            parts[max(fitting, key=shape.__getitem__)] = axes
        return jax.P(*parts)

    def specs(self, model: Any) -> Any:
        def of(keys: Any, x: Any) -> jax.P:
            if (path := names_along(keys))[0] == "stacks":
                return jax.P(None, *self.spec(path, x.shape[1:]))
            return self.spec(path, x.shape)

        return jax.tree.map_with_path(of, model)

    def constrain(self, block: Any) -> Any:
        """On Auto axes, this keeps a scanned block's gradients as sharded as its parameters."""
        automatic = jax.sharding.get_abstract_mesh().auto_axes
        axes = *self.fsdp_axes, *filter(None, [self.expert_axis])
        if not axes or not set(axes) <= set(automatic):
            return block

        def pin(keys: Any, x: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(x, self.spec(names_along(keys), x.shape))

        return jax.tree.map_with_path(pin, block)

    def check(self) -> None:
        mesh = jax.sharding.get_abstract_mesh()
        for axis in *self.fsdp_axes, *filter(None, [self.expert_axis]):
            if axis not in mesh.shape:
                raise ValueError(
                    f"The mesh has no axis {axis!r}; its axes are {mesh.axis_names}. Call this "
                    "under jax.set_mesh with a mesh that has the axis."
                )
