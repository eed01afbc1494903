"""A selection, split by the rank that holds each key."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Selection


class SelectionByOwner:
    """Sorts each list by where its rows are stored. A rank's share is then one run of the list,
    whatever the layout and the order given, and a hop skips the rest.
    """

    def __init__(self, selection: Selection, shards: Shards) -> None:
        self._selection, self._shards = selection, shards
        self.places = None
        if (rows := selection.indices) is not None:
            length = shards.layout.length
            owner, slot = shards.layout.locate(jnp.clip(rows, 0, length - 1))
            stored = owner * shards.layout.shard_length + slot
            places = jnp.where((rows >= 0) & (rows < length), stored, -1)
            self.places = jnp.sort(places, axis=-1, stable=False)

    def held_by(self, owner: jax.Array) -> Selection:
        """In slots of the owner's shard."""
        shards, length = self._shards, self._shards.layout.shard_length
        held = dataclasses.replace(
            self._selection,
            ranges=tuple(shards.slots_of(rows, owner) for rows in self._selection.ranges),  # type: ignore[misc]
            longest_ranges=tuple(min(size, length) for size in self._selection.longest_ranges),
        )
        if self.places is None:
            return held
        slots = self.places - owner * length
        return dataclasses.replace(
            held,
            indices=jnp.where((slots >= 0) & (slots < length), slots, -1),
            usual_count=-(-slots.shape[-1] // shards.count),
            maybe_shuffled=False,
        )
