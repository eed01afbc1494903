"""Whether a run fits on its devices."""

import math
import os

import jax

from jaxdsa._src.checkpoints.runs.settings import Settings


def capacity(mesh: jax.sharding.Mesh) -> int:
    """In bytes, of one device. Those of a CPU share the host's memory."""
    if limit := (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(mesh.local_devices)


def held_bytes(shapes: object) -> int:
    """On each device."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def planned_bytes(program: jax.stages.Compiled) -> int:
    plan = program.memory_analysis()
    assert plan is not None
    fresh = plan.output_size_in_bytes - plan.alias_size_in_bytes
    return plan.argument_size_in_bytes + fresh + plan.temp_size_in_bytes


def in_words(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def check_weights_fit(held: int, room: int, settings: Settings) -> None:
    if held <= room:
        return
    changes = ["more devices with --fsdp or --cp"]
    if settings.source is not None and not settings.lora:
        changes.append("--lora 16")
    if settings.param_dtype == "float32":
        changes.append("--param-dtype bfloat16")
    raise ValueError(_refusal("Weights, gradients and the optimiser need", held, room, changes))


def check_step_fits(
    planned: int, room: int, rows: int, micro_batches: int, remat: str | None
) -> None:
    """`rows` are those that a device works on at a time."""
    if planned <= room:
        return
    changes = []
    if rows > 1:
        changes.append(f"--accumulate {micro_batches * rows}")
    if remat != "all":
        changes.append("--remat all")
    changes += ["more devices with --cp", "a shorter --seq-len"]
    raise ValueError(_refusal("A step needs", planned, room, changes))


def _refusal(subject: str, size: int, room: int, changes: list[str]) -> str:
    return (
        f"{subject} {in_words(size)} on each device, which has {in_words(room)}. "
        f"Try {', or '.join(changes)}."
    )
