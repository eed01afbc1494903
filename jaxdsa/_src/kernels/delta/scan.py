"""The kernels that carry the state, or its gradient, through a row's chunks."""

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
from jaxdsa._src.kernels.delta.chunks import HALVES, WIDTH, Chunk, Padding
from jaxdsa._src.kernels.delta.scanned import Scanned
from jaxdsa._src.kernels.delta.steps import (
    Stream,
    gradient_step,
    output_step,
    state_step,
    summary_step,
)
from jaxdsa._src.kernels.tiles import (
    COMPILER_PARAMS,
    MATRIX,
    TILE,
    block_coordinates,
    load_small,
    operand_buffer,
)

_SHARED_BYTES = 226 * 1024
_MOST_STAGES = 5
# With this many, a scan is bound by memory, and running two at once gains nothing.
_HEADS_AT_FULL_BANDWIDTH = 32


class _Scan(NamedTuple):
    step: Callable[[Stream, jax.Array], jax.Array]
    stream: Stream
    state: Any  # [B, H, 128 n, K]. One warpgroup steps for each 128 rows.
    results: int  # How many of these it keeps: one for each token, and each chunk's state.
    reverse: bool = False


class _Barriers(NamedTuple):
    arrived: Ref
    ready: Ref
    done: Ref


def scan_outputs(stream: Stream, padding: Padding, state: jax.Array) -> list[jax.Array]:
    """The final state and the output. States are [B, H, V, K]."""
    return _launch("delta_outputs", padding, _Scan(output_step, stream, state, results=1))[0]


def scan_summary(stream: Stream, padding: Padding, state: jax.Array) -> jax.Array:
    """The final state. Two warpgroups share the keys: one has values, and one has none."""
    scan = _Scan(summary_step, stream._replace(query=None, scores=None), state, results=0)
    return _launch("delta_summary", padding, scan)[0][0]


def scan_both_ways(
    stream: Stream, padding: Padding, state: jax.Array, d_out: jax.Array, d_final: jax.Array
) -> tuple[jax.Array, Scanned]:
    """The gradient of the first state, and each chunk's state and its gradient."""
    step = functools.partial(gradient_step, keeps=True)
    scans = (
        _Scan(step, stream._replace(value=d_out), d_final, results=2, reverse=True),
        _Scan(state_step, stream._replace(query=None, scores=None), state, results=2),
    )
    if math.prod(state.shape[:2]) < _HEADS_AT_FULL_BANDWIDTH:
        results = _launch("delta_states", padding, *scans)
    else:
        results = [_launch("delta_states", padding, scan)[0] for scan in scans]
    (d_state, d_errors, d_states), (_, updates, states) = results
    return d_state, Scanned(d_out, d_errors, updates, states, d_states)


def scan_gradient_summary(stream: Stream, padding: Padding, d_state: jax.Array) -> jax.Array:
    """The gradient of the first state."""
    step = functools.partial(gradient_step, keeps=False)
    scan = _Scan(step, stream, d_state, results=0, reverse=True)
    return _launch("delta_gradient_summary", padding, scan)[0][0]


def _launch(name: str, padding: Padding, *scans: _Scan) -> list[list[jax.Array]]:
    """Each scan's final state and results. The scans run side by side."""
    (batch, heads, rows, _), value = scans[0].state.shape, scans[0].stream.value
    blocks = len(scans), batch, heads, len(HALVES)

    def kernel(padding: Padding, inputs: list[Any], *outputs: list[Ref]) -> None:
        number, *place = block_coordinates(*blocks)
        for own, (scan, (stream, state)) in enumerate(zip(scans, inputs, strict=True)):
            on_refs = scan._replace(stream=stream, state=state)
            run = functools.partial(_run_block, on_refs, padding, outputs[own], *place)
            pl.when(number == own)(run)

    kernel.__name__ = name
    out_type = [
        jax.ShapeDtypeStruct(scans[0].state.shape, jnp.float32),
        jax.ShapeDtypeStruct(value.shape, value.dtype),
        jax.ShapeDtypeStruct((len(value) // TILE * heads, WIDTH, WIDTH), value.dtype),
    ]
    return plgpu.kernel(
        kernel,
        out_type=[out_type[: 1 + scan.results] for scan in scans],
        grid=(math.prod(blocks),),
        grid_names=("block",),
        num_threads=rows // WIDTH + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(padding, [(scan.stream, scan.state) for scan in scans])


def _run_block(
    scan: _Scan, padding: Padding, outputs: list[Ref], row: Any, head: Any, part: Any
) -> None:
    """For 64 value channels of one head. The last warpgroup moves tiles, and the others step."""
    (batch, heads, rows, _), stream, (final, *results) = scan.state.shape, scan.stream, outputs
    steps, steppers = stream.value.shape[0] // TILE // batch, rows // WIDTH
    shapes = jax.tree.map(lambda x: (TILE, x.shape[2]), stream)
    shapes = shapes._replace(table=stream.table.shape[2:], value=(TILE, TILE))
    used = [field for field, x in stream._asdict().items() if x is not None]
    tile_bytes = sum(2 * math.prod(getattr(shapes, field)) for field in used[1:])
    stage_bytes = tile_bytes + 4 * math.prod(shapes.table)
    stages = min(_SHARED_BYTES // stage_bytes, _MOST_STAGES, steps + 1)

    def with_scratch(barriers: _Barriers, *buffers: Ref) -> None:
        warpgroup, channels = lax.axis_index("warpgroup"), pl.ds(part * TILE, TILE)

        def chunk_of(index: jax.Array) -> Chunk:
            return Chunk(row * steps + (steps - 1 - index if scan.reverse else index), head, heads)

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
            if scan.results > 0:
                plgpu.copy_smem_to_gmem(tiles.value, chunk.of(results[0]).at[:, channels])
            if scan.results > 1:
                plgpu.copy_smem_to_gmem(tiles.read_key, chunk.state(results[1], part))
            if scan.results > 0:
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
                state = scan.step(tiles_of(index), state)
                plgpu.barrier_arrive(barrier(barriers.done, index))
                return state

            mine = row, head, pl.ds(warpgroup * WIDTH + part * TILE, TILE)
            # Under `shard_map` a load has a varying type, which arithmetic in a kernel drops.
            first = load_small(scan.state.at[mine], MATRIX) + 0.0
            store_small(final.at[mine], lax.fori_loop(0, steps, run, first))

    pl.run_scoped(
        with_scratch,
        _Barriers(
            arrived=plgpu.Barrier(num_arrivals=len(used), num_barriers=stages),
            ready=plgpu.Barrier(num_barriers=stages),
            done=plgpu.Barrier(num_arrivals=steppers, num_barriers=stages),
        ),
        plgpu.SMEM((stages, *shapes.table), jnp.float32),
        *(operand_buffer((stages, *getattr(shapes, x)), stream.value.dtype) for x in used[1:]),
        collective_axes="warpgroup",
    )
