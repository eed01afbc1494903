"""`ExpertsBackend` for every GPU: a plain tiled matrix product. XLA gathers and activates.

A block is one warpgroup, and computes 128 x 128 of the result, 64 terms of a sum at a time. L2's
bandwidth bounds it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxdsa._src.contracts.experts import ExpertTiles, GatedTerm, Rows, Swiglu, Term
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.experts import operands, tokens
from jaxdsa._src.kernels.common.experts.operands import Piled, padded_columns
from jaxdsa._src.kernels.common.launch import launches_unbatched
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
    TILE,
    block_coordinates,
    full,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx, toolkit
from jaxdsa._src.kernels.portable.experts.narrow import rows_times_narrow

declines, top_k, combine = operands.declines, tokens.top_k, tokens.combine
fp8 = None  # An A100 has no FP8 products, and this family has one code path.


class _Tiles(NamedTuple):
    """The stages of the two operands, and whether each is stored transposed."""

    lefts: Ref
    rights: Ref
    turned: tuple[bool, bool]

    def added(
        self,
        total: jax.Array,
        steps: jax.Array | int,
        start: Callable[[jax.Array, Ref, Ref], None],
    ) -> jax.Array:
        """`start(step, left, right)` begins the copies of a step's operands."""
        wait_for = toolkit.prefetching(
            lambda step, stage: start(step, self.lefts.at[stage], self.rights.at[stage]),
            steps,
            self.lefts.shape[0],
        )

        def one_step(step: jax.Array, total: jax.Array) -> jax.Array:
            stage = wait_for(step)
            left, right = self.lefts.at[stage], self.rights.at[stage]
            left = toolkit.transposed(left) if self.turned[0] else left
            right = toolkit.transposed(right) if self.turned[1] else right
            return toolkit.mma_sum([(left, right)], total)

        total = lax.fori_loop(0, steps, one_step, total)
        ptx.sync_block()  # The stages are free again.
        return total


def _launch(
    kernel: Callable[..., None], down: int, across: int, dtype: DTypeLike, turned: tuple[bool, bool]
) -> Callable[..., jax.Array]:
    left = (TILE, BLOCK) if turned[0] else (BLOCK, TILE)
    right = (BLOCK, TILE) if turned[1] else (TILE, BLOCK)

    def scratch_for(stages: int) -> list[Ref]:
        return [swizzled_smem((stages, *shape), dtype) for shape in (left, right)]

    scratch = scratch_for(toolkit.stage_count(scratch_for, 2, most_blocks=2))
    out_type = jax.ShapeDtypeStruct((down * BLOCK, across * BLOCK), dtype)
    return toolkit.launch(kernel, down * across, out_type, scratch)


@launches_unbatched
def product(terms: Sequence[Term], groups: ExpertTiles, *, transposed: bool) -> jax.Array:
    if terms[0][1].is_narrow:
        return rows_times_narrow(terms, groups, transposed)
    columns, turned = terms[0][1].stack.shape[2 if transposed else 3], (False, transposed)
    down, across = len(groups.expert), pl.cdiv(columns, BLOCK)

    def experts_product(
        terms: list[tuple[Ref, Piled]], expert: Ref, out: Ref, *stages: Ref
    ) -> None:
        (row, column), tiles = block_coordinates(down, across), _Tiles(stages[0], stages[1], turned)

        def start(
            rows: Ref, matrices: Ref, first: jax.Array, step: jax.Array, left: Ref, right: Ref
        ) -> None:
            _copy(rows, row * BLOCK, step, left)
            if transposed:
                _copy(matrices, first + column * BLOCK, step, right)
            else:
                _copy(matrices, first + step * TILE, column, right)

        @pl.when(expert[row] >= 0)
        def _() -> None:
            total = full((BLOCK, BLOCK), 0, ACC_LAYOUT)
            for rows, matrices in terms:
                start_term = functools.partial(start, rows, matrices.array, matrices.first_row[row])
                total = tiles.added(total, rows.shape[1] // TILE, start_term)
            _store(total, tiles.rights, out, row, column)

    padded = [
        (padded_columns(rows.gathered(), TILE), Piled.of(x, groups, BLOCK)) for rows, x in terms
    ]
    run = _launch(experts_product, down, across, padded[0][0].dtype, turned)
    return run(padded, groups.expert)[:, :columns]


def gated_product(
    terms: Sequence[GatedTerm], weights: jax.Array, groups: ExpertTiles, *, activation: Swiglu
) -> tuple[jax.Array, jax.Array, jax.Array]:
    gate = product([(rows, x) for rows, x, _ in terms], groups, transposed=False)
    up = product([(rows, x) for rows, _, x in terms], groups, transposed=False)
    return gate, up, activation.weighted(gate, up, weights)


@launches_unbatched
def kernel_gradients(rows: Rows, d_out: Rows, groups: ExpertTiles) -> jax.Array:
    experts, height, columns = len(groups.rows), rows.array.shape[1], d_out.array.shape[1]
    down, across, turned = pl.cdiv(height, BLOCK), pl.cdiv(columns, BLOCK), (True, False)

    def experts_kernel_gradients(
        rows: Ref, d_out: Ref, groups: ExpertTiles, out: Ref, *stages: Ref
    ) -> None:
        expert, row, column = block_coordinates(experts, down, across)
        first, tiles = groups.first_tile[expert] * BLOCK, _Tiles(stages[0], stages[1], turned)

        def start(step: jax.Array, left: Ref, right: Ref) -> None:
            _copy(rows, first + step * TILE, row, left)
            _copy(d_out, first + step * TILE, column, right)

        steps = lax.div(groups.rows[expert] + TILE - 1, jnp.int32(TILE))
        total = tiles.added(full((BLOCK, BLOCK), 0, ACC_LAYOUT), steps, start)
        _store(total, tiles.rights, out, expert * down + row, column)

    run = _launch(experts_kernel_gradients, experts * down, across, rows.array.dtype, turned)
    sums = run(*(padded_columns(x.gathered(), BLOCK) for x in (rows, d_out)), groups)
    return sums.reshape(experts, down * BLOCK, -1)[:, :height, :columns]


def _copy(source: Ref, first_row: jax.Array, across: jax.Array, tile: Ref) -> None:
    """`across` is in units of the tile's width."""
    columns = tile.shape[1]
    ptx.copy_rows(source.at[:, pl.ds(across * columns, columns)], first_row, tile)


def _store(total: jax.Array, stages: Ref, out: Ref, down: jax.Array, across: jax.Array) -> None:
    """Each half of the result passes through a stage, so that it is stored in whole lines."""
    _, rows, columns = stages.shape
    corners = (0, 0), (BLOCK - rows, BLOCK - columns)
    total, target = total.astype(out.dtype), out.at[:, pl.ds(across * BLOCK, BLOCK)]
    for stage, (row, column) in enumerate(corners):
        stages[stage] = total[row : row + rows, column : column + columns]
    ptx.sync_block()
    for stage, (row, column) in enumerate(corners):
        ptx.store_rows(
            stages.at[stage], target.at[:, column : column + columns], down * BLOCK + row
        )
