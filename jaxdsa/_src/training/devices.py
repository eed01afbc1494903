"""Starting the distributed runtime, the mesh that training uses, and the cache of programs."""

import argparse
import contextlib
import math
import os
import pathlib
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdsa._src.parallel.context import ContextParallel

DATA_AXIS, FSDP_AXIS, EXPERT_AXIS, CONTEXT_AXIS = "data", "fsdp", "expert", "context"

ONE_RANK = ContextParallel(CONTEXT_AXIS)  # On Auto axes, the kernels need a `cp`.


def weights_mesh(count: int | None) -> jax.sharding.Mesh:
    """Of so many of this machine's devices, or all, for a model that does not train."""
    _simulate_on_a_cpu(count or 1)
    if len(devices := jax.devices()[:count]) < (count or 1):
        raise ValueError(f"--fsdp {count} takes more than the {len(devices)} devices here.")
    return jax.sharding.Mesh(np.reshape(devices, (-1, 1)), (FSDP_AXIS, CONTEXT_AXIS))


def _simulate_on_a_cpu(devices: int) -> None:
    if devices > 1 and jax.config.values["jax_num_cpu_devices"] < 0:
        jax.config.update("jax_num_cpu_devices", devices)


def start_mesh(options: argparse.Namespace) -> jax.sharding.Mesh:
    """Must run before anything uses a device."""
    under_srun = "SLURM_STEP_NODELIST" in os.environ
    processes = options.num_processes or (
        int(os.environ.get("SLURM_NTASKS", 1)) if under_srun else 1
    )
    given = options.coordinator, options.num_processes, options.process_id
    if not under_srun and len({option is None for option in given}) > 1:
        raise ValueError("--coordinator, --num-processes and --process-id go together.")
    if (options.process_id or 0) >= processes:
        raise ValueError(f"--process-id must be below {processes}, got {options.process_id}.")
    optional = {FSDP_AXIS: options.fsdp, EXPERT_AXIS: options.ep}
    sizes = {axis: size for axis, size in optional.items() if size > 1} | {CONTEXT_AXIS: options.cp}
    group = math.prod(sizes.values())
    _simulate_on_a_cpu(-(-group * (options.dp or 1) // processes))
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX would leave a quarter of a GPU unused.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    if processes > 1:
        jax.distributed.initialize(*given, local_device_ids=options.local_device_ids)

    devices = jax.devices()
    copies = options.dp or (max(len(devices) // group, 1) if processes > 1 else 1)
    needed = copies * group
    if needed > len(devices) or (processes > 1 and needed < len(devices)):
        raise ValueError(
            f"{typed(sizes | {DATA_AXIS: copies})} takes {needed} devices, but {processes} "
            f"process(es) have {len(devices)} ({devices[0].device_kind})."
        )
    shape = copies, *sizes.values()
    return jax.sharding.Mesh(np.reshape(devices[:needed], shape), (DATA_AXIS, *sizes))


def typed(sizes: Any) -> str:
    """The options that give a mesh this shape."""
    names = {CONTEXT_AXIS: "cp", DATA_AXIS: "dp", FSDP_AXIS: "fsdp", EXPERT_AXIS: "ep"}
    return " ".join(f"--{name} {sizes[axis]}" for axis, name in names.items() if axis in sizes)


def context_parallel(
    options: argparse.Namespace, mesh: jax.sharding.Mesh, experts: int
) -> ContextParallel:
    """Without `--ep`, the devices of a row divide the experts where they can."""
    expert_axis = CONTEXT_AXIS if experts and options.cp > 1 and experts % options.cp == 0 else None
    if options.ep > 1:
        if not experts or experts % options.ep:
            raise ValueError(f"--ep {options.ep} must divide the model's {experts} experts.")
        expert_axis = EXPERT_AXIS
    return ContextParallel(
        CONTEXT_AXIS,
        layout=options.layout,
        exchange=options.exchange,
        batch_axis=mesh.axis_names[:-1],
        expert_axis=expert_axis,
    )


def weight_axes(mesh: jax.sharding.Mesh) -> tuple[str, ...]:
    """Each group of `--dp` holds one copy of the weights."""
    return tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis != DATA_AXIS)


@contextlib.contextmanager
def cached_programs(cache: pathlib.Path) -> Iterator[None]:
    """Unless the user has given JAX a folder for them."""
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", before or str(cache / "programs"))
    try:
        with warnings.catch_warnings():
            if not before:  # A home that is full or read-only costs only a compilation.
                warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation")
            yield
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
