"""The kernel that takes the gradients of what was prepared back to inputs with a decay per channel.

Each of two warpgroups takes 64 channels. They meet only for the gradient of the L2 norm.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.delta import chunks
from jaxdsa._src.kernels.delta.chunks import (
    LEVELS,
    WIDTH,
    Chunk,
    Prepared,
    as_operand,
    by_column,
    by_row,
    meet,
    positions,
    read,
    send,
    spans,
    sum_rows,
    times_rows,
    write,
)
from jaxdsa._src.kernels.delta.gates import Gate, as_exponents, decay_over
from jaxdsa._src.kernels.delta.prepared_gradients import D_BETA, D_DECAY, PreparedGradients
from jaxdsa._src.kernels.tiles import (
    PER_ROW,
    TILE,
    across_columns,
    load_small,
    sum_of_products,
    swizzled_buffer,
    transposed,
)
from jaxdsa._src.sequence.recurrence import DeltaInputs, DeltaOptions


class _Tiles(NamedTuple):
    """One warpgroup's. The three gradients become scratch once they are read."""

    query: Ref
    key: Ref
    gate: Ref
    d_query: Ref
    d_read: Ref
    d_write: Ref
    d_scores: Ref
    d_overlaps: Ref
    overlaps: Ref
    exponents: Ref
    arrived: Ref


class _Sums(NamedTuple):
    query: jax.Array
    key: jax.Array
    log_decay: jax.Array


def channel_gradients(
    inputs: DeltaInputs,
    padded: jax.Array,
    prepared: Prepared,
    given: PreparedGradients,
    options: DeltaOptions,
) -> DeltaInputs:
    """Those of queries and keys are for each of H heads; a_log's and dt_bias's are partial sums."""
    (tokens, heads, _), dtype = inputs.value.shape, inputs.key.dtype
    gated = inputs.a_log is not None

    def delta_channel_gradients(
        inputs: DeltaInputs,
        padded: Ref,
        table: Ref,
        overlaps: Ref,
        given: PreparedGradients,
        *rest: Ref,
    ) -> None:
        (d_query, d_key, d_gate, per_token, *d_bias), rest = rest[: 4 + gated], rest[4 + gated :]
        chunk, mine = Chunk.of_block(tokens, heads), lax.axis_index("warpgroup")
        tiles, (along, met) = _Tiles(*(x.at[mine] for x in rest[:-2])), rest[-2:]
        channels = pl.ds(mine * TILE, TILE)
        sources = [chunk.of(x).at[:, channels] for x in (*inputs[:2], inputs.gate, *given[1:4])]
        sources += [*(chunk.of(given.pairs).at[:, x] for x in chunks.HALVES), chunk.of(overlaps)]
        for source, target in zip(sources, tiles, strict=False):
            plgpu.copy_gmem_to_smem(source, target, tiles.arrived)
        table, d_table = chunk.entry(table), chunk.entry(given.table)
        roles, has_padding = inputs.roles.at[chunk.tokens], padded[chunk.number]

        def gate() -> Gate:
            each = across_columns(load_small(roles, PER_ROW), TILE)
            return Gate.of(read(tiles.gate), each, inputs, chunk, options, channels)

        d_whole = by_column(d_table, D_DECAY + mine) * by_column(table, chunks.DECAY + mine)
        d_beta = by_row(d_table, D_BETA)
        plgpu.barrier_wait(tiles.arrived)
        chunks.clear_padding(has_padding, roles, tiles.query, tiles.key)
        tiles.exponents[...] = as_exponents(gate().log_decay)
        plgpu.commit_smem()

        sums, along_key = _through_state(tiles, table, d_whole)
        # Both warpgroups find the first two terms, so each gives half.
        d_beta = (d_beta + sum_rows(read(tiles.d_overlaps) * read(tiles.overlaps))) / 2 + along_key
        store_small(per_token.at[0, mine, chunk.head, chunk.tokens], d_beta)
        sums = _through_pairs(tiles, table, sums)

        totals, raw = list(sums[:2]), (tiles.query, tiles.key)
        if options.normalize:
            for place in range(2):
                store_small(along.at[place, mine], sum_rows(totals[place] * read(raw[place])))
            plgpu.barrier_arrive(met)
        d_raw, rate_terms = gate().pull_back(sums.log_decay)
        write(tiles.gate, d_raw)
        send((tiles.gate, chunk.of(d_gate).at[:, channels]))
        if gated:
            store_small(per_token.at[1, mine, chunk.head, chunk.tokens], sum_rows(rate_terms))
            store_small(chunk.entry(d_bias[0]).at[channels], _sum_columns(d_raw, tiles))
        if options.normalize:
            plgpu.barrier_wait(met)
            for place, row in enumerate((chunks.QUERY_NORM, chunks.KEY_NORM)):
                low, high = (load_small(along.at[place, half], PER_ROW) for half in range(2))
                norm = by_row(table, row)
                totals[place] -= times_rows(read(raw[place]), (low + high) * norm * norm)
        for total, tile, target in zip(totals, raw, (d_query, d_key), strict=True):
            write(tile, total)
            send((tile, chunk.of(target).at[:, channels]))
        chunks.wait_until_sent()

    out_type: list[Any] = [jax.ShapeDtypeStruct(inputs.value.shape, dtype)] * 2
    out_type += [jax.ShapeDtypeStruct(inputs.gate.shape, inputs.gate.dtype)]
    out_type += [jax.ShapeDtypeStruct((1 + gated, 2, heads, tokens), jnp.float32)]
    out_type += [jax.ShapeDtypeStruct((tokens // TILE, heads, WIDTH), jnp.float32)] * gated
    types = dtype, dtype, inputs.gate.dtype, *[dtype] * 6, jnp.float16
    scratch = [
        *(swizzled_buffer((2, TILE, TILE), kind) for kind in types),
        plgpu.Barrier(num_arrivals=len(types) - 1, num_barriers=2),
        plgpu.SMEM((2, 2, TILE), jnp.float32),
        plgpu.Barrier(num_arrivals=2),
    ]
    launch = chunks.launch_over_chunks(
        delta_channel_gradients,
        inputs.value,
        out_type,
        scratch,
        num_threads=2,
        thread_name="warpgroup",
    )
    d_query, d_key, d_gate, per_token, *d_bias = launch(
        inputs._replace(value=None, beta=None), padded, prepared.table, prepared.overlaps, given
    )
    d_beta, *rate_terms = per_token.sum(axis=1).mT
    d_parameters = (*rate_terms, *d_bias) if gated else (None, None)
    return DeltaInputs._make((d_query, d_key, None, d_gate, d_beta, *d_parameters, None))


def _add_to_spans(total: jax.Array, *terms: tuple[jax.Array, Ref]) -> jax.Array:
    """Each term is a mask [token, row] of rows' spans, and the gradients of their exponents."""
    return sum_of_products([(as_operand(mask, x.dtype), x) for mask, x in terms], plus=total)


def _through_state(tiles: _Tiles, table: Ref, d_whole: jax.Array) -> tuple[_Sums, jax.Array]:
    """From the three operands that meet the state. Also gives their part of beta's gradient."""
    row, column = positions()
    from_start = decay_over(column <= row, tiles.exponents)
    d_query = times_rows(read(tiles.d_query) * from_start, by_row(table, chunks.QUERY))
    d_key = times_rows(read(tiles.d_read) * from_start, by_row(table, chunks.KEY_NORM))
    along_key = sum_rows(d_key * read(tiles.key))
    d_key = times_rows(d_key, by_row(table, chunks.BETA))
    write(tiles.d_query, d_query * read(tiles.query) + d_key * read(tiles.key))
    to_end = decay_over(column > row, tiles.exponents)
    d_written = times_rows(read(tiles.d_write) * to_end, by_row(table, chunks.WRITE))
    write(tiles.d_write, d_written * read(tiles.key))
    plgpu.commit_smem()
    d_log_decay = _add_to_spans(
        d_whole, (row <= column, tiles.d_query), (row > column, tiles.d_write)
    )
    return _Sums(d_query, d_key + d_written, d_log_decay), along_key


def _through_pairs(tiles: _Tiles, table: Ref, sums: _Sums) -> _Sums:
    """Level by level, as they were formed.

    At a level, a token is either the later one of all its pairs or the earlier one. So one product
    with a symmetric matrix serves both sides.
    """
    row, column = positions()
    for tile, factor in (tiles.d_scores, chunks.QUERY), (tiles.d_overlaps, chunks.READ):
        scaled = times_rows(read(tile) * by_column(table, chunks.KEY_NORM), by_row(table, factor))
        write(tile, scaled)
        if factor == chunks.QUERY:
            own = sum_rows(jnp.where(row == column, scaled, 0.0))
        write(tile, jnp.where(column < row, scaled, read(transposed(tile))))
    mixed, keys, d_exponents = tiles.d_query, tiles.d_read, tiles.d_write

    def add_level(level: jax.Array, sums: _Sums) -> _Sums:
        (row, column), half = positions(), lax.shift_left(jnp.int32(1), level)
        decay, later = decay_over(spans(row, column, half), tiles.exponents), row & half > 0
        write(keys, read(tiles.key) * decay)
        write(mixed, jnp.where(later, read(tiles.query), read(tiles.key)) * decay)
        plgpu.commit_smem()

        def pull_back(pairs: Ref, operand: Ref) -> jax.Array:
            wanted = jnp.where(meet(row, column, half), read(pairs), 0.0).astype(pairs.dtype)
            return sum_of_products([(wanted, operand)]) * decay

        of_scores = pull_back(tiles.d_scores, mixed)
        d_query = jnp.where(later, of_scores, 0.0)
        d_key = pull_back(tiles.d_overlaps, keys) + jnp.where(later, 0.0, of_scores)
        write(d_exponents, d_query * read(tiles.query) + d_key * read(tiles.key))
        plgpu.commit_smem()
        d_log_decay = _add_to_spans(sums.log_decay, (spans(column, row, half), d_exponents))
        return _Sums(sums.query + d_query, sums.key + d_key, d_log_decay)

    sums = sums._replace(
        query=sums.query + times_rows(read(tiles.key), own),
        key=sums.key + times_rows(read(tiles.query), own),
    )
    return lax.fori_loop(0, LEVELS, add_level, sums)


def _sum_columns(matrix: jax.Array, tiles: _Tiles) -> jax.Array:
    """Through the transpose, in two terms of 16 bits: a sum across warps needs shared scratch."""
    rounded = matrix.astype(tiles.d_read.dtype).astype(jnp.float32)
    write(tiles.d_read, rounded)
    write(tiles.d_write, matrix - rounded)
    return sum_rows(read(transposed(tiles.d_read)) + read(transposed(tiles.d_write)))
