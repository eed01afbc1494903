"""What every portable kernel is made of, beside the copies and barriers in `ptx/`.

A block has one or more warpgroups of 128 threads, and an array in a kernel is spread over the
registers of one warpgroup. A mainloop goes like this:

    ptx.wait_for_copies()           # This thread's part of the tile has arrived,
    ptx.sync_block()                # and so has everyone's. Nobody reads the other buffer now,
    ptx.copy_rows(...)              # so the next tile may go there,
    total = mma_sum(..., total)     # while the matrix units work on this one.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.base import device
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.launch import pallas_kernel, round_up
from jaxdsa._src.kernels.common.tiles import COMPILER_PARAMS
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.ptx.products import View

LEAST_SHARED_MEMORY = 99 * 1024  # What a block may use on an L4 or an RTX card.
_TAKEN_BY_MOSAIC = 1024  # It declares one byte, and aligns the kernel's scratch after that.
_TAKEN_BY_CUDA = 1024  # For each block. An SM has so much more than one block may use.


def shared_memory() -> int:
    """The bytes for a kernel's scratch. `JAXDSA_SHARED_MEMORY_KB` lowers them, to test tiles."""
    available = device.target_device().shared_memory or LEAST_SHARED_MEMORY
    if limit := os.environ.get("JAXDSA_SHARED_MEMORY_KB"):
        available = min(available, 1024 * int(limit))
    return available - _TAKEN_BY_MOSAIC


def resident_blocks(scratch: Any) -> int:
    """How many blocks with this scratch fit in the shared memory of an SM."""
    sizes = (math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in jax.tree.leaves(scratch))
    size, taken = sum(round_up(x, 1024) for x in sizes), _TAKEN_BY_MOSAIC + _TAKEN_BY_CUDA
    return (shared_memory() + taken) // (size + taken)


def stage_count(scratch_for: Callable[[int], Any], usual: int, most_blocks: int) -> int:
    """One more than usual on a GPU with over 99 KB, unless an SM would then hold fewer blocks.

    Its registers hold `most_blocks`.
    """
    now, then = (min(resident_blocks(scratch_for(n)), most_blocks) for n in (usual, usual + 1))
    return usual + 1 if shared_memory() > LEAST_SHARED_MEMORY and then == now else usual


def warpgroup_count(scratch_for: Callable[[int], Any]) -> int:
    """Two on a GPU with over 99 KB, if an SM has room for them only when they share tiles."""
    apart, together = (resident_blocks(scratch_for(n)) for n in (1, 2))
    return 2 if shared_memory() > LEAST_SHARED_MEMORY and apart == together == 1 else 1


def own_part(rows: int) -> pl.Slice:
    """This warpgroup's equal share of a block's rows."""
    warpgroups = lax.axis_size("warpgroup")
    if warpgroups == 1:
        return pl.Slice(0, rows)
    return pl.Slice(lax.axis_index("warpgroup") * (rows // warpgroups), rows // warpgroups)


def copy_together(source: Ref, first: Any, tile: Ref) -> None:
    """`ptx.copy_rows`, of which each of the block's warpgroups does its share."""
    part = own_part(tile.shape[0])
    ptx.copy_rows(source, first + part.start, tile.at[part])


def launch(
    body: Callable[..., None],
    blocks: int,
    out_type: Any,
    scratch: Any,
    warpgroups: int = 1,
    reduces_columns: bool = False,
) -> Callable[..., Any]:
    """`body(*inputs, *outputs, *scratch)` runs with the axes "block" and "warpgroup".

    A sum or a maximum down an array's columns crosses warps, and takes 2 KB of SMEM.
    """
    scratch_bytes = 2048 if reduces_columns else 0
    return pallas_kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=dataclasses.replace(COMPILER_PARAMS, reduction_scratch_bytes=scratch_bytes),
    )


def prefetching(
    load: Callable[[jax.Array, jax.Array], None], steps: jax.Array | int, stages: int
) -> Callable[[jax.Array], jax.Array]:
    """The first three lines of that mainloop, for a ring of two or more buffers.

    `load(step, stage)` starts a step's copies. The result is to be called with each step in turn.
    It waits for that step's copies, starts a later step's, and gives the stage to read.
    """

    def start(step: jax.Array) -> None:
        pl.when(step < steps)(lambda: load(step, lax.rem(step, stages)))
        ptx.commit_copies()

    def wait_for(step: jax.Array) -> jax.Array:
        ptx.wait_for_copies(stages - 2)
        ptx.sync_block()
        start(step + stages - 1)
        return lax.rem(step, stages)

    pl.loop(0, stages - 1)(start)
    return wait_for


def mma_sum(
    pairs: Sequence[tuple[jax.Array | Ref | View, Ref | View]], plus: jax.Array | None = None
) -> jax.Array:
    """`plus + sum(a @ b)` in float32, from operands of 16 bits.

    Each `b` is a tile of swizzled SMEM, and each `a` such a tile or an array in `ACC_LAYOUT`.
    M is a multiple of 64, K of 16 and N of 8. Every warp reads all of `b`, so with an M of 64,
    SMEM's bandwidth bounds the product, and with 128 the matrix units do.
    """
    for a, b in pairs:
        plus = ptx.mma(a if isinstance(a, jax.Array) else View.of(a), View.of(b), plus)
    assert plus is not None
    return plus


def transposed(tile: Ref | View) -> View:
    view = View.of(tile)
    return view._replace(is_transposed=not view.is_transposed)


def columns(tile: Ref, start: int, size: int) -> View:
    """Part of a tile, as an operand. Pallas's own slices must be whole lines of 64 columns."""
    return View(tile, start, size)
