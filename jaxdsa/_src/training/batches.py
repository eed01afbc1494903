"""From rows of coded tokens to batches on the devices.

A code is a token and its role. Whatever the data, a row is one array of codes.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.parallel.layouts import to_layout
from jaxdsa._src.parallel.packing import Strategy, pack_documents

PADDING, FIRST, READ, TRAINED = range(4)  # A document's first token is never predicted.
LazyRow = Callable[[], np.ndarray]


class Cursor(NamedTuple):
    """How far training has read: whole groups of rows, then rows of the next group."""

    groups: int = 0
    rows: int = 0


class Batch(NamedTuple):
    """Arrays are [micro-batches, rows, ...], and stored in the layout."""

    tokens: Any
    segment_ids: Any
    counted: Any  # [..., T, depths]: whether the token 1, 2, ... further on is trained on.
    document_offsets: Any


def coded(tokens: Any, roles: Any) -> Any:
    return (np.asarray(tokens, np.int32) << 2 | roles).astype(np.int32)


def split_codes(codes: Any) -> tuple[Any, Any]:
    return codes >> 2, codes & 3


def pack(
    pieces: Iterable[np.ndarray], length: int, padded_to: int, strategy: Strategy, *, limited: bool
) -> np.ndarray:
    """Each piece takes a multiple of `padded_to` tokens: 1, or an even number."""
    return pack_documents(
        pieces,
        length,
        num_shards=max(padded_to // 2, 1),
        layout="zigzag_per_document" if padded_to > 1 else "contiguous",
        capacity=_capacity(length) if limited else None,
        strategy=strategy,
    ).tokens


def _capacity(length: int) -> int:
    return max(length // 8, 1)


@dataclasses.dataclass(frozen=True)
class Feeder:
    rows: int  # In a micro-batch.
    length: int
    padded_to: int
    depths: int
    cp: ContextParallel
    mesh: jax.sharding.Mesh

    def shapes(self, micro_batches: int) -> Batch:
        def of(x: np.ndarray, context: str | None) -> jax.ShapeDtypeStruct:
            sharding = jax.NamedSharding(self.mesh, jax.P(None, self.cp.batch_axis, context))
            shape = micro_batches, self.rows, *x.shape[1:]
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)

        *per_token, offsets = self._empty_row
        shapes = [of(x, self.cp.axis_name) for x in per_token]
        return Batch._make([*shapes, None if offsets is None else of(offsets, None)])

    def batch(self, rows: Sequence[LazyRow], micro_batches: int) -> Batch:
        """A process reads only its own devices' rows. Rows that are missing are padding."""

        @functools.cache
        def stored(number: int) -> Batch:
            return self._stored(rows[number]()) if number < len(rows) else self._empty_row

        def shard(field: int, index: tuple[slice, ...]) -> np.ndarray:
            numbers = np.arange(micro_batches * self.rows).reshape(micro_batches, -1)[index[:2]]
            parts = [stored(number)[field][(0, *index[2:])] for number in numbers.ravel().tolist()]
            return np.reshape(parts, (*numbers.shape, *parts[0].shape))

        return Batch._make(
            x and jax.make_array_from_callback(x.shape, x.sharding, functools.partial(shard, n))
            for n, x in enumerate(self.shapes(micro_batches))
        )

    @functools.cached_property
    def _empty_row(self) -> Batch:
        return self._stored(np.zeros(self.length, np.int32))

    def _stored(self, codes: np.ndarray) -> Batch:
        """Arrays [1, ...]."""
        tokens, roles = split_codes(codes)
        ids = np.where(roles == PADDING, 0, np.cumsum(roles == FIRST, dtype=np.int32))
        trained_in = np.pad(
            np.where(roles == TRAINED, ids, -1), (0, self.depths), constant_values=-1
        )
        counted = [trained_in[n + 1 :][: self.length] == ids for n in range(self.depths)]
        offsets = None
        if self.cp.layout == "zigzag_per_document":
            starts, end = np.flatnonzero(roles == FIRST), len(np.trim_zeros(roles, "b"))
            offsets = np.full(
                (1, _capacity(self.length) + 1), end + -end % self.padded_to, np.int32
            )
            offsets[0, : len(starts)] = starts
        per_token = tokens[None], ids[None], np.stack(counted, axis=-1)[None]
        ranks = self.mesh.shape[self.cp.axis_name]
        return Batch(
            *to_layout(per_token, ranks, layout=self.cp.layout, document_offsets=offsets), offsets
        )
