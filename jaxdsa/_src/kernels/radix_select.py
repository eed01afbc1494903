"""The kernel that finds each query's best candidates exactly, digit by digit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels import ptx
from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.index_scores import KEY_ALIGNMENT
from jaxdsa._src.kernels.launch import MULTIPROCESSORS
from jaxdsa._src.kernels.tiles import TILE, load_small

_BLOCKS = 4 * MULTIPROCESSORS
_DIGIT_BITS = ptx.RUN.bit_length() - 1  # The histogram is one run.
_LAST = np.uint32(2**32 - 1)


class Best(NamedTuple):
    """Each query's best candidates so far, in no order."""

    ranks: Any  # uint32 [N, width]; None if nothing will be merged in.
    rows: Any  # int32 [N, width], -1 after the first `count`.
    count: Any  # [N]


class Candidates(NamedTuple):
    """Each query's newly scored keys."""

    ranks: Any  # [64, columns]. Query n has its ranks in row n % 64.
    rows: Any  # [S]: the names of the keys.
    start: Any  # [N]: the range of keys.
    stop: Any
    shift: Any  # [N / 64]: what to add to a key's number to get its column. A multiple of 16.


class _Run(NamedTuple):
    ranks: jax.Array
    rows: jax.Array  # As uint32.
    real: jax.Array


Sweep = Callable[[Callable[[Any, _Run], Any], Any, Any, Any], Any]


def keep_best(
    new: Candidates,
    old: Best | None,
    queries: jax.Array,
    ranks: Ref | None,
    rows: Ref,
    *,
    topk: int,
) -> None:
    """Writes the best `topk` of `old` and `new` for the range `queries`, in the order given."""
    blocks = min(_BLOCKS, len(new.start))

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
        def _(turn: jax.Array) -> None:
            query = first + turn * blocks
            sweep, count = _sweep_of(new, old, query)
            last_rank, last_row = _find_last(sweep, count, topk, bins, warp_sums)

            def append(filled: jax.Array, run: _Run) -> jax.Array:
                tied = (run.ranks == last_rank) & (run.rows <= last_row)
                kept = run.real & ((run.ranks < last_rank) | tied)
                places, added = ptx.running_sum(warp_sums, kept.astype(jnp.int32))
                places = jnp.where(kept, places + (filled - 1), -1)
                ptx.store_at(rows.at[query], places, run.rows)
                if ranks is not None:
                    ptx.store_at(ranks.at[query], places, run.ranks)
                return filled + added

            sweep(append, jnp.int32(0), ptx.IN_ORDER, False)

    plgpu.kernel(
        indexer_select,
        scratch_types=[plgpu.SMEM((ptx.RUN + 1,), jnp.int32), plgpu.SMEM((4,), jnp.int32)],
        grid=(blocks,),
        grid_names=("block",),
    )(new, old, queries, ranks, rows)


def _sweep_of(new: Candidates, old: Best | None, query: jax.Array) -> tuple[Sweep, Any]:
    """A fold over one query's candidates, and how many there are."""
    start, stop = new.start[query], new.stop[query]
    sources: list[tuple[Any, ...]] = [
        (new.ranks.at[lax.rem(query, TILE)], new.shift[lax.div(query, TILE)], new.rows, start, stop)
    ]
    if old is not None:
        sources.append((old.ranks.at[query], 0, old.rows.at[query], 0, old.count[query]))

    def sweep(visit: Callable[[Any, _Run], Any], state: Any, layout: Any, backwards: Any) -> Any:
        for source in sources:
            state = _fold_runs(visit, state, layout, backwards, *source)
        return state

    return sweep, sum(stop - start for *_, start, stop in sources)


def _fold_runs(
    visit: Callable[[Any, _Run], Any],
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
        first = aligned + jnp.where(backwards, runs - 1 - number, number) * ptx.RUN
        place = plgpu.broadcasted_iota(jnp.int32, (ptx.RUN,), 0, layout=layout)
        names = load_small(rows.at[pl.ds(first, ptx.RUN)], layout)
        # It is aligned already, but the compiler must see that to load 16 bytes at a time.
        column = (first + shift) & -KEY_ALIGNMENT
        run = _Run(
            load_small(ranks.at[pl.ds(column, ptx.RUN)], layout),
            lax.bitcast_convert_type(names, jnp.uint32),
            (place >= start - first) & (place < stop - first),
        )
        return visit(state, run)

    runs = jnp.where(start < stop, lax.div(stop - aligned + ptx.RUN - 1, ptx.RUN), 0)
    return lax.fori_loop(0, runs, step, state)


def _find_last(
    sweep: Sweep, count: jax.Array, topk: int, bins: Ref, warp_sums: Ref
) -> tuple[jax.Array, jax.Array]:
    """A bound on (rank, row) that exactly `min(count, topk)` candidates do not pass."""
    histogram = bins.at[: ptx.RUN]

    def narrow(
        value_of: Callable[[_Run], tuple[jax.Array, jax.Array]], wanted: Any, left: Any
    ) -> Any:
        """`wanted` of the `left` candidates in `[low, high]` are kept. Stops once that is all."""

        def next_digit(state: Any) -> Any:
            low, _, bits, wanted, _ = state
            shift = jnp.maximum(bits - _DIGIT_BITS, 0).astype(jnp.uint32)

            def count_run(nothing: None, run: _Run) -> None:
                value, competes = value_of(run)
                # A value below `low` wraps round to a digit for the spare bin.
                ptx.count_digits(bins, jnp.where(competes, (value - low) >> shift, _LAST))

            store_small(histogram, plgpu.layout_cast(jnp.zeros(ptx.RUN, jnp.int32), ptx.IN_ORDER))
            plgpu.commit_smem()
            # The second sweep begins with what the first has left in the caches.
            sweep(count_run, None, ptx.INTERLEAVED, bits == 32 - _DIGIT_BITS)
            plgpu.commit_smem()
            counts = load_small(histogram, ptx.IN_ORDER)
            reached, _ = ptx.running_sum(warp_sums, counts)
            short, started = reached < wanted, reached - counts < wanted
            digit, before, through = (
                ptx.running_sum(warp_sums, terms)[1]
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

    rank, wanted, left = narrow(lambda run: (run.ranks, run.real), jnp.int32(topk), count)
    row, _, _ = narrow(lambda run: (run.rows, run.real & (run.ranks == rank)), wanted, left)
    return rank, row
