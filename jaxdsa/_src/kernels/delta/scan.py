"""The kernels that carry the state, or its gradient, through a row's chunks.

A block owns 64 value channels of one head, and holds their state transposed, so that it is the
left operand of every product and never leaves the registers. Tokens are therefore columns here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.delta import chunks
from jaxdsa._src.kernels.delta.chunks import HALVES, WIDTH, Chunk, Padding, by_column, read, write
from jaxdsa._src.kernels.tiles import (
    COMPILER_PARAMS,
    MATRIX,
    TILE,
    block_coordinates,
    load_small,
    operand_buffer,
    sum_of_products,
    transposed,
)

_SHARED_BYTES = 226 * 1024
_MOST_STAGES = 5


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


class _Barriers(NamedTuple):
    arrived: Ref
    ready: Ref
    done: Ref


def scan_outputs(stream: Stream, padding: Padding, state: jax.Array) -> list[jax.Array]:
    """The final state and the output. States are [B, H, V, K]."""
    return _scan("delta_outputs", _output_step, stream, padding, state, results=1)


def scan_states(stream: Stream, padding: Padding, state: jax.Array) -> list[jax.Array]:
    """The final state, each token's update, and the state that enters each chunk."""
    stream = stream._replace(query=None, scores=None)
    return _scan("delta_states", _state_step, stream, padding, state, results=2)


def scan_summary(stream: Stream, padding: Padding, state: jax.Array) -> jax.Array:
    """The final state. Two warpgroups share the keys: one has values, and one has none."""
    stream = stream._replace(query=None, scores=None)
    return _scan("delta_summary", _summary_step, stream, padding, state, results=0)[0]


def scan_gradients(stream: Stream, padding: Padding, d_state: jax.Array) -> list[jax.Array]:
    """The gradients of the first state, of each token's error, and of each chunk's last state."""
    step = functools.partial(_gradient_step, keeps=True)
    return _scan("delta_state_gradients", step, stream, padding, d_state, results=2, reverse=True)


def scan_gradient_summary(stream: Stream, padding: Padding, d_state: jax.Array) -> jax.Array:
    """The gradient of the first state."""
    step = functools.partial(_gradient_step, keeps=False)
    name = "delta_gradient_summary"
    return _scan(name, step, stream, padding, d_state, results=0, reverse=True)[0]


def _output_step(tiles: Stream, state: jax.Array) -> jax.Array:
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


def _state_step(tiles: Stream, state: jax.Array) -> jax.Array:
    rounded = state.astype(tiles.value.dtype)
    state, updates = _advance(tiles, state, rounded, lambda: _weighted_values(tiles))
    _keep(tiles, updates, rounded)
    return state


def _summary_step(tiles: Stream, state: jax.Array) -> jax.Array:
    has_values = (1 - lax.axis_index("warpgroup")).astype(jnp.float32)
    rounded = state.astype(tiles.value.dtype)
    return _advance(tiles, state, rounded, lambda: _weighted_values(tiles) * has_values)[0]


def _gradient_step(tiles: Stream, d_state: jax.Array, keeps: bool) -> jax.Array:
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


def _scan(
    name: str,
    step: Callable[[Stream, jax.Array], jax.Array],
    stream: Stream,
    padding: Padding,
    state: jax.Array,
    *,
    results: int,
    reverse: bool = False,
) -> list[jax.Array]:
    """One warpgroup moves tiles, and one steps for each 128 rows of `state` [B, H, 128 n, K]."""
    (batch, heads, rows, _), value = state.shape, stream.value
    steps, steppers = len(value) // TILE // batch, rows // WIDTH
    shapes = jax.tree.map(lambda x: (TILE, x.shape[2]), stream)
    shapes = shapes._replace(table=stream.table.shape[2:], value=(TILE, TILE))
    used = [field for field, x in stream._asdict().items() if x is not None]
    tile_bytes = sum(2 * math.prod(getattr(shapes, field)) for field in used[1:])
    stage_bytes = tile_bytes + 4 * math.prod(shapes.table)
    stages = min(_SHARED_BYTES // stage_bytes, _MOST_STAGES, steps + 1)

    def kernel(stream: Stream, padding: Padding, state: Ref, final: Ref, *rest: Ref) -> None:
        outputs, barriers, buffers = rest[:results], _Barriers(*rest[-3:]), rest[results:-3]
        row, head, part = block_coordinates(batch, heads, len(HALVES))
        warpgroup, channels = lax.axis_index("warpgroup"), pl.ds(part * TILE, TILE)

        def chunk_of(index: jax.Array) -> Chunk:
            return Chunk(row * steps + (steps - 1 - index if reverse else index), head, heads)

        def tiles_of(index: jax.Array) -> Stream:
            stage = lax.rem(index, stages)
            return Stream(**{field: x.at[stage] for field, x in zip(used, buffers, strict=True)})

        def barrier(barriers: Ref, index: jax.Array) -> Ref:
            return barriers.at[lax.rem(index, stages)]

        def fetch(index: jax.Array) -> None:
            chunk, tiles = chunk_of(index), tiles_of(index)
            sources = {field: chunk.of(getattr(stream, field)) for field in used[1:]}
            sources |= {
                "table": chunk.entry(stream.table),
                "value": sources["value"].at[:, channels],
            }
            for field, source in sources.items():
                target = getattr(tiles, field)
                plgpu.copy_gmem_to_smem(source, target, barrier(barriers.arrived, index))

        def admit(index: jax.Array) -> None:
            chunk, tiles = chunk_of(index), tiles_of(index)
            # Keys and queries that were prepared for each channel are clean already.
            raw = [tiles.read_key, tiles.query] if tiles.write_key is None else []
            has_padding = padding.count[chunk.number]
            plgpu.barrier_wait(barrier(barriers.arrived, index))
            raw = [tile for tile in (tiles.value, *raw) if tile is not None]
            chunks.clear_padding(has_padding, padding.roles.at[chunk.tokens], *raw)
            plgpu.barrier_arrive(barrier(barriers.ready, index))

        def retire(index: jax.Array) -> None:
            chunk, tiles = chunk_of(index), tiles_of(index)
            plgpu.barrier_wait(barrier(barriers.done, index))
            if results > 0:
                plgpu.copy_smem_to_gmem(tiles.value, chunk.of(outputs[0]).at[:, channels])
            if results > 1:
                plgpu.copy_smem_to_gmem(tiles.read_key, chunk.state(outputs[1], part))
            if results > 0:
                chunks.wait_until_sent()

        @pl.when(warpgroup == steppers)
        def _() -> None:
            pl.loop(0, min(stages, steps))(fetch)

            @pl.loop(0, steps + 1)
            def _(index: jax.Array) -> None:
                pl.when(index < steps)(lambda: admit(index))
                pl.when(index > 0)(lambda: retire(index - 1))
                later = index - 1 + stages
                pl.when((index > 0) & (later < steps))(lambda: fetch(later))

        @pl.when(warpgroup < steppers)
        def _() -> None:
            def run(index: jax.Array, state: jax.Array) -> jax.Array:
                plgpu.barrier_wait(barrier(barriers.ready, index))
                state = step(tiles_of(index), state)
                plgpu.barrier_arrive(barrier(barriers.done, index))
                return state

            mine = row, head, pl.ds(warpgroup * WIDTH + part * TILE, TILE)
            # Under `shard_map` a load has a varying type, which arithmetic in a kernel drops.
            first = load_small(state.at[mine], MATRIX) + 0.0
            store_small(final.at[mine], lax.fori_loop(0, steps, run, first))

    kernel.__name__ = name
    out_type = [
        jax.ShapeDtypeStruct(state.shape, jnp.float32),
        jax.ShapeDtypeStruct(value.shape, value.dtype),
        jax.ShapeDtypeStruct((batch * steps * heads, WIDTH, WIDTH), value.dtype),
    ]
    return plgpu.kernel(
        kernel,
        out_type=out_type[: 1 + results],
        scratch_types=[
            plgpu.SMEM((stages, *shapes.table), jnp.float32),
            *(operand_buffer((stages, *getattr(shapes, x)), value.dtype) for x in used[1:]),
            plgpu.Barrier(num_arrivals=len(used), num_barriers=stages),
            plgpu.Barrier(num_barriers=stages),
            plgpu.Barrier(num_arrivals=steppers, num_barriers=stages),
        ],
        grid=(batch * heads * len(HALVES),),
        grid_names=("block",),
        num_threads=steppers + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(stream, padding, state)
