"""What one chunk does to the state, or to its gradient.

A warpgroup holds 64 value channels of the state transposed, so that it is the left operand of every
product and never leaves the registers. Tokens are therefore columns here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.compat import Ref
from jaxdsa._src.kernels.delta import chunks
from jaxdsa._src.kernels.delta.chunks import HALVES, by_column, read, write
from jaxdsa._src.kernels.tiles import TILE, sum_of_products, transposed


class Stream(NamedTuple):
    """What a step reads: arrays, or one stage of their buffers. A kernel leaves out what it can."""

    table: Any
    inverse: Any
    value: Any  # Or the output's gradient. The step's result for each token leaves through it.
    read_key: Any  # The state that the step began with leaves through it.
    write_key: Any = None  # None if it is `read_key`.
    query: Any = None
    scores: Any = None

    @property
    def key_to_write(self) -> Ref:
        return self.read_key if self.write_key is None else self.write_key


def output_step(tiles: Stream, state: jax.Array) -> jax.Array:
    dtype = tiles.value.dtype
    rounded = state.astype(dtype)

    def recall(recalled: Ref, seen: Ref) -> tuple[jax.Array, jax.Array]:
        plgpu.wgmma(recalled, rounded, transposed(tiles.read_key))
        plgpu.wgmma(seen, rounded, transposed(tiles.query))
        wanted = _weighted_values(tiles)
        updates = _updates(tiles, wanted, plgpu.wgmma_accumulator_load(recalled, wait_n=1))
        return updates, seen[...] * by_column(tiles.table, chunks.QUERY)

    def accumulate(accumulators: tuple[Ref, Ref]) -> None:
        plgpu.wgmma(accumulators[0], updates.astype(dtype), transposed(tiles.scores))
        plgpu.wgmma(accumulators[1], written, tiles.key_to_write)

    updates, out = pl.run_scoped(recall, *[plgpu.ACC((TILE, TILE), jnp.float32)] * 2)
    written = _to_write(tiles, updates)
    starts = plgpu.ACC.init(out), plgpu.ACC.init(_decayed(tiles, state))
    out, state = pl.run_state(accumulate)(starts)
    write(transposed(tiles.value), out)  # A warp overwrites only the channels that it read.
    plgpu.commit_smem()
    return state


def state_step(tiles: Stream, state: jax.Array) -> jax.Array:
    rounded = state.astype(tiles.value.dtype)
    state, updates = _advance(tiles, state, rounded, lambda: _weighted_values(tiles))
    _keep(tiles, updates, rounded)
    return state


def summary_step(tiles: Stream, state: jax.Array) -> jax.Array:
    has_values = (1 - lax.axis_index("warpgroup")).astype(jnp.float32)
    rounded = state.astype(tiles.value.dtype)
    return _advance(tiles, state, rounded, lambda: _weighted_values(tiles) * has_values)[0]


def gradient_step(tiles: Stream, d_state: jax.Array, keeps: bool) -> jax.Array:
    dtype = tiles.value.dtype
    rounded = d_state.astype(dtype)

    def pull_back(written: Ref, seen: Ref) -> tuple[jax.Array, jax.Array, jax.Array]:
        plgpu.wgmma(written, rounded, transposed(tiles.key_to_write))
        plgpu.wgmma(seen, transposed(tiles.value), tiles.scores)
        d_out = (read(transposed(tiles.value)) * by_column(tiles.table, chunks.QUERY)).astype(dtype)
        decayed = _decayed(tiles, d_state)
        return written[...] * by_column(tiles.table, chunks.WRITE) + seen[...], d_out, decayed

    d_updates, d_out, d_state = pl.run_scoped(
        pull_back, *[plgpu.ACC((TILE, TILE), jnp.float32)] * 2
    )
    d_errors = sum_of_products([(d_updates.astype(dtype), tiles.inverse)])
    d_recalled = (d_errors * -by_column(tiles.table, chunks.READ)).astype(dtype)
    d_state = sum_of_products([(d_out, tiles.query), (d_recalled, tiles.read_key)], plus=d_state)
    if keeps:
        _keep(tiles, d_errors, rounded)
    return d_state


def _advance(
    tiles: Stream, state: jax.Array, rounded: jax.Array, wanted: Callable[[], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    def recall(recalled: Ref) -> tuple[jax.Array, jax.Array]:
        plgpu.wgmma(recalled, rounded, transposed(tiles.read_key))
        values, decayed = wanted(), _decayed(tiles, state)
        return _updates(tiles, values, recalled[...]), decayed

    updates, decayed = pl.run_scoped(recall, plgpu.ACC((TILE, TILE), jnp.float32))
    return sum_of_products([(_to_write(tiles, updates), tiles.key_to_write)], plus=decayed), updates


def _weighted_values(tiles: Stream) -> jax.Array:
    return read(transposed(tiles.value)) * by_column(tiles.table, chunks.BETA)


def _updates(tiles: Stream, wanted: jax.Array, recalled: jax.Array) -> jax.Array:
    errors = wanted - recalled * by_column(tiles.table, chunks.READ)
    return sum_of_products([(errors.astype(tiles.value.dtype), transposed(tiles.inverse))])


def _to_write(tiles: Stream, updates: jax.Array) -> jax.Array:
    return (updates * by_column(tiles.table, chunks.WRITE)).astype(tiles.value.dtype)


def _decayed(tiles: Stream, state: jax.Array) -> jax.Array:
    return state * by_column(tiles.table, chunks.DECAY, len(HALVES))


def _keep(tiles: Stream, per_token: jax.Array, state: jax.Array) -> None:
    plgpu.commit_smem()  # Every warp is done with the keys.
    write(transposed(tiles.value), per_token)
    write(tiles.read_key, state)
    plgpu.commit_smem()
