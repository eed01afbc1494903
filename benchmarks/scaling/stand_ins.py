"""Runs one device's part of a program for many on one GPU, and times each of its instructions.

JAX's mock topology gives the devices, and skips their collectives. That would leave garbage for
later work to read, so local copies stand in for them.
"""

import collections
import contextlib
import math
import pathlib
import re
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.layers.feed_forward import router
from jaxdsa._src.ops.experts import exchange
from jaxdsa._src.training.costs.hlo import Program

# The profiler does not say which instruction a kernel of a CUDA graph belongs to.
TIMING_OPTIONS = {"xla_gpu_enable_command_buffer": ""}


def mock_devices(count):
    """Call it before anything uses a device. They are machines of 8, and this GPU is the first."""
    jax.config.update("jax_mock_gpu_topology", f"{max(count // 8, 1)}x{min(count, 8)}x1")
    return jax.devices()


def _size(axis_name, axis_index_groups):
    return len(axis_index_groups[0]) if axis_index_groups else lax.axis_size(axis_name)


def _all_gather(x, axis_name, *, axis_index_groups=None, axis=0, tiled=False):
    x = x if tiled else jnp.expand_dims(x, axis)
    copies = [1] * x.ndim
    copies[axis] = _size(axis_name, axis_index_groups)
    x = lax.pcast(x, _not_varying(x, axis_name), to="varying")
    return lax.optimization_barrier(jnp.tile(lax.optimization_barrier(x), copies))


def _not_varying(x, axes):
    return tuple(set(jax.tree.leaves(axes)) - jax.typeof(x).manual_axis_type.varying)


def _psum_scatter(x, axis_name, *, scatter_dimension=0, axis_index_groups=None, tiled=False):
    x, at = lax.optimization_barrier(x), scatter_dimension
    own = lax.slice_in_dim(x, 0, x.shape[at] // _size(axis_name, axis_index_groups), axis=at)
    return lax.optimization_barrier(own if tiled else own.squeeze(at))


def _all_to_all(x, axis_name, split_axis, concat_axis, *, axis_index_groups=None, tiled=False):
    x = lax.optimization_barrier(x)
    if split_axis == concat_axis:
        return x
    parts = jnp.moveaxis(x, split_axis, concat_axis - 1)
    return lax.optimization_barrier(lax.collapse(parts, concat_axis - 1, concat_axis + 1))[None]


def _as_if_routed_here(apply):
    """The tokens that were meant for each other rank's experts choose this rank's instead."""

    def shifted(plan, parameters, arrived):
        meant_for = jnp.arange(len(arrived.routes))[:, None] // plan.message_rows
        shift = (meant_for - lax.axis_index(plan.axis)) * len(parameters.down)
        routes = jnp.where(arrived.routes < 0, -1, arrived.routes - shift)
        return apply(plan, parameters, arrived._replace(routes=routes))

    return shifted


def _shuffled_scores(config, scores):
    """A router with random weights sends most tokens to the same few experts."""
    return scores + 1e3 * _noise(lax.iota(jnp.uint32, scores.size).reshape(scores.shape))


@contextlib.contextmanager
def local_collectives():
    """Every device seems to hold what this one holds, and routing is even."""
    collectives = mock.patch.multiple(
        lax,
        all_gather=_all_gather,
        psum_scatter=_psum_scatter,
        all_to_all=_all_to_all,
        ppermute=lambda x, *_: lax.optimization_barrier(x),
        pmax=lambda x, _: x,
    )
    experts = mock.patch.object(exchange._Plan, "apply", _as_if_routed_here(exchange._Plan.apply))
    with collectives, experts, mock.patch.object(router, "_in_best_groups", _shuffled_scores):
        yield


def compiled_filler(shapes, fill):
    """A function that gives arrays of these shapes. `fill(path, noise)` makes a shard."""

    def shard(path, like):
        shape = like.sharding.shard_shape(like.shape)
        places = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
        return fill(jax.tree_util.keystr(path), _noise(places + len(str(path)))).astype(like.dtype)

    def whole(like, own):
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, [own])

    with jax.set_mesh(jax.sharding.Mesh(jax.local_devices(), ("own",))):
        program = jax.jit(lambda: jax.tree.map_with_path(shard, shapes)).lower().compile()
    return lambda: jax.tree.map(whole, shapes, program())


def _noise(places):
    """Even, with a variance of 1. A hash compiles much faster than JAX's generator."""
    for _ in range(3):
        places = (places ^ places >> 15) * jnp.uint32(0x2C1B3C6D)
    return (places / 2.0**32 - 0.5) * 12**0.5


def measured_work(program, run):
    """The milliseconds of all kernels and of each instruction, and how often each loop repeats.

    An instruction's time is for one pass through the loops whose length the compiler knows.
    """
    times, launches = _profile(run)
    parsed = Program(program.as_text())
    totals, counts, repeats = collections.Counter(), collections.Counter(), {}
    for instruction, operands, count in parsed.walk():
        key = signature(instruction, operands)
        if instruction.name in times:
            totals[key] += times[instruction.name]
            counts[key] += count
        if instruction.opcode == "while" and "known_trip_count" not in instruction.attributes:
            body = parsed.computations[instruction.called[0]].values()
            passes = max((launches[x.name] for x in body if x.opcode == "fusion"), default=0)
            repeats[key] = passes / (count * instruction.trips)
    each = {key: total / counts[key] for key, total in totals.items()}
    return {"milliseconds": times.total(), "instructions": each, "repeats": repeats}


def signature(instruction, operands):
    """What an instruction has in common with its twin in the program that has real collectives."""
    origin = re.search(r'op_name="(.*?)"', instruction.attributes)
    origin = origin[1] if origin else ""
    if instruction.opcode == "while":
        return f"while {origin}"
    arrays = sorted(f"{x.dtype}:{x.size}" for x in (*operands, *instruction.results))
    return " ".join([instruction.opcode, origin, *arrays])


def _profile(run):
    times, launches = collections.Counter(), collections.Counter()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:") and line.name.startswith("Stream"):
                for event in line.events:
                    name = dict(event.stats).get("hlo_op")
                    times[name] += event.duration_ns / 1e6
                    launches[name] += 1
    return times, launches
