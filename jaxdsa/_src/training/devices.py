"""Starting the distributed runtime, and the mesh that training uses."""

import argparse
import os

import jax
import numpy as np

DATA_AXIS, CONTEXT_AXIS = "data", "context"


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
    cpu_devices = -(-options.cp * (options.dp or 1) // processes)
    if cpu_devices > 1 and jax.config.values["jax_num_cpu_devices"] < 0:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if processes > 1:
        jax.distributed.initialize(*given, local_device_ids=options.local_device_ids)

    devices = jax.devices()
    rows = options.dp or (max(len(devices) // options.cp, 1) if processes > 1 else 1)
    needed = rows * options.cp
    if needed > len(devices) or (processes > 1 and needed < len(devices)):
        raise ValueError(
            f"--cp {options.cp} with --dp {rows} takes {needed} devices, but {processes} "
            f"process(es) have {len(devices)} ({devices[0].device_kind})."
        )
    return jax.sharding.Mesh(np.reshape(devices[:needed], (rows, -1)), (DATA_AXIS, CONTEXT_AXIS))
