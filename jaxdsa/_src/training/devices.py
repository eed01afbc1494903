"""The mesh that training uses, and the cache of its compiled programs."""

import contextlib
import math
import pathlib
import warnings
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from jaxdsa._src.data.cache import cache_folder
from jaxdsa._src.models.model import ModelOptions
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.training.config import Config

DATA_AXIS, FSDP_AXIS, EXPERT_AXIS, CONTEXT_AXIS = "data", "fsdp", "expert", "context"


def weights_mesh(count: int | None) -> jax.sharding.Mesh:
    """Of so many of this machine's devices, or all, for a model that does not train."""
    _simulate_on_a_cpu(count or 1)
    if len(devices := jax.devices()[:count]) < (count or 1):
        raise ValueError(f"--fsdp {count} takes more than the {len(devices)} devices here.")
    return jax.sharding.Mesh(np.reshape(devices, (-1, 1)), (FSDP_AXIS, CONTEXT_AXIS))


def options_for_weights_mesh(dtype: jnp.dtype) -> ModelOptions:
    one_rank = ContextParallel(CONTEXT_AXIS)  # On Auto axes, the kernels need a `cp`.
    return ModelOptions(
        dtype=dtype, param_dtype=dtype, cp=one_rank, implementation=None, fsdp_axes=(FSDP_AXIS,)
    )


def training_mesh(config: Config) -> jax.sharding.Mesh:
    """With several processes, this must run before anything uses a device."""
    sizes = {}  # Of the axes within one copy of the weights.
    if config.fsdp > 1:
        sizes[FSDP_AXIS] = config.fsdp
    if config.ep > 1:
        sizes[EXPERT_AXIS] = config.ep
    sizes[CONTEXT_AXIS] = config.cp
    group = math.prod(sizes.values())
    _simulate_on_a_cpu(math.ceil(group * (config.dp or 1) / (config.num_processes or 1)))
    _join_other_processes(config)

    devices, processes = jax.devices(), jax.process_count()
    copies = config.dp or 1
    if config.dp is None and processes > 1:
        copies = max(len(devices) // group, 1)
    needed = copies * group
    if needed > len(devices) or (processes > 1 and needed < len(devices)):
        raise ValueError(
            f"{as_flags(sizes | {DATA_AXIS: copies})} takes {needed} devices, but {processes} "
            f"process(es) have {len(devices)} ({devices[0].device_kind})."
        )
    shape = copies, *sizes.values()
    return jax.sharding.Mesh(np.reshape(devices[:needed], shape), (DATA_AXIS, *sizes))


def _simulate_on_a_cpu(devices: int) -> None:
    if devices > 1 and jax.config.values["jax_num_cpu_devices"] < 0:
        # JAX refuses once it has used a device. The count of devices is then checked as it is.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices)


def _join_other_processes(config: Config) -> None:
    """What the config leaves out, JAX asks the launcher for."""
    processes = config.num_processes or 1
    if (config.process_id or 0) >= processes:
        raise ValueError(f"--process-id must be below {processes}, got {config.process_id}.")
    if processes > 1 and not jax.distributed.is_initialized():
        jax.distributed.initialize(
            config.coordinator,
            processes,
            config.process_id,
            local_device_ids=config.local_device_ids or None,
        )


def as_flags(sizes: Mapping[str, int]) -> str:
    """The flags that give a mesh this shape."""
    names = {CONTEXT_AXIS: "cp", DATA_AXIS: "dp", FSDP_AXIS: "fsdp", EXPERT_AXIS: "ep"}
    return " ".join(f"--{name} {sizes[axis]}" for axis, name in names.items() if axis in sizes)


def context_parallel(config: Config, mesh: jax.sharding.Mesh, experts: int) -> ContextParallel:
    """Without `--ep`, the devices of a row divide the experts where they can."""
    expert_axis = None
    if config.ep > 1:
        if not experts or experts % config.ep:
            raise ValueError(f"--ep {config.ep} must divide the model's {experts} experts.")
        expert_axis = EXPERT_AXIS
    elif experts and config.cp > 1 and experts % config.cp == 0:
        expert_axis = CONTEXT_AXIS
    return ContextParallel(
        CONTEXT_AXIS,
        layout=config.layout,
        exchange=config.exchange,
        batch_axis=mesh.axis_names[:-1],
        expert_axis=expert_axis,
    )


def weight_axes(mesh: jax.sharding.Mesh) -> tuple[str, ...]:
    """Each group of `--dp` holds one copy of the weights."""
    return tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis != DATA_AXIS)


@contextlib.contextmanager
def cached_programs(cache: str | pathlib.Path | None) -> Iterator[None]:
    """Keeps compiled programs in the cache, unless the user has given JAX a folder for them."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        yield
        return
    jax.config.update("jax_compilation_cache_dir", str(cache_folder(cache) / "programs"))
    compilation_cache.reset_cache()  # JAX looks for the folder only once, at its first program.
    try:
        with warnings.catch_warnings():
            # A home that is full or read-only costs only a compilation.
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation")
            yield
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()
