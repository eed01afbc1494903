"""Layouts: which row of the original order each rank stores in each slot.

In every layout a rank's rows ascend, so a range of rows is a range of slots on every rank.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.base.arrays import numpy_for
from jaxdsa._src.base.checks import Shapes, check_choice, check_integer, check_values

LayoutName = Literal["zigzag", "zigzag_per_document", "contiguous"]
Tree = TypeVar("Tree")
Array = Any  # NumPy's or JAX's.


class Placement(Protocol):
    """What the exchanges need to know of where rows are stored. `Layout` explains each part."""

    @property
    def num_shards(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def shard_length(self) -> int: ...
    def rows(self, rank: Array) -> Array: ...
    def locate(self, rows: Array) -> tuple[Array, Array]: ...
    def stored_rows(self) -> Array: ...
    def storage_places(self) -> Array: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Rows of `length` tokens on `num_shards` ranks. Arrays have a batch axis, which may be 1."""

    name: str = dataclasses.field(metadata={"static": True})
    num_shards: int = dataclasses.field(metadata={"static": True})
    length: int = dataclasses.field(metadata={"static": True})
    offsets: Array | None = None  # [B, stretches + 1], from 0 to `length`.

    @property
    def shard_length(self) -> int:
        return self.length // self.num_shards

    @property
    def most_pieces(self) -> int:
        """The most runs of consecutive rows that a rank can hold."""
        stretches = 1 if self.offsets is None else self.offsets.shape[1] - 1
        return 1 if self.name == "contiguous" else 2 * stretches

    def rows(self, rank: Array, slots: Array | None = None) -> Array:
        """The rows [B, ...] in a rank's slots: all of them by default."""
        xp = numpy_for(rank, slots, self.offsets)
        if slots is None:
            slots = xp.arange(self.shard_length, dtype=np.int32)[None]
        if self.name == "contiguous":
            return rank * self.shard_length + slots
        start, piece = self._stretch_of(slots * self.num_shards)
        inside = slots - start // self.num_shards
        pieces_before = xp.where(inside < piece, rank, 2 * self.num_shards - 2 - rank)
        return start + pieces_before * piece + inside

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """The rank and the slot of rows [B, ...]."""
        if self.name == "contiguous":
            return rows // self.shard_length, rows % self.shard_length
        xp = numpy_for(rows, self.offsets)
        start, piece = self._stretch_of(rows)
        number, inside = xp.divmod(rows - start, xp.maximum(piece, 1))
        back = number >= self.num_shards
        rank = xp.where(back, 2 * self.num_shards - 1 - number, number)
        return rank, start // self.num_shards + xp.where(back, piece, 0) + inside

    def stored_rows(self, xp: Any = jnp) -> Array:
        """[B, length]: the row in each slot of the ranks' shards, laid end to end."""
        place = xp.arange(self.length, dtype=np.int32)[None]
        return self.rows(place // self.shard_length, place % self.shard_length)

    def storage_places(self, xp: Any = jnp) -> Array:
        """The inverse of `stored_rows`."""
        rank, slot = self.locate(xp.arange(self.length, dtype=np.int32)[None])
        return rank * self.shard_length + slot

    def _stretch_of(self, rows: Array) -> tuple[Array, Array]:
        """The first row of the stretch that is cut into 2N pieces, and the length of those."""
        if self.offsets is None:
            return 0, self.length // (2 * self.num_shards)
        after = count_below(self.offsets[:, :-1], rows + 1)
        start, stop = (take_rows(self.offsets, after + step) for step in (-1, 0))
        return start, (stop - start) // (2 * self.num_shards)


def make_layout(name: str, num_shards: int, length: int, document_offsets: Array | None) -> Layout:
    """A `Layout` from a user's arguments, which it checks."""
    check_choice("layout", name, get_args(LayoutName))
    multiple = length_multiple(name, check_integer("num_shards", num_shards))
    if length % multiple:
        raise ValueError(
            f"The {name!r} layout on {num_shards} shards needs a length that is a multiple of "
            f"{multiple}, got {length}. Pad to {length + -length % multiple} tokens, with segment "
            "id 0 on the padding."
        )
    if name != "zigzag_per_document":
        return Layout(name, num_shards, length)
    if document_offsets is None:
        raise ValueError(
            "The 'zigzag_per_document' layout needs document_offsets [B, capacity + 1]. "
            "Get them from jaxdsa.pack_documents or jaxdsa.segments_from_cu_seqlens."
        )
    Shapes().check("document_offsets", document_offsets, "B capacity+1", "integer")
    check_offsets("document_offsets", document_offsets, length)
    check_values(
        (document_offsets % multiple == 0).all(),
        f"document_offsets must be multiples of {multiple}, twice the number of shards. "
        "Pad each document at its end, as jaxdsa.pack_documents does.",
        document_offsets,
    )
    xp = numpy_for(document_offsets)
    offsets = document_offsets.astype(np.int32)
    # What follows the last offset is one more stretch.
    offsets = xp.concatenate([offsets, xp.full_like(offsets[:, :1], length)], axis=1)
    return Layout(name, num_shards, length, offsets)


def length_multiple(name: str, num_shards: int) -> int:
    return num_shards if name == "contiguous" else 2 * num_shards


def check_offsets(name: str, offsets: Array, length: int) -> None:
    check_values((offsets[..., 0] == 0).all(), f"{name} must start at 0.", offsets)
    check_values(
        (offsets[..., 1:] >= offsets[..., :-1]).all(),
        f"{name} must not fall. To fill a fixed capacity, repeat the last one.",
        offsets,
    )
    check_values(
        (offsets <= length).all(),
        f"{name} must not pass the end of the row, at {length}. Use a longer row.",
        offsets,
    )


def take_rows(x: Array, rows: Array) -> Array:
    """`x[b, rows[b]]`, where either batch axis may be 1."""
    return _per_batch_row(lambda xp, x, rows: xp.take(x, rows, axis=0, mode="clip"), x, rows)


def count_below(ascending: Array, values: Array) -> Array:
    """For each of `values[b]`, how many of `ascending[b]` are smaller."""

    def search(xp: Any, row: Array, values: Array) -> Array:
        # As a loop, a GPU would launch kernels for each of its steps.
        return xp.searchsorted(row, values, **({"method": "scan_unrolled"} if xp is jnp else {}))

    return _per_batch_row(search, ascending, values).astype(np.int32)


def _per_batch_row(function: Callable[[Any, Array, Array], Array], a: Array, b: Array) -> Array:
    xp = numpy_for(a, b)
    a, b = (xp.broadcast_to(x, (max(len(a), len(b)), *x.shape[1:])) for x in (a, b))
    if xp is jnp:
        return jax.vmap(lambda a, b: function(jnp, a, b))(a, b)
    return np.stack([function(np, *pair) for pair in zip(a, b, strict=True)])


def to_layout(
    tree: Tree,
    num_shards: int,
    *,
    layout: LayoutName = "zigzag",
    document_offsets: Array | None = None,
    shard: int | None = None,
) -> Tree:
    """Reorders tokens so that splitting axis 1 evenly gives each rank its shard.

    Args:
      tree: Arrays [B, T, ...] in original order. NumPy arrays stay NumPy arrays.
      num_shards: The size of the context axis.
      layout: As in `ContextParallel`.
      document_offsets: [B, capacity + 1], for `"zigzag_per_document"`.
      shard: If given, returns only that rank's shard, [B, T / num_shards, ...].
    """
    if shard is not None and check_integer("shard", shard, minimum=0) >= num_shards:
        raise ValueError(f"shard must be below num_shards = {num_shards}, got {shard}.")
    order = Layout.stored_rows if shard is None else lambda layout, _: layout.rows(shard)
    return _reorder(tree, order, layout, num_shards, document_offsets)


def from_layout(
    tree: Tree,
    num_shards: int,
    *,
    layout: LayoutName = "zigzag",
    document_offsets: Array | None = None,
) -> Tree:
    """Undoes `to_layout` with the same arguments."""
    return _reorder(tree, Layout.storage_places, layout, num_shards, document_offsets)


def check_token_array(name: str, x: Any) -> None:
    if not hasattr(x, "shape") or len(x.shape) < 2:
        seen = getattr(x, "shape", type(x).__name__)
        raise ValueError(f"{name} must hold arrays [B, T, ...], got {seen}. Add a batch axis.")


def _reorder(
    tree: Tree,
    order: Callable[[Layout, Any], Array],
    name: str,
    num_shards: int,
    offsets: Array | None,
) -> Tree:
    def reorder(x: Array) -> Array:
        check_token_array("tree", x)
        rows = order(make_layout(name, num_shards, x.shape[1], offsets), numpy_for(x, offsets))
        if len(rows) not in (1, len(x)):
            raise ValueError(f"document_offsets has {len(rows)} rows, but an array has {len(x)}.")
        sharding = jax.typeof(x).sharding if isinstance(x, jax.Array) else None
        if sharding is not None and any(sharding.spec):
            return x.at[np.arange(len(x))[:, None], rows].get(out_sharding=sharding)
        return take_rows(x, rows)

    return jax.tree.map(reorder, tree)
