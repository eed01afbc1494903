"""The delta rule's scans, which carry the state or its gradient through a row's chunks.

A block takes 64 value channels of one head, and runs a step of `steps.py` for each chunk. Two
chunks' operands do not fit in SMEM. So a step has three phases, each with operands of its own, and
the next chunk's arrive during the other two. The chain of dependent products bounds it.
"""

import functools
import math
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
    SCALES_SHAPE,
    WIDTH,
    Chunk,
    Operands,
    Padding,
    Scanned,
)
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    TILE,
    block_coordinates,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.delta.steps import (
    BACKWARD_PHASES,
    FORWARD_PHASES,
    Results,
    Step,
    backward_step,
    forward_step,
)
from jaxdsa._src.kernels.portable.delta.tiles import MMA, WITH_BARRIERS


class _Scan(NamedTuple):
    operands: Operands
    state: Any  # [B, H, V, K], or [B, H, V + K, K] for a summary.
    results: Results = Results()
    reverse: bool = False


def scan_outputs(operands: Operands, padding: Padding, state: jax.Array) -> list[jax.Array]:
    """The final state and the output. States are [B, H, V, K]."""
    out = jax.ShapeDtypeStruct(operands.value.shape, operands.value.dtype)
    ((final, results),) = _launch("delta_outputs", padding, _Scan(operands, state, Results(out)))
    return [final, results.out]


def scan_summary(operands: Operands, padding: Padding, state: jax.Array) -> jax.Array:
    """The final state."""
    scan = _Scan(operands._replace(query=None, a_qk=None), state)
    return _launch("delta_summary", padding, scan)[0][0]


def scan_both_ways(
    operands: Operands, padding: Padding, state: jax.Array, d_out: jax.Array, d_final: jax.Array
) -> tuple[jax.Array, Scanned]:
    """The gradient of the first state, and each chunk's state and its gradient."""
    tokens, heads, _ = d_out.shape
    kept = Results(
        per_token=jax.ShapeDtypeStruct((tokens // TILE * heads, WIDTH, TILE), d_out.dtype),
        states=jax.ShapeDtypeStruct((tokens // TILE * heads, WIDTH, WIDTH), d_out.dtype),
    )
    (d_state, backward), (_, forward) = _launch(
        "delta_states",
        padding,
        _Scan(operands._replace(value=d_out), d_final, kept, reverse=True),
        _Scan(operands._replace(query=None, a_qk=None), state, kept),
    )
    return d_state, Scanned(
        d_out, backward.per_token, forward.per_token, forward.states, backward.states
    )


def scan_gradient_summary(operands: Operands, padding: Padding, d_state: jax.Array) -> jax.Array:
    """The gradient of the first state."""
    return _launch("delta_gradient_summary", padding, _Scan(operands, d_state, reverse=True))[0][0]


def _launch(name: str, padding: Padding, *scans: _Scan) -> list[tuple[jax.Array, Results]]:
    """Each scan's final state and results. The scans run side by side."""
    (batch, heads, rows, _), dtype = scans[0].state.shape, scans[0].operands.value.dtype
    blocks = len(scans), batch, heads, rows // TILE

    def kernel(padding: Padding, inputs: list[Any], *refs: Ref) -> None:
        *outputs, buffers = refs
        number, *place = block_coordinates(*blocks)
        for own, (final, results) in enumerate(outputs):
            operands, state = inputs[own]
            scan = _Scan(operands, state, results, scans[own].reverse)
            run = functools.partial(_run_block, scan, padding, final, buffers, *place)
            pl.when(number == own)(run)

    kernel.__name__ = name
    narrow, wide = (swizzled_smem((TILE, width), dtype) for width in (TILE, WIDTH))
    scales = plgpu.SMEM((2, *SCALES_SHAPE), jnp.float32)  # This chunk's, and the next one's.
    return pallas_kernel(
        kernel,
        out_type=[(jax.ShapeDtypeStruct(x.state.shape, jnp.float32), x.results) for x in scans],
        scratch_types=[Operands(scales, narrow, narrow, wide, wide, wide, narrow)],
        grid=(math.prod(blocks),),
        grid_names=("block",),
        compiler_params=WITH_BARRIERS,
    )(padding, [(scan.operands, scan.state) for scan in scans])


def _run_block(
    scan: _Scan,
    padding: Padding,
    final: Ref,
    buffers: Operands,
    row: jax.Array,
    head: jax.Array,
    part: jax.Array,
) -> None:
    (batch, heads, _, _), operands = scan.state.shape, scan.operands
    steps = operands.value.shape[0] // TILE // batch
    channels = pl.ds(lax.rem(part, len(HALVES)) * TILE, TILE)
    phases = [
        [name for name in names if getattr(operands, name) is not None or name == "k_to_end"]
        for names in (BACKWARD_PHASES if scan.reverse else FORWARD_PHASES)
    ]
    # With a decay per head, the scans read K and Q as they were given, padding and all.
    unmasked = {"value"}
    if operands.k_to_end is None:
        operands = operands._replace(k_to_end=operands.k_from_start)
        unmasked |= {"k_from_start", "k_to_end", "query"}

    def chunk_of(index: jax.Array) -> Chunk:
        index = jnp.minimum(index, steps - 1)  # The last step loads its own chunk again.
        return Chunk(row * steps + (steps - 1 - index if scan.reverse else index), head, heads)

    def start_loading(phase: int, index: jax.Array) -> None:
        chunk = chunk_of(index)
        for name in phases[phase]:
            if name == "scales":
                ptx.copy_vector(chunk.entry(operands.scales), buffers.scales.at[index & 1])
            elif name == "value":
                ptx.copy_rows(chunk.of(operands.value).at[:, channels], 0, buffers.value)
            else:
                ptx.copy_rows(chunk.of(getattr(operands, name)), 0, getattr(buffers, name))
        ptx.commit_copies()

    def run(index: jax.Array, state: jax.Array) -> jax.Array:
        chunk = chunk_of(index)
        has_padding = padding.count[chunk.number]

        def begin_phase(phase: int) -> None:
            ptx.wait_for_copies(pending=1)
            ptx.sync_warpgroup()
            if phase == 0:
                start_loading(2, index)
            else:
                start_loading(phase - 1, index + 1)
            tiles = [getattr(buffers, name) for name in phases[phase] if name in unmasked]
            chunks.clear_padding(MMA, has_padding, padding.roles.at[chunk.tokens], *tiles)

        out, *kept = scan.results
        results = Results(
            None if out is None else chunk.of(out).at[:, channels],
            *(None if x is None else chunk.state(x, part) for x in kept),
        )
        tiles = buffers._replace(scales=buffers.scales.at[index & 1])
        step = Step(tiles, begin_phase, results, (part < len(HALVES)).astype(jnp.float32))
        return backward_step(step, state) if scan.reverse else forward_step(step, state)

    for phase in range(2):
        start_loading(phase, jnp.int32(0))
    mine = row, head, pl.ds(part * TILE, TILE)
    # Under `shard_map` a load has a varying type, which arithmetic in a kernel drops.
    first = load_small(scan.state.at[mine], ACC_LAYOUT) + 0.0
    store_small(final.at[mine], lax.fori_loop(0, steps, run, first))
    ptx.wait_for_copies()
