"""Exact top-k by radix select, most significant digit first, with digits of 11 bits.

A block is one warpgroup, and takes one query at a time. Each pass builds a histogram in SMEM and
scans it, first over the ranks and then, if they tie, over the rows. It stops once the count is
exact, and a last pass compacts the kept rows in order. Reading the scores again bounds it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common import ptx
from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.tiles import load_small, sm_count

KEY_ALIGNMENT = 16  # A query's ranks are read from a multiple of this on.
_BLOCKS_PER_SM = 4
_DIGIT_BITS = ptx.SCAN_TILE.bit_length() - 1  # The histogram is one scan tile.
_LAST = np.uint32(2**32 - 1)


class Best(NamedTuple):
    """Each query's best candidates so far, in no order."""

    ranks: Any  # uint32 [N, width]; None if they are not needed.
    rows: Any  # int32 [N, width], -1 after the first `count`.
    count: Any  # [N]


class Candidates(NamedTuple):
    """Each query's newly scored keys."""

    ranks: Any  # [R, columns]. Query n has its ranks in row n % R.
    rows: Any  # [S]: each key's row in the original order.
    start: Any  # [N]: the range of keys.
    stop: Any
    shift: Any  # [N / R]: what to add to a key's number to get its column. A multiple of 16.


class _Tile(NamedTuple):
    ranks: jax.Array
    rows: jax.Array  # As uint32.
    real: jax.Array


Sweep = Callable[[Callable[[Any, _Tile], Any], Any, Any, Any], Any]


def radix_key(scores: jax.Array) -> jax.Array:
    """Unsigned integers that fall as scores rise. Both zeros tie, and so do NaN and -inf."""
    lowest = float(jnp.finfo(jnp.float32).min)
    scores = jnp.where(scores == 0, 0.0, jnp.where(scores > lowest, scores, lowest))
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    return jnp.where(scores < 0, bits, bits ^ 0x7FFFFFFF)


def keep_best(
    new: Candidates,
    old: Best | None,
    queries: jax.Array,
    ranks: Ref | None,
    rows: Ref,
    *,
    topk: int,
    barrier: Callable[[], None],
) -> None:
    """Writes the best `topk` of `old` and `new` for the range `queries`, in the order given."""
    blocks = min(_BLOCKS_PER_SM * sm_count(), len(new.start))

    def indexer_select(
        new: Candidates,
        old: Best | None,
        queries: Ref,
        ranks: Ref,
        rows: Ref,
        bins: Ref,
        warp_sums: Ref,
    ) -> None:
        first = queries[0] + lax.axis_index("block")

        @pl.loop(0, lax.div(queries[1] - first + blocks - 1, blocks))
        def _(iteration: jax.Array) -> None:
            query = first + iteration * blocks
            sweep, count = _sweep_of(new, old, query)
            last_rank, last_row = _find_threshold(sweep, count, topk, bins, warp_sums, barrier)

            def append(filled: jax.Array, tile: _Tile) -> jax.Array:
                tied = (tile.ranks == last_rank) & (tile.rows <= last_row)
                kept = tile.real & ((tile.ranks < last_rank) | tied)
                places, added = ptx.prefix_sum(warp_sums, kept.astype(jnp.int32))
                places = jnp.where(kept, places + (filled - 1), -1)
                ptx.scatter(rows.at[query], places, tile.rows)
                if ranks is not None:
                    ptx.scatter(ranks.at[query], places, tile.ranks)
                return filled + added

            sweep(append, jnp.int32(0), ptx.BLOCKED, False)

    pallas_kernel(
        indexer_select,
        scratch_types=[plgpu.SMEM((ptx.SCAN_TILE + 1,), jnp.int32), plgpu.SMEM((4,), jnp.int32)],
        grid=(blocks,),
        grid_names=("block",),
    )(new, old, queries, ranks, rows)


def _sweep_of(new: Candidates, old: Best | None, query: jax.Array) -> tuple[Sweep, Any]:
    """A fold over one query's candidates, and how many there are."""
    start, stop = new.start[query], new.stop[query]
    tile, place = lax.div(query, new.ranks.shape[0]), lax.rem(query, new.ranks.shape[0])
    sources: list[tuple[Any, ...]] = [(new.ranks.at[place], new.shift[tile], new.rows, start, stop)]
    if old is not None:
        sources.append((old.ranks.at[query], 0, old.rows.at[query], 0, old.count[query]))

    def sweep(visit: Callable[[Any, _Tile], Any], state: Any, layout: Any, backwards: Any) -> Any:
        for source in sources:
            state = _fold_tiles(visit, state, layout, backwards, *source)
        return state

    return sweep, sum(stop - start for *_, start, stop in sources)


def _fold_tiles(
    visit: Callable[[Any, _Tile], Any],
    state: Any,
    layout: Any,
    backwards: Any,
    ranks: Ref,
    shift: Any,
    rows: Ref,
    start: Any,
    stop: Any,
) -> Any:
    aligned = start & -KEY_ALIGNMENT

    def step(number: jax.Array, state: Any) -> Any:
        first = aligned + jnp.where(backwards, tiles - 1 - number, number) * ptx.SCAN_TILE
        place = plgpu.broadcasted_iota(jnp.int32, (ptx.SCAN_TILE,), 0, layout=layout)
        names = load_small(rows.at[pl.ds(first, ptx.SCAN_TILE)], layout)
        # It is aligned already, but the compiler must see that to load 16 bytes at a time.
        column = (first + shift) & -KEY_ALIGNMENT
        tile = _Tile(
            load_small(ranks.at[pl.ds(column, ptx.SCAN_TILE)], layout),
            lax.bitcast_convert_type(names, jnp.uint32),
            (place >= start - first) & (place < stop - first),
        )
        return visit(state, tile)

    tiles = jnp.where(start < stop, lax.div(stop - aligned + ptx.SCAN_TILE - 1, ptx.SCAN_TILE), 0)
    return lax.fori_loop(0, tiles, step, state)


def _find_threshold(
    sweep: Sweep,
    count: jax.Array,
    topk: int,
    bins: Ref,
    warp_sums: Ref,
    barrier: Callable[[], None],
) -> tuple[jax.Array, jax.Array]:
    """A bound on (rank, row) that exactly `min(count, topk)` candidates do not pass."""
    histogram = bins.at[: ptx.SCAN_TILE]

    def narrow(
        value_of: Callable[[_Tile], tuple[jax.Array, jax.Array]], wanted: Any, left: Any
    ) -> Any:
        """`wanted` of the `left` candidates in `[low, high]` are kept. Stops once that is all."""

        def next_digit(state: Any) -> Any:
            low, _, bits, wanted, _ = state
            shift = jnp.maximum(bits - _DIGIT_BITS, 0).astype(jnp.uint32)

            def count_tile(nothing: None, tile: _Tile) -> None:
                value, competes = value_of(tile)
                # A value below `low` wraps round to a digit for the spare bin.
                ptx.histogram_add(bins, jnp.where(competes, (value - low) >> shift, _LAST))

            store_small(
                histogram, plgpu.layout_cast(jnp.zeros(ptx.SCAN_TILE, jnp.int32), ptx.BLOCKED)
            )
            barrier()
            # The second sweep begins with what the first has left in the caches.
            sweep(count_tile, None, ptx.STRIPED, bits == 32 - _DIGIT_BITS)
            barrier()
            counts = load_small(histogram, ptx.BLOCKED)
            reached, _ = ptx.prefix_sum(warp_sums, counts)
            short, started = reached < wanted, reached - counts < wanted
            digit, before, through = (
                ptx.prefix_sum(warp_sums, terms)[1]
                for terms in (
                    short.astype(jnp.int32),
                    jnp.where(short, counts, 0),
                    jnp.where(started, counts, 0),
                )
            )
            low += digit.astype(jnp.uint32) << shift
            high = low + ((np.uint32(1) << shift) - 1)
            return low, high, shift.astype(jnp.int32), wanted - before, through - before

        start = jnp.uint32(0), jnp.uint32(_LAST), jnp.int32(32), wanted, left
        _, high, _, wanted, left = lax.while_loop(
            lambda state: (state[2] > 0) & (state[3] < state[4]), next_digit, start
        )
        return high, wanted, left

    rank, wanted, left = narrow(lambda tile: (tile.ranks, tile.real), jnp.int32(topk), count)
    row, _, _ = narrow(lambda tile: (tile.rows, tile.real & (tile.ranks == rank)), wanted, left)
    return rank, row
