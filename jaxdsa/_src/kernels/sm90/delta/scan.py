"""The delta rule's scans, which carry the state or its gradient through a row's chunks.

A block takes 64 value channels of one head. Its last warpgroup is the producer: it loads up to five
stages by TMA, zeroes padding, and stores the results. The consumers run a step of `steps.py` for
each chunk. The latency of those dependent WGMMAs bounds it, and from 32 heads on HBM does too.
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

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.delta import chunks
from jaxdsa._src.kernels.common.delta.chunks import (
    HALVES,
    WIDTH,
    Chunk,
    Operands,
    Padding,
    Scanned,
)
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    COMPILER_PARAMS,
    TILE,
    block_coordinates,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90.delta.steps import (
    gradient_step,
    output_step,
    state_step,
    summary_step,
)
from jaxdsa._src.kernels.sm90.delta.tiles import (
    WGMMA,
    tma_store_wait,
)

_SMEM_BYTES = 226 * 1024
_MOST_STAGES = 5
# With this many, a scan is bound by memory, and running two at once gains nothing.
_HEADS_AT_FULL_BANDWIDTH = 32


class _Scan(NamedTuple):
    step: Callable[[Operands, jax.Array], jax.Array]
    operands: Operands
    state: Any  # [B, H, 128 n, K]. There is one consumer for each 128 rows.
    results: int  # What it stores: 0 nothing, 1 a row for each token, 2 each chunk's state too.
    reverse: bool = False


class _Barriers(NamedTuple):
    full_barrier: Ref
    masked_barrier: Ref
    empty_barrier: Ref


def scan_outputs(operands: Operands, padding: Padding, state: jax.Array) -> list[jax.Array]:
    """The final state and the output. States are [B, H, V, K]."""
    return _launch("delta_outputs", padding, _Scan(output_step, operands, state, results=1))[0]


def scan_summary(operands: Operands, padding: Padding, state: jax.Array) -> jax.Array:
    """The final state. Two consumers share the keys: one for h, and one for M."""
    scan = _Scan(summary_step, operands._replace(query=None, a_qk=None), state, results=0)
    return _launch("delta_summary", padding, scan)[0][0]


def scan_both_ways(
    operands: Operands, padding: Padding, state: jax.Array, d_out: jax.Array, d_final: jax.Array
) -> tuple[jax.Array, Scanned]:
    """The gradient of the first state, and each chunk's state and its gradient."""
    step = functools.partial(gradient_step, keeps=True)
    scans = (
        _Scan(step, operands._replace(value=d_out), d_final, results=2, reverse=True),
        _Scan(state_step, operands._replace(query=None, a_qk=None), state, results=2),
    )
    if math.prod(state.shape[:2]) < _HEADS_AT_FULL_BANDWIDTH:
        results = _launch("delta_states", padding, *scans)
    else:
        results = [_launch("delta_states", padding, scan)[0] for scan in scans]
    (d_state, d_residual, d_states), (_, v_new, states) = results
    return d_state, Scanned(d_out, d_residual, v_new, states, d_states)


def scan_gradient_summary(operands: Operands, padding: Padding, d_state: jax.Array) -> jax.Array:
    """The gradient of the first state."""
    step = functools.partial(gradient_step, keeps=False)
    scan = _Scan(step, operands, d_state, results=0, reverse=True)
    return _launch("delta_gradient_summary", padding, scan)[0][0]


def _launch(name: str, padding: Padding, *scans: _Scan) -> list[list[jax.Array]]:
    """Each scan's final state and results. The scans run side by side."""
    (batch, heads, rows, _), value = scans[0].state.shape, scans[0].operands.value
    blocks = len(scans), batch, heads, len(HALVES)

    def kernel(padding: Padding, inputs: list[Any], *outputs: list[Ref]) -> None:
        number, *place = block_coordinates(*blocks)
        for own, (scan, (operands, state)) in enumerate(zip(scans, inputs, strict=True)):
            on_refs = scan._replace(operands=operands, state=state)
            run = functools.partial(_run_block, on_refs, padding, outputs[own], *place)
            pl.when(number == own)(run)

    kernel.__name__ = name
    out_type = [
        jax.ShapeDtypeStruct(scans[0].state.shape, jnp.float32),
        jax.ShapeDtypeStruct(value.shape, value.dtype),
        jax.ShapeDtypeStruct((len(value) // TILE * heads, WIDTH, WIDTH), value.dtype),
    ]
    return pallas_kernel(
        kernel,
        out_type=[out_type[: 1 + scan.results] for scan in scans],
        grid=(math.prod(blocks),),
        grid_names=("block",),
        num_threads=rows // WIDTH + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(padding, [(scan.operands, scan.state) for scan in scans])


def _run_block(
    scan: _Scan, padding: Padding, outputs: list[Ref], row: Any, head: Any, part: Any
) -> None:
    (batch, heads, rows, _), operands, (final, *results) = scan.state.shape, scan.operands, outputs
    steps, consumers = operands.value.shape[0] // TILE // batch, rows // WIDTH
    shapes = jax.tree.map(lambda x: (TILE, x.shape[2]), operands)
    shapes = shapes._replace(scales=operands.scales.shape[2:], value=(TILE, TILE))
    used = [field for field, x in operands._asdict().items() if x is not None]
    tile_bytes = sum(2 * math.prod(getattr(shapes, field)) for field in used[1:])
    stage_bytes = tile_bytes + 4 * math.prod(shapes.scales)
    stages = min(_SMEM_BYTES // stage_bytes, _MOST_STAGES, steps + 1)

    def with_scratch(barriers: _Barriers, *buffers: Ref) -> None:
        warpgroup, channels = lax.axis_index("warpgroup"), pl.ds(part * TILE, TILE)

        def chunk_of(index: jax.Array) -> Chunk:
            return Chunk(row * steps + (steps - 1 - index if scan.reverse else index), head, heads)

        def tiles_of(index: jax.Array) -> Operands:
            stage = lax.rem(index, stages)
            return Operands(**{field: x.at[stage] for field, x in zip(used, buffers, strict=True)})

        def barrier(barriers: Ref, index: jax.Array) -> Ref:
            return barriers.at[lax.rem(index, stages)]

        def load(index: jax.Array) -> None:
            chunk, tiles = chunk_of(index), tiles_of(index)
            sources = {field: chunk.of(getattr(operands, field)) for field in used[1:]}
            sources |= {
                "scales": chunk.entry(operands.scales),
                "value": sources["value"].at[:, channels],
            }
            for field, source in sources.items():
                target = getattr(tiles, field)
                plgpu.copy_gmem_to_smem(source, target, barrier(barriers.full_barrier, index))

        def mask_padding(index: jax.Array) -> None:
            chunk, tiles = chunk_of(index), tiles_of(index)
            # Keys and queries that were prepared for each channel are clean already.
            raw = [tiles.k_from_start, tiles.query] if tiles.k_to_end is None else []
            has_padding = padding.count[chunk.number]
            plgpu.barrier_wait(barrier(barriers.full_barrier, index))
            raw = [tile for tile in (tiles.value, *raw) if tile is not None]
            chunks.clear_padding(WGMMA, has_padding, padding.roles.at[chunk.tokens], *raw)
            plgpu.barrier_arrive(barrier(barriers.masked_barrier, index))

        def store(index: jax.Array) -> None:
            chunk, tiles = chunk_of(index), tiles_of(index)
            plgpu.barrier_wait(barrier(barriers.empty_barrier, index))
            if scan.results > 0:
                plgpu.copy_smem_to_gmem(tiles.value, chunk.of(results[0]).at[:, channels])
            if scan.results > 1:
                plgpu.copy_smem_to_gmem(tiles.k_from_start, chunk.state(results[1], part))
            if scan.results > 0:
                tma_store_wait()

        @pl.when(warpgroup == consumers)
        def _() -> None:
            pl.loop(0, min(stages, steps))(load)

            @pl.loop(0, steps + 1)
            def _(index: jax.Array) -> None:
                pl.when(index < steps)(lambda: mask_padding(index))
                pl.when(index > 0)(lambda: store(index - 1))
                later = index - 1 + stages
                pl.when((index > 0) & (later < steps))(lambda: load(later))

        @pl.when(warpgroup < consumers)
        def _() -> None:
            def run(index: jax.Array, state: jax.Array) -> jax.Array:
                plgpu.barrier_wait(barrier(barriers.masked_barrier, index))
                state = scan.step(tiles_of(index), state)
                plgpu.barrier_arrive(barrier(barriers.empty_barrier, index))
                return state

            mine = row, head, pl.ds(warpgroup * WIDTH + part * TILE, TILE)
            # Under `shard_map` a load has a varying type, which arithmetic in a kernel drops.
            first = load_small(scan.state.at[mine], ACC_LAYOUT) + 0.0
            store_small(final.at[mine], lax.fori_loop(0, steps, run, first))

    pl.run_scoped(
        with_scratch,
        _Barriers(
            full_barrier=plgpu.Barrier(num_arrivals=len(used), num_barriers=stages),
            masked_barrier=plgpu.Barrier(num_barriers=stages),
            empty_barrier=plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        ),
        plgpu.SMEM((stages, *shapes.scales), jnp.float32),
        *(swizzled_smem((stages, *getattr(shapes, x)), operands.value.dtype) for x in used[1:]),
        collective_axes="warpgroup",
    )
