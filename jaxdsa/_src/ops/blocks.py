"""How the XLA paths keep memory linear: blocks of queries, and windows of each query's keys."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.sequence.selection import Ranges, Selection, used_span

State = TypeVar("State")

_BLOCK_BYTES = 1_000_000_000
_RANGE_WINDOW = 512
_SHORTEST_WINDOW = 32


def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """With `a` rounded to the type of `b`, as the matrix units want, and summed in float32."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=wide_type(b.dtype))


def scan_queries(
    body: Callable[[State, Any], tuple[State, Any]],
    state: State,
    inputs: Any,
    query_bytes: int,
    most: int = 256,
) -> tuple[State, Any]:
    """`lax.scan` over blocks of the leaves' first axis, sized by the bytes that a query needs.

    Integers are padded with -1, so that padded queries select nothing.
    """
    count = len(jax.tree.leaves(inputs)[0])
    # Even a short input takes several blocks, and so never has all its gathered keys at once.
    largest = max(1, min(_BLOCK_BYTES // query_bytes, -(-count // 8), most))
    blocks = -(-count // 2 ** (largest.bit_length() - 1))
    size = -(-count // blocks)

    def split(x: jax.Array) -> jax.Array:
        padding = [(0, blocks * size - count)] + [(0, 0)] * (x.ndim - 1)
        fill = -1 if jnp.issubdtype(x.dtype, jnp.integer) else 0
        return jnp.pad(x, padding, constant_values=fill).reshape(blocks, size, *x.shape[1:])

    state, outputs = lax.scan(body, varying_like(state, inputs), jax.tree.map(split, inputs))
    return state, jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], outputs)


class Window(NamedTuple):
    """Some of the keys of n queries."""

    ids: jax.Array  # [n, width] rows, -1 for none.
    slots: jax.Array | None  # Where they stand in the list, or None if this is the whole list.

    @property
    def valid(self) -> jax.Array:
        return self.ids >= 0

    def gather(self, rows: jax.Array) -> jax.Array:
        rows = jnp.asarray(rows)  # Outside `jit`, a residual can still be NumPy's.
        return rows.at[self.ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def add_to(self, rows: jax.Array, update: jax.Array, repeatable: bool) -> jax.Array:
        ids = self.ids
        if repeatable:  # A GPU adds several updates to one row in any order.
            ids, update = _one_for_each_row(ids.ravel(), lax.collapse(update, 0, 2))
        return rows.at[ids].add(update, mode="drop", wrap_negative_indices=False)

    def read(self, per_slot: jax.Array) -> jax.Array:
        if self.slots is None:
            return per_slot
        return jnp.take_along_axis(per_slot, self.slots, axis=1, mode="clip")

    def write(self, per_slot: jax.Array, values: jax.Array) -> jax.Array:
        if self.slots is None:
            return values
        return per_slot.at[jnp.arange(len(values))[:, None], self.slots].set(values, mode="drop")


def _one_for_each_row(ids: jax.Array, updates: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sorts the updates, and sums those of each row into its last. The others get id -1."""
    order = jnp.argsort(ids, stable=True)
    ids = ids[order]

    def join(earlier: Any, later: Any) -> Any:
        return later[0], later[1] + jnp.where((earlier[0] == later[0])[:, None], earlier[1], 0)

    _, sums = lax.associative_scan(join, (ids, updates[order]))
    return jnp.where(ids == jnp.append(ids[1:], -1), -1, ids), sums


def window_width(selection: Selection) -> int:
    listed = 0 if selection.indices is None else selection.indices.shape[-1]
    if selection.usual_count is not None:
        listed = min(listed, max(selection.usual_count // 2, _SHORTEST_WINDOW))
    return max(listed, min(sum(selection.longest_ranges), _RANGE_WINDOW))


def fold_windows(
    visit: Callable[[State, Window], State], state: State, selection: Selection
) -> State:
    """Visits a block's keys window by window, only as far as its busiest query needs."""
    indices, width = selection.indices, window_width(selection)
    if indices is not None and not selection.ranges and width == indices.shape[1]:
        return visit(state, Window(indices, None))

    # A query's keys are the used part of its list, then each of its ranges.
    runs = [(start, stop - start) for start, stop in selection.ranges]
    if indices is not None:
        runs.insert(0, used_span(indices >= 0))

    def step(number: jax.Array, state: State) -> State:
        place = number * width + jnp.arange(width, dtype=jnp.int32)[None]
        ids, slots = jnp.int32(-1), None
        for run, (start, count) in enumerate(runs):
            rows = start[:, None] + place
            if indices is not None and run == 0:
                slots, rows = rows, jnp.take_along_axis(indices, rows, axis=1, mode="clip")
            ids = jnp.where((place >= 0) & (place < count[:, None]), rows, ids)
            place = place - count[:, None]
        return visit(state, Window(ids, slots))

    most = jnp.max(sum(count for _, count in runs))
    return lax.fori_loop(0, -(-most // width), step, varying_like(state, selection))


def fold_tiles(
    visit: Callable[[State, jax.Array, Ranges], State],
    state: State,
    ranges: Ranges,
    keys: int,
    width: int,
) -> State:
    """Folds `visit(state, first key, ranges within the tile)` over the tiles that a block sees."""
    start, stop = ranges
    lowest, highest = (
        jnp.where(start < stop, start, keys).min(),
        jnp.where(start < stop, stop, 0).max(),
    )

    def step(number: jax.Array, state: State) -> State:
        # The last tile is moved back to fit, and leaves out what the one before has held.
        edge = lowest + number * width
        first = jnp.minimum(edge, keys - width)
        low, high = (jnp.clip(bound, edge, first + width) - first for bound in ranges)
        return visit(state, first, (low, high))

    return lax.fori_loop(0, -((lowest - highest) // width), step, varying_like(state, ranges))
