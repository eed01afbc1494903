"""What the compiler makes of FP8 for a GPU that is not there."""

import jax

from jaxdsa._src.training.costs.cluster import Cluster


def compiled_for_an_h100(function, options, *arguments, **named):
    """The program's text. Of the arguments, only the shapes and types count."""
    mesh = jax.sharding.Mesh(Cluster(1).devices(), ("data",))

    def placed(x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    arguments, named = jax.tree.map(placed, (arguments, named))
    with jax.set_mesh(mesh):
        return jax.jit(function).lower(*arguments, **named).compile(options).as_text()
