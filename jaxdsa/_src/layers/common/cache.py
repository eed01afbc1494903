"""What a layer remembers of the tokens so far, and the way to append more."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.checks import Shapes, as_indices, check_integer, check_values
from jaxdsa._src.layers.common.layer import AttentionAux, Layer, on_this_rank
from jaxdsa._src.parallel.context import run_sharded, whole_rows
from jaxdsa._src.parallel.layouts import take_rows
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Ranges

_ROW_MULTIPLE = 128  # Kernels would copy a cache to pad it.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """A pytree of fixed shapes. Each array's first axis is the batch.

    Attributes:
      lengths: int32 [B]: how many tokens each row holds.
      arrays: The layer's own. A model has an entry for each layer.
      capacity: The most tokens that a row can hold.
    """

    lengths: jax.Array
    arrays: Any
    capacity: int = dataclasses.field(metadata={"static": True})


class Slot(NamedTuple):
    """One array of a cache, without its batch axis."""

    shape: tuple[int, ...]
    pattern: str = "B"
    is_wide: bool = False
    dtype: Any = None  # If it does not follow the computation's.

    @classmethod
    def of_rows(cls, count: int, *shape: int, pattern: str = "B") -> "Slot":
        return cls((count + -count % _ROW_MULTIPLE, *shape), pattern)


class Appending(NamedTuple):
    """Where new tokens go. A row's real ones come first."""

    before: jax.Array  # [B, 1]
    real: jax.Array  # [B, T]

    @classmethod
    def to(cls, cache: Cache, lengths: jax.Array, tokens: int) -> "Appending":
        return cls(cache.lengths[:, None], jnp.arange(tokens)[None] < lengths[:, None])

    @property
    def after(self) -> jax.Array:
        return self.before + self.real.sum(axis=1, keepdims=True, dtype=jnp.int32)

    @property
    def positions(self) -> jax.Array:
        return self.before + jnp.arange(self.real.shape[1], dtype=jnp.int32)[None]

    def visible(self, rows: int, *, window: int | None = None, ratio: int = 1) -> Ranges:
        """Among so many `rows`. Padding sees none, and neither bound ever falls."""
        stop = jnp.minimum(jnp.minimum(self.positions + 1, self.after) // ratio, rows)
        return jnp.where(self.real, jnp.maximum(stop - (window or rows), 0), stop), stop

    def written(self, cached: jax.Array, new: jax.Array) -> jax.Array:
        return write_rows(cached, new, self.positions, self.real)

    def joined(self, tail: jax.Array, new: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The last few tokens followed by the new ones, and the last few of those."""
        both = jnp.concatenate([tail, new], axis=1)
        last = self.after - self.before + jnp.arange(tail.shape[1], dtype=jnp.int32)[None]
        return both, take_rows(both, last)


def write_rows(cached: jax.Array, new: jax.Array, rows: jax.Array, used: jax.Array) -> jax.Array:
    rows, batch = jnp.where(used, rows, cached.shape[1]), jnp.arange(len(cached))[:, None]
    return cached.at[batch, rows].set(new.astype(cached.dtype), mode="drop")


def checked_lengths(lengths: Any, cache: Cache, batch: int, tokens: int) -> jax.Array:
    if not isinstance(cache, Cache):
        raise ValueError(f"cache must come from init_cache, got {type(cache).__name__}.")
    if len(cache.lengths) != batch:
        raise ValueError(f"The cache has {len(cache.lengths)} rows, and the input {batch}.")
    if lengths is None and tokens > cache.capacity:
        raise ValueError(f"{tokens} tokens are past the cache's capacity of {cache.capacity}.")
    if lengths is None:
        lengths = jnp.full_like(cache.lengths, tokens)
    if isinstance(lengths, Sequence):
        lengths = jnp.asarray(lengths)
    shapes = Shapes()
    shapes.check("cache.lengths", cache.lengths, "B", "integer")
    shapes.check("lengths", lengths, "B", "integer")
    lengths = as_indices(lengths)
    within = ((lengths >= 0) & (lengths <= tokens)).all()
    check_values(within, f"lengths must be from 0 to the input's {tokens} tokens.", lengths)
    after = cache.lengths + lengths
    message = f"The rows' lengths would be past the cache's capacity of {cache.capacity}."
    check_values((after <= cache.capacity).all(), message, after)
    return lengths


class CachingLayer(Layer):
    """A subclass describes its cache in `_slots`, and does one rank's work in `_append`."""

    def init_cache(self, batch: int, capacity: int, *, dtype: Any = None) -> Cache:
        """An empty cache for `batch` rows of up to `capacity` tokens.

        Its `dtype` must be that of the computation: by default the layer's, or its parameters'.
        """
        batch, capacity = check_integer("batch", batch), check_integer("capacity", capacity)
        dtype = dtype or self.dtype or jnp.result_type(*jax.tree.leaves(self))
        wide, slots = wide_type(dtype), self._slots(capacity)
        zeros = {
            name: jnp.zeros((batch, *slot.shape), slot.dtype or (wide if slot.is_wide else dtype))
            for name, slot in slots.items()
        }
        patterns = "B", {name: slot.pattern for name, slot in slots.items()}
        arrays = jnp.zeros((batch, 1), jnp.int32), zeros
        lengths, zeros = run_sharded(_as_placed, whole_rows(self.cp), arrays, patterns, patterns)
        return Cache(lengths[:, 0], zeros, capacity)

    def extend(
        self, x: jax.Array, cache: Cache, lengths: Any = None
    ) -> tuple[jax.Array, AttentionAux, Cache]:
        """Appends tokens to each row's one document. Gives what a call gives, and the new cache.

        It computes no loss, and has no gradient. A row past the capacity raises `ValueError`; if
        the lengths are traced, its output is NaN. Donate the cache to update it in place.

        Args:
          x: [B, T, hidden], in original order: the context axis of `cp` splits nothing here.
          cache: From `init_cache`, or from the last `extend`.
          lengths: [B]: so many of each row's first tokens count. By default all do.
        """
        return self._extend(x, cache, lengths, None)

    def _extend(
        self, x: jax.Array, cache: Cache, lengths: Any, indices: jax.Array | None
    ) -> tuple[jax.Array, AttentionAux, Cache]:
        self._check_input(x, None)
        lengths, slots = checked_lengths(lengths, cache, *x.shape[:2]), self._slots(cache.capacity)
        structure, parameters, splits = self._flattened()
        dtype = jnp.dtype(self.dtype or jnp.result_type(x, *parameters))
        _check_fits(cache, slots, dtype)
        patterns = {name: slot.pattern for name, slot in slots.items()}
        new = Appending.to(cache, lengths, x.shape[1])
        y, aux, arrays = run_sharded(
            _on_one_rank,
            whole_rows(self.cp),
            (x.astype(dtype), new, indices, cache.arrays, parameters),
            ("B", "B", "B", patterns, splits),
            ("B", "B", patterns),
            structure=structure,
            plan=self._plan_to_append(dtype, selects=indices is None),
        )
        after = cache.lengths + lengths
        is_sound = (after <= cache.capacity) & (lengths >= 0) & (lengths <= x.shape[1])
        return (
            jnp.where(is_sound[:, None, None], y, jnp.nan),
            aux,
            Cache(after, arrays, cache.capacity),
        )

    def _slots(self, capacity: int) -> dict[str, Slot]:
        raise NotImplementedError

    def _plan_to_append(self, dtype: Any, *, selects: bool) -> Any:
        raise NotImplementedError

    def _append(
        self, shards: Shards, x: jax.Array, new: Appending, indices: Any, cached: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux, dict[str, jax.Array]]:
        """The output of this rank's heads, and the cache's arrays. `x` holds zeros on padding."""
        raise NotImplementedError


def _check_fits(cache: Cache, slots: dict[str, Slot], dtype: Any) -> None:
    if not isinstance(cache.arrays, dict) or cache.arrays.keys() != slots.keys():
        raise ValueError(
            "The cache is another kind of layer's. Make one with this one's init_cache."
        )
    for name, slot in slots.items():
        found = cache.arrays[name]
        # Inside the caller's `shard_map`, heads are a share.
        if "H" not in slot.pattern and found.shape[1:] != slot.shape:
            raise ValueError(
                f"The cache's {name} is {found.shape}; this layer needs [B, *{slot.shape}]."
            )
        if not (slot.is_wide or slot.dtype) and found.dtype != dtype:
            raise ValueError(
                f"The cache is {found.dtype}, not {dtype}. Give init_cache the computation's dtype."
            )


def _as_placed(_: Shards, *arrays: Any) -> Any:
    return arrays


def _on_one_rank(shards: Shards, *arguments: Any, structure: Any, plan: Any) -> Any:
    x, new, indices, cached, parameters = jax.lax.stop_gradient(arguments)
    layer, x = on_this_rank(shards, structure, parameters, x), jnp.where(new.real[..., None], x, 0)
    y, aux, cached = layer._append(shards, x, new, indices, cached, plan)
    return jax.lax.psum(y, shards.head_axes), aux, cached
