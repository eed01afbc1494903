"""Putting a stacked parameter on its devices, one stored tensor at a time.

Kernels are stored transposed, and NumPy is many times slower at transposing than a disk is at
reading. An accelerator therefore gets the bytes as they are stored, and transposes and casts them
itself. On a CPU, threads do it in tiles that fit the cache.
"""

import concurrent.futures
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Place = tuple[int, ...]

_SMALL = 2**20  # For fewer values than this, compiling a program costs more than it saves.
_TILE, _PADDING = 256, 32
_MOST_THREADS = 8
_ALIGNMENT = 64  # JAX's CPU backend takes over a buffer that is so aligned, without a copy.


def place_parameter(
    like: jax.ShapeDtypeStruct,
    sharding: jax.sharding.Sharding | None,
    depth: int,
    read: Callable[[Place], np.ndarray],
) -> jax.Array:
    """`read` gives the entry at a place of the first `depth` axes, usually as a view of a file.

    It is called once for each entry that this process holds a part of, and only that part is used.
    """
    whole = tuple(range(size) for size in like.shape)
    holders: dict[tuple[range, ...], list[jax.Device | None]] = {whole: [None]}
    if sharding is not None:
        holders = {}
        for device, index in sharding.addressable_devices_indices_map(like.shape).items():
            ranges = tuple(axis[part] for axis, part in zip(whole, index or (), strict=True))
            holders.setdefault(ranges, []).append(device)

    with jax.set_mesh(None):  # Each shard is made on its one device.
        shards = {
            ranges: _new_shard(tuple(map(len, ranges)), like.dtype, devices[0])
            for ranges, devices in holders.items()
        }
        users: dict[Place, list[tuple[range, ...]]] = {}
        for ranges in holders:
            for place in itertools.product(*ranges[:depth]):
                users.setdefault(place, []).append(ranges)
        for place, wanted in users.items():
            entry = read(place)
            for ranges in wanted:
                within = tuple(n - axis.start for n, axis in zip(place, ranges, strict=False))
                part = tuple(slice(axis.start, axis.stop) for axis in ranges[depth:])
                shards[ranges].put(within, entry[part])
        arrays = [
            jax.device_put(shards[ranges].values, device)
            for ranges, devices in holders.items()
            for device in devices
        ]
    if sharding is None:
        return arrays[0]
    return jax.make_array_from_single_device_arrays(like.shape, sharding, arrays)


class HostShard:
    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        size = math.prod(shape) * dtype.itemsize
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        self.values = memory[start : start + size].view(dtype).reshape(shape)

    def put(self, place: Place, entry: np.ndarray) -> None:
        copy_in_tiles(self.values[place], entry)


class DeviceShard:
    def __init__(self, shape: Sequence[int], dtype: np.dtype, device: jax.Device | None) -> None:
        self._device = device
        with jax.default_device(device):
            self.values = jnp.zeros(shape, dtype, device=device)

    def put(self, place: Place, entry: np.ndarray) -> None:
        transposes = _is_transposed(entry)
        stored = jax.device_put(
            np.ascontiguousarray(entry.T if transposes else entry), self._device
        )
        # Waiting for the last entry only now overlaps the two, and bounds what is in flight.
        self.values = _with_entry(self.values.block_until_ready(), stored, place, transposes)


def copy_in_tiles(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source`, quickly even if the source is a transposed view."""
    if source.ndim != 2 or source.size < _TILE**2:
        target[...] = source
        return
    bits = f"u{source.itemsize}"  # NumPy copies its own types faster than bfloat16.
    if source.dtype == target.dtype:
        source, target = source.view(bits), target.view(bits)

    def copy_rows(row: int) -> None:
        rows = slice(row, row + _TILE)
        if not _is_transposed(source):
            target[rows] = source[rows]
            return
        # Rows whose length is a power of two compete for the same lines of the cache. Going
        # through a buffer with slightly longer rows is eight times as fast.
        buffer = np.empty((_TILE, _TILE + _PADDING), bits)
        for column in range(0, source.shape[1], _TILE):
            tile = source[rows, column : column + _TILE].T
            staged = buffer[: tile.shape[0], : tile.shape[1]]
            staged[...] = tile.view(bits)
            target[rows, column : column + _TILE] = staged.view(source.dtype).T

    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        list(threads.map(copy_rows, range(0, len(source), _TILE)))


def _new_shard(
    shape: Sequence[int], dtype: np.dtype, device: jax.Device | None
) -> HostShard | DeviceShard:
    platform = jax.default_backend() if device is None else device.platform
    if platform == "cpu" or math.prod(shape) < _SMALL:
        return HostShard(shape, dtype)
    return DeviceShard(shape, dtype, device)


def _is_transposed(array: np.ndarray) -> bool:
    return array.ndim == 2 and array.strides[0] < array.strides[1]


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _with_entry(shard: jax.Array, stored: jax.Array, place: Place, transposes: bool) -> jax.Array:
    entry = (stored.T if transposes else stored).astype(shard.dtype)
    start = (*place, *[0] * entry.ndim)
    return lax.dynamic_update_slice(shard, lax.broadcast_to_rank(entry, shard.ndim), start)
