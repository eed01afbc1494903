"""Keeps `shard_map`'s types right where JAX cannot infer them: loops, kernels, `custom_vjp`."""

from typing import Any, TypeVar

import jax
from jax import lax

Tree = TypeVar("Tree")


def varying_axes(tree: Any) -> frozenset[Any]:
    leaves = jax.tree.leaves(tree)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def varying_like(tree: Tree, *others: Any) -> Tree:
    """Marks each leaf as differing along every mesh axis that any leaf here differs along.

    The cast's gradient is the sum over those axes, which a `custom_vjp` would otherwise omit.
    """
    axes = varying_axes((tree, others))

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)
