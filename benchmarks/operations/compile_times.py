"""Seconds to trace, lower and compile each kernel. Needs JAX's CUDA plugin, but no GPU."""

import time
from collections import defaultdict
from unittest import mock

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from benchmarks.common.measuring import absent_h100s, report
from benchmarks.operations.every_kernel import PROGRAMS


def launches_of(program):
    """Each kernel's launches in a program, with the types of their arguments."""
    found, real = defaultdict(list), plgpu.kernel

    def recording(body, **options):
        def launch(*arguments):
            # A new function, so that no trace of it is cached.
            fresh = real(lambda *refs: body(*refs), **options)
            found[body.__name__].append((fresh, jax.tree.map(jax.typeof, arguments)))
            return real(body, **options)(*arguments)

        return launch

    run, arrays = program()
    with mock.patch.object(plgpu, "kernel", recording):
        jax.eval_shape(run, *arrays)
    return found


def seconds(kernel, types, mesh):
    def run(arrays):
        arguments = jax.tree.map(
            lambda x, kind: jax.new_ref(x) if isinstance(kind, jax.ref.AbstractRef) else x,
            arrays,
            types,
        )
        return kernel(*arguments), [x[...] for x in jax.tree.leaves(arguments)]

    sharding, start = jax.NamedSharding(mesh, jax.P()), time.perf_counter()
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), types
    )
    jax.jit(run).lower(shapes).compile()
    return time.perf_counter() - start


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    mesh = absent_h100s(1)
    for name, program in PROGRAMS.items():
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            kernels = launches_of(program)
        for kernel, launches in kernels.items():
            slowest = max(seconds(*launch, mesh) for launch in launches)
            report(f"{name}: {kernel}", f"{slowest:6.1f} s")
