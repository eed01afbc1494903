"""`ExpertsBackend` for every GPU: a plain tiled matrix product.

A block is one warpgroup, and computes 128 x 128 of the result. L2's bandwidth bounds it.
"""

import functools
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common import experts
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
    TILE,
    block_coordinates,
    full,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.toolkit import (
    launch,
    mma_sum,
    prefetching,
    stage_count,
    transposed,
)


def _multiply(product: experts.Product) -> jax.Array:
    dtype, turned = product.operands[0].dtype, product.turned
    down, across = (size // BLOCK for size in product.shape)
    left_shape = (TILE, BLOCK) if turned[0] else (BLOCK, TILE)
    right_shape = (BLOCK, TILE) if turned[1] else (TILE, BLOCK)

    def scratch_for(stages: int) -> list[Any]:
        return [swizzled_smem((stages, *shape), dtype) for shape in (left_shape, right_shape)]

    stages = stage_count(scratch_for, 2, most_blocks=2)

    def kernel(operands: list[Ref], table: Ref, out: Ref, lefts: Ref, rights: Ref) -> None:
        row, column = block_coordinates(down, across)
        work = product.work_of(table, row, column, across)

        def start(step: jax.Array, stage: jax.Array) -> None:
            _copy(operands[0], *work.left(step), lefts.at[stage])
            _copy(operands[1], *work.right(step), rights.at[stage])

        @pl.when(work.is_wanted)
        def _() -> None:
            wait_for = prefetching(start, work.steps, stages)

            def one_step(step: jax.Array, total: jax.Array) -> jax.Array:
                stage = wait_for(step)
                left = transposed(lefts.at[stage]) if turned[0] else lefts.at[stage]
                right = transposed(rights.at[stage]) if turned[1] else rights.at[stage]
                return mma_sum([(left, right)], total)

            total = lax.fori_loop(0, work.steps, one_step, full((BLOCK, BLOCK), 0, ACC_LAYOUT))
            _store(
                total.astype(dtype), rights, out.at[:, pl.ds(column * BLOCK, BLOCK)], row * BLOCK
            )

    kernel.__name__ = product.name
    out_type = jax.ShapeDtypeStruct(product.shape, dtype)
    run = launch(kernel, down * across, out_type, scratch_for(stages))
    return run(list(product.operands), product.table)


def _copy(source: Ref, down: Any, across: Any, tile: Ref) -> None:
    """The place is in units of the tile."""
    rows, columns = tile.shape
    ptx.copy_rows(source.at[:, pl.ds(across * columns, columns)], down * rows, tile)


def _store(total: jax.Array, stages: Ref, target: Ref, first: jax.Array) -> None:
    """Each half of the result passes through a stage, so that it is stored in whole lines."""
    _, rows, columns = stages.shape
    corners = (0, 0), (BLOCK - rows, BLOCK - columns)
    ptx.sync_block()
    for stage, (row, column) in enumerate(corners):
        stages[stage] = total[row : row + rows, column : column + columns]
    ptx.sync_block()
    for stage, (row, column) in enumerate(corners):
        ptx.store_rows(stages.at[stage], target.at[:, column : column + columns], first + row)


declines = experts.declines
product = functools.partial(experts.product, multiply=_multiply)
kernel_gradients = functools.partial(experts.kernel_gradients, multiply=_multiply)
