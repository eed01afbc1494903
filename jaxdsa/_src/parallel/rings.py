"""An all-gather and its transpose by `ppermute`, in a ring of two levels as in LoongTrain.

One flat ring would leave each machine by a single link. Here every rank fetches the shards of the
ranks at its place in the other machines over its own link, and then shares them within its machine.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.parallel.layouts import take_rows
from jaxdsa._src.parallel.shards import Shards

_MOST_RANKS_UNROLLED = 16  # With 64, a layer takes several times as long to compile.


def ranks_in_a_machine(axis: str, count: int) -> int:
    """Guesses how many ranks along `axis` share a machine.

    The guess is right if the mesh holds the devices in JAX's order. A wrong one costs only time.
    """
    mesh, devices = jax.sharding.get_abstract_mesh(), jax.devices()
    if axis not in mesh.shape:
        return count
    machines = len({getattr(device, "slice_index", 0) for device in devices})
    stride = math.prod(mesh.axis_sizes[mesh.axis_names.index(axis) + 1 :])
    return count if machines == 1 else math.gcd(count, max(len(devices) // machines // stride, 1))


class _Ring(NamedTuple):
    """A ring of `size` ranks that are `stride` apart. All such rings move at once."""

    shards: Shards
    size: int
    stride: int

    def place(self, hops_back: Any) -> jax.Array:
        return (self.shards.rank // self.stride - hops_back) % self.size

    def pass_on(self, x: jax.Array) -> jax.Array:
        span = self.size * self.stride
        pairs = [(r, r - r % span + (r + self.stride) % span) for r in range(self.shards.count)]
        return lax.ppermute(x, self.shards.axis, pairs)

    def gather(self, own: jax.Array) -> jax.Array:
        """[B, S, ...] to [B, size * S, ...]."""

        def keep(hop: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            arrived = self.pass_on(carry[1])
            return carry[0].at[:, self.place(hop)].set(arrived), arrived

        stored = jnp.broadcast_to(own[:, None], (len(own), self.size, *own.shape[1:]))
        return lax.collapse(self._hops(keep, (stored, own))[0], 1, 3)

    def sum_scatter(self, term_for: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """The sum of all ranks' terms for this one's place."""

        def add(hop: jax.Array, sums: jax.Array) -> jax.Array:
            return self.pass_on(sums) + term_for(self.place(hop + 1))

        return self._hops(add, term_for(self.place(1)))

    def _hops(self, hop: Callable[[Any, Any], Any], start: Any) -> Any:
        """Hops are unrolled, since XLA overlaps a loop's transfers only with that loop's work."""
        unroll = self.shards.count <= _MOST_RANKS_UNROLLED
        return lax.fori_loop(1, self.size, hop, start, unroll=unroll)


def _levels(shards: Shards) -> tuple[_Ring, _Ring]:
    """The ring within a machine, and the ring across machines."""
    size = shards.ranks_per_machine
    return _Ring(shards, size, 1), _Ring(shards, shards.count // size, size)


def ring_gather(shards: Shards, shard: jax.Array) -> jax.Array:
    """The whole array in original order."""
    (within, across), length = _levels(shards), shard.shape[1]
    stored = within.gather(across.gather(varying_like(shard, shards.rank)))
    owner, slot = jnp.divmod(shards.layout.storage_places(), length)
    machine, place = jnp.divmod(owner, within.size)
    return take_rows(stored, (place * across.size + machine) * length + slot)


def ring_sum_scatter(shards: Shards, whole: jax.Array) -> jax.Array:
    """This rank's shard of the sum over all ranks."""
    (within, across), rows = _levels(shards), shards.layout.stored_rows()
    rows = rows.reshape(len(rows), across.size, within.size, -1)
    sums = within.sum_scatter(lambda place: take_rows(whole, lax.collapse(rows[:, :, place], 1)))
    sums = sums.reshape(len(sums), across.size, -1, *sums.shape[2:])
    return across.sum_scatter(lambda machine: sums[:, machine])
