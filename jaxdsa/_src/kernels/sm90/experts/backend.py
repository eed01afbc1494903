"""`ExpertsBackend` on Hopper. A tile of a result has 128 rows, and up to 256 columns.

The tensor cores bound the products. JAX's own grouped kernels reach half their rate, cannot gather,
and do not compile for an absent GPU.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxdsa._src.contracts.experts import (
    ExpertTiles,
    GatedTerm,
    Matrices,
    Rows,
    Swiglu,
    Term,
    Terms,
)
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.experts import operands, tokens
from jaxdsa._src.kernels.common.experts.operands import (
    Piled,
    padded_columns,
    rows_in_tiles,
)
from jaxdsa._src.kernels.common.launch import launches_unbatched, pad_to, round_up
from jaxdsa._src.kernels.common.tiles import (
    BLOCK,
    PER_ROW,
    TILE,
    across_columns,
    load_small,
    sm_count,
)
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.experts.narrow import rows_times_narrow
from jaxdsa._src.kernels.sm90.experts.pipeline import (
    Gather,
    Piece,
    Pipeline,
    Work,
    line_of,
    sigmoid,
)
from jaxdsa._src.kernels.sm90.stages import CONSUMERS, launch

declines, top_k, combine = operands.declines, tokens.top_k, tokens.combine


@launches_unbatched
def product(terms: Sequence[Term], groups: ExpertTiles, *, transposed: bool) -> jax.Array:
    multiply = rows_times_narrow if terms[0][1].is_narrow else _rows_times_matrices
    (out,) = multiply([(rows, [x]) for rows, x in terms], groups, transposed)
    return out


@launches_unbatched
def gated_product(
    terms: Sequence[GatedTerm], weights: jax.Array, groups: ExpertTiles, *, activation: Swiglu
) -> tuple[jax.Array, jax.Array, jax.Array]:
    pairs = [(rows, [gate, up]) for rows, gate, up in terms]
    multiply = rows_times_narrow if terms[0][1].is_narrow else _rows_times_matrices
    gate, up, hidden = multiply(pairs, groups, False, activation, weights)
    return gate, up, hidden


@launches_unbatched
def fp8(
    terms: Terms,
    scales: jax.Array,
    weights: jax.Array | None,
    groups: ExpertTiles,
    *,
    dtype: DTypeLike,
    activation: Swiglu | None,
) -> list[jax.Array]:
    """The tensor cores sum FP8 in about 14 bits, in both passes."""
    if jnp.dtype(dtype) != jnp.bfloat16:
        raise ValueError(f"The experts' FP8 kernels need bfloat16 tokens, not {jnp.dtype(dtype)}.")
    given = [term for term in terms if term[0].array.dtype != dtype]
    if wide := terms[len(given) :]:
        given.append(_as_bytes(wide, given[0][0].array.dtype))
    wide_steps = given[-1][0].array.shape[1] // BLOCK if wide else 0
    return _rows_times_matrices(given, groups, True, activation, weights, _Fp8(scales, wide_steps))


class _Fp8(NamedTuple):
    scales: jax.Array
    wide_steps: int


def _as_bytes(terms: Terms, dtype: DTypeLike) -> tuple[Rows, list[Matrices]]:
    """One term, padded before its type changes: XLA need not keep the bits of an FP8 NaN."""
    rows = padded_columns(jnp.concatenate([x.gathered() for x, _ in terms], axis=1), TILE)
    matrices = []
    for parts in zip(*(own for _, own in terms), strict=True):
        joined = jnp.concatenate([stack[layer] for stack, layer in parts], axis=2)
        padded = pad_to(joined, len(joined), round_up(joined.shape[1], BLOCK), rows.shape[1])
        matrices.append(Matrices.of(padded.view(dtype)))
    return Rows(rows.view(dtype)), matrices


class _Term(NamedTuple):
    rows: Rows
    matrices: list[Piled]  # One for each sum.


def _rows_times_matrices(
    given: Terms,
    groups: ExpertTiles,
    transposed: bool,
    activation: Swiglu | None = None,
    weights: jax.Array | None = None,
    in_fp8: _Fp8 | None = None,
) -> list[jax.Array]:
    """A sum for each of a term's matrices. With an activation, two sums give a third result."""
    down, sums, dtype = len(groups.expert), len(given[0][1]), given[0][0].array.dtype
    columns = given[0][1][0].stack.shape[2 if transposed else 3]
    width = _width(down, columns, 4 * TILE // sums)
    across = pl.cdiv(columns, width)
    gathers = any(rows.tokens is not None for rows, _ in given)
    terms, line = [], line_of(dtype)
    for (array, ids), matrices in given:
        if gathers and ids is None:  # Every step must signal the same barriers.
            ids = jnp.arange(down * BLOCK)
        piled = [Piled.of(x, groups, line) for x in matrices]
        terms.append(_Term(Rows(padded_columns(array, line), ids), piled))
    all_steps = sum(term.rows.array.shape[1] for term in terms) // line

    def kernel(
        terms: list[_Term], used: Ref, filled: Ref, weights: Ref, scales: Ref, *rest: Ref
    ) -> None:
        *results, pipeline = rest

        def load(tile: jax.Array, done: jax.Array) -> jax.Array:
            for term in terms:
                place = lax.div(tile, across), lax.rem(tile, across)
                done = _load_term(pipeline, term, place, width, done)
            return done

        def steps(tile: jax.Array, consumer: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Half of the experts' last tiles have only padding for the second consumer."""
            own = jnp.where(filled[lax.div(tile, across)] > consumer * TILE, all_steps, 0)
            return own, all_steps - own

        def pieces(tile: jax.Array, consumer: jax.Array) -> list[Piece]:
            rows = _span(lax.div(tile, across) * CONSUMERS + consumer, TILE)
            values = [functools.partial(_part_of_sum, which) for which in range(sums)]
            if scales is not None:
                own_scales = load_small(scales.at[rows], PER_ROW)
                values = [functools.partial(_part_scaled, own_scales, x) for x in range(sums)]
            if activation is not None:
                own_weights = load_small(weights.at[rows], PER_ROW)
                values.append(
                    functools.partial(_part_activated, activation, own_weights, values[:])
                )
            found = []
            for result, value in zip(results, values, strict=True):
                own = result.at[rows, _span(lax.rem(tile, across), width)]
                for part in range(width // TILE):
                    found.append(
                        Piece(own.at[:, _span(part, TILE)], functools.partial(value, part))
                    )
            return found

        pipeline.run(Work(used[0] * across, load, steps, pieces))

    kernel.__name__ = "experts_product" if activation is None else "experts_gated_product"
    scratch, scales = Pipeline.scratch(dtype, [width] * sums, (False, transposed), gathers), None
    if in_fp8 is not None:
        kernel.__name__ += "_fp8"
        scratch, scales = dataclasses.replace(scratch, wide_steps=in_fp8.wide_steps), in_fp8.scales
    result = jax.ShapeDtypeStruct((down * BLOCK, across * width), scratch.staging.dtype)
    run = launch(
        kernel,
        min(sm_count(), down * across),
        [result] * (1 if activation is None else 3),
        [scratch],
    )
    used = (groups.expert >= 0).sum(dtype=jnp.int32)[None]
    return [x[:, :columns] for x in run(terms, used, rows_in_tiles(groups), weights, scales)]


def _load_term(
    pipeline: Pipeline, term: _Term, place: tuple[jax.Array, jax.Array], width: int, done: jax.Array
) -> jax.Array:
    (array, tokens), (row, column) = term.rows, place
    line = line_of(array.dtype)
    steps = array.shape[1] // line
    first_rows = [pl.multiple_of(x.first_row[row], TILE) for x in term.matrices]
    ids = [] if tokens is None else [_ids(tokens, row * CONSUMERS + x) for x in range(CONSUMERS)]

    @pl.loop(0, steps)
    def _(step: jax.Array) -> None:
        channels, rights = _span(step, line), []
        left = Gather(array.at[:, channels], ids) if ids else array.at[_span(row, BLOCK), channels]
        for matrices, first in zip(term.matrices, first_rows, strict=True):
            if pipeline.turned[1]:
                rights.append(matrices.array.at[pl.ds(first + column * width, width), channels])
            else:
                own = pl.ds(first + step * TILE, TILE)
                rights.append(matrices.array.at[own, _span(column, width)])
        pipeline.fill(done + step, left, *rights)

    return done + steps


@launches_unbatched
def kernel_gradients(rows: Rows, d_out: Rows, groups: ExpertTiles) -> jax.Array:
    experts, height, columns = len(groups.rows), rows.array.shape[1], d_out.array.shape[1]
    down = pl.cdiv(height, BLOCK)
    width = _width(experts * down, columns, 4 * TILE)
    across = pl.cdiv(columns, width)
    last_half = len(groups.expert) * CONSUMERS - 1

    def experts_kernel_gradients(
        rows: Rows, d_out: Rows, groups: ExpertTiles, out: Ref, pipeline: Pipeline
    ) -> None:
        tokens = d_out.tokens if rows.tokens is None else rows.tokens

        def steps_of(tile: jax.Array) -> jax.Array:
            return lax.div(groups.rows[lax.div(tile, down * across)] + TILE - 1, TILE)

        def load(tile: jax.Array, done: jax.Array) -> jax.Array:
            first = groups.first_tile[lax.div(tile, down * across)] * CONSUMERS
            left = _span(lax.rem(lax.div(tile, across), down), BLOCK)
            right, steps = _span(lax.rem(tile, across), width), steps_of(tile)

            def ids_of(step: jax.Array | int) -> list[jax.Array]:
                return (
                    [] if tokens is None else [_ids(tokens, jnp.minimum(first + step, last_half))]
                )

            def one_step(step: jax.Array, ids: list[jax.Array]) -> list[jax.Array]:
                following = ids_of(step + 1)
                sources: list[Ref | Gather] = []
                for operand, channels in (rows, left), (d_out, right):
                    if operand.tokens is None:
                        sources.append(operand.array.at[_span(first + step, TILE), channels])
                    else:
                        sources.append(Gather(operand.array.at[:, channels], ids))
                pipeline.fill(done + step, *sources)
                return following

            lax.fori_loop(0, steps, one_step, ids_of(0))
            return done + steps

        def pieces(tile: jax.Array, consumer: jax.Array) -> list[Piece]:
            own_rows = _span(lax.div(tile, across) * CONSUMERS + consumer, TILE)
            own = out.at[own_rows, _span(lax.rem(tile, across), width)]
            return [
                Piece(own.at[:, _span(part, TILE)], functools.partial(_part_of_sum, 0, part))
                for part in range(width // TILE)
            ]

        tiles = experts * down * across
        pipeline.run(Work(tiles, load, lambda tile, _: (steps_of(tile), jnp.int32(0)), pieces))

    dtype, gathers = rows.array.dtype, rows.tokens is not None or d_out.tokens is not None
    sums = launch(
        experts_kernel_gradients,
        min(sm_count(), experts * down * across),
        jax.ShapeDtypeStruct((experts * down * BLOCK, across * width), dtype),
        [Pipeline.scratch(dtype, [width], (True, False), gathers)],
    )(
        rows._replace(array=padded_columns(rows.array, BLOCK)),
        d_out._replace(array=padded_columns(d_out.array, TILE)),
        groups,
    )
    return sums.reshape(experts, down * BLOCK, -1)[:, :height, :columns]


def _width(down: int, columns: int, widest: int) -> int:
    """Wide tiles move less, unless they would leave half of the SMs idle."""
    narrow_tiles = pl.cdiv(columns, TILE)
    for parts in 4, 2, 3:  # Three are for widths such as 2,880, which two do not divide.
        is_enough = 2 * down * narrow_tiles >= parts * sm_count()
        if parts * TILE <= widest and narrow_tiles % parts == 0 and is_enough:
            return parts * TILE
    return TILE


def _span(number: jax.Array | int, size: int) -> pl.Slice:
    return pl.Slice(number * size, size)


def _ids(tokens: Ref, number: jax.Array) -> jax.Array:
    return load_small(tokens.at[_span(number, TILE)], ptx.GATHER_LAYOUT)


def _part_of_sum(which: int, part: int, sums: list[jax.Array]) -> jax.Array:
    return sums[which][:, part * TILE : (part + 1) * TILE]


def _part_scaled(scales: jax.Array, which: int, part: int, sums: list[jax.Array]) -> jax.Array:
    own = _part_of_sum(which, part, sums)
    return (own.astype(jnp.float32) * across_columns(scales, TILE)).astype(own.dtype)


def _part_activated(
    activation: Swiglu,
    weights: jax.Array,
    gate_and_up: Sequence[Callable[[int, list[jax.Array]], jax.Array]],
    part: int,
    sums: list[jax.Array],
) -> jax.Array:
    gate, up = (value(part, sums) for value in gate_and_up)
    return (activation(gate, up, sigmoid) * across_columns(weights, TILE)).astype(gate.dtype)
