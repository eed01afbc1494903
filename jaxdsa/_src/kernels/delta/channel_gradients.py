"""The kernel that takes both scans' results back to inputs with a decay per channel.

Each of two warpgroups takes 64 channels. They meet once their tiles have arrived, and again for the
gradient of the L2 norm.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.delta import chunks, masks
from jaxdsa._src.kernels.delta.chunks import (
    LEVELS,
    WIDTH,
    Chunk,
    Prepared,
    by_column,
    by_row,
    over_halves,
    read,
    read_narrow,
    send,
    sum_rows,
    times_rows,
    write,
)
from jaxdsa._src.kernels.delta.gates import Gate, as_exponents, decay_over
from jaxdsa._src.kernels.delta.scanned import Scanned, diagonal, pull_back_values
from jaxdsa._src.kernels.tiles import (
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    down_rows,
    load_small,
    sum_of_products,
    swizzled_buffer,
    transposed,
)
from jaxdsa._src.sequence.recurrence import DeltaInputs, DeltaOptions


class _Tiles(NamedTuple):
    """With an axis for the two warpgroups. Both read the first three whole."""

    d_out: Ref
    d_errors: Ref
    updates: Ref
    query: Ref
    key: Ref
    value: Ref
    states: Ref  # For each half of the value channels. Then the gradients of the pairs.
    d_states: Ref  # The same. Then scratch.
    gate: Ref
    exponents: Ref
    vectors: Ref  # What the norms' gradients need from each warpgroup, and the state's decay's.
    table: Ref
    gate_in: Ref
    arrived: Ref


class _Sums(NamedTuple):
    query: jax.Array
    key: jax.Array
    log_decay: jax.Array


def channel_gradients(
    inputs: DeltaInputs,
    padded: jax.Array,
    prepared: Prepared,
    scanned: Scanned,
    options: DeltaOptions,
) -> DeltaInputs:
    """Those of queries and keys are for each of H heads; a_log's and dt_bias's are partial sums."""
    (tokens, heads, _), dtype = inputs.value.shape, inputs.key.dtype
    gated = inputs.a_log is not None

    def delta_channel_gradients(
        inputs: DeltaInputs, padded: Ref, table: Ref, overlaps: Ref, scanned: Scanned, *rest: Ref
    ) -> None:
        d_query, d_key, d_value, d_gate, per_token, *d_bias = rest[: len(out_type)]
        *buffers, overlaps_tile, admitted, met = rest[len(out_type) :]
        chunk, mine = Chunk.of_block(tokens, heads), lax.axis_index("warpgroup")
        both, channels = _Tiles(*buffers), pl.ds(mine * TILE, TILE)
        tiles = _Tiles._make(
            [x.at[mine] for x in xs] if isinstance(xs, list) else xs.at[mine] for xs in both
        )
        plgpu.copy_gmem_to_smem(chunk.entry(table), tiles.table, tiles.gate_in)
        _fetch(inputs, scanned, chunk, channels, tiles)
        rows = pl.ds(mine * (TILE // 2), TILE // 2)
        plgpu.copy_gmem_to_smem(chunk.of(overlaps).at[rows], overlaps_tile.at[rows], tiles.arrived)
        table, roles, has_padding = tiles.table, inputs.roles.at[chunk.tokens], padded[chunk.number]
        role = load_small(roles, PER_ROW)

        def gate() -> Gate:
            each = across_columns(role, TILE)
            return Gate.of(read(tiles.gate), each, inputs, chunk, options, channels)

        def leave(tile: Ref, target: Ref) -> None:
            send((tile, chunk.of(target).at[:, channels]))

        plgpu.barrier_wait(tiles.gate_in)
        tiles.exponents[...] = as_exponents(gate().log_decay)
        plgpu.barrier_wait(tiles.arrived)
        chunks.clear_padding(has_padding, roles, tiles.query, tiles.key, tiles.value, tiles.d_out)
        plgpu.barrier_arrive(admitted)
        d_beta = pull_back_values(tiles.d_errors, tiles.value, by_row(table, chunks.BETA))
        leave(tiles.value, d_value)
        plgpu.barrier_wait(admitted)

        whole = ([x.at[0], x.at[1]] for x in both[:3])
        given = Scanned._make((*whole, tiles.states, tiles.d_states))
        sums, along_key = _through_state(given, tiles, table, by_row(table, chunks.DECAY + mine))
        own, along_overlaps = _pair_gradients(given, table, overlaps_tile)
        d_beta += along_key + along_overlaps / 2  # Both warpgroups find the last term.
        store_small(per_token.at[0, mine, chunk.head, chunk.tokens], d_beta)
        sums = _through_pairs(tiles, own, sums)

        totals, raw = list(sums[:2]), (tiles.query, tiles.key)
        if options.normalize:
            for place in range(2):
                store_small(tiles.vectors.at[place], sum_rows(totals[place] * read(raw[place])))
            plgpu.barrier_arrive(met)
        d_raw, rate_terms = gate().pull_back(sums.log_decay)
        write(tiles.gate, d_raw)
        leave(tiles.gate, d_gate)
        if gated:
            store_small(per_token.at[1, mine, chunk.head, chunk.tokens], sum_rows(rate_terms))
            store_small(chunk.entry(d_bias[0]).at[channels], _sum_columns(d_raw, tiles.d_states))
        if options.normalize:
            plgpu.barrier_wait(met)
            for place, row in enumerate((chunks.QUERY_NORM, chunks.KEY_NORM)):
                low, high = (load_small(both.vectors.at[half, place], PER_ROW) for half in range(2))
                norm = by_row(table, row)
                totals[place] -= times_rows(read(raw[place]), (low + high) * norm * norm)
        for total, tile, target in zip(totals, raw, (d_query, d_key), strict=True):
            write(tile, total)
            leave(tile, target)
        chunks.wait_until_sent()

    out_type: list[Any] = [jax.ShapeDtypeStruct(inputs.value.shape, dtype)] * 3
    out_type += [jax.ShapeDtypeStruct(inputs.gate.shape, inputs.gate.dtype)]
    out_type += [jax.ShapeDtypeStruct((1 + gated, 2, heads, tokens), jnp.float32)]
    out_type += [jax.ShapeDtypeStruct((tokens // TILE, heads, WIDTH), jnp.float32)] * gated
    each = swizzled_buffer((2, TILE, TILE), dtype)
    scratch = [
        *[each] * 6,
        *[[each] * 2] * 2,
        *(swizzled_buffer((2, TILE, TILE), kind) for kind in (inputs.gate.dtype, jnp.float16)),
        plgpu.SMEM((2, 3, TILE), jnp.float32),
        plgpu.SMEM((2, *chunks.TABLE_SHAPE), jnp.float32),
        plgpu.Barrier(num_arrivals=2, num_barriers=2),
        plgpu.Barrier(num_arrivals=11, num_barriers=2),
        swizzled_buffer((TILE, TILE), dtype),
        *[plgpu.Barrier(num_arrivals=2)] * 2,
    ]
    launch = chunks.launch_over_chunks(
        delta_channel_gradients,
        inputs.value,
        out_type,
        scratch,
        num_threads=2,
        thread_name="warpgroup",
    )
    d_query, d_key, d_value, d_gate, per_token, *d_bias = launch(
        inputs._replace(beta=None), padded, prepared.table, prepared.overlaps, scanned
    )
    d_beta, *rate_terms = per_token.sum(axis=1).mT
    d_parameters = (*rate_terms, *d_bias) if gated else (None, None)
    return DeltaInputs._make((d_query, d_key, d_value, d_gate, d_beta, *d_parameters, None))


def _fetch(inputs: DeltaInputs, scanned: Scanned, chunk: Chunk, mine: Any, tiles: _Tiles) -> None:
    plgpu.copy_gmem_to_smem(chunk.of(inputs.gate).at[:, mine], tiles.gate, tiles.gate_in)
    sources = [chunk.of(x) for x in (*scanned[:3], *inputs[:3])]
    sources += [chunk.state(x, part) for x in scanned[3:] for part in range(2)]
    for source, target in zip(sources, (*tiles[:6], *tiles.states, *tiles.d_states), strict=True):
        plgpu.copy_gmem_to_smem(source.at[:, mine], target, tiles.arrived)


def _add_to_spans(total: jax.Array, *terms: tuple[masks.Mask, Ref]) -> jax.Array:
    """Each term is a mask [token, row] of rows' spans, and the gradients of their exponents."""
    plgpu.commit_smem()
    return sum_of_products([(mask.as_operand(x.dtype), x) for mask, x in terms], plus=total)


def _through_state(
    given: Scanned, tiles: _Tiles, table: Ref, whole_decay: jax.Array
) -> tuple[_Sums, jax.Array]:
    """From the three operands that meet the state. Also gives their part of beta's gradient."""
    d_whole = diagonal(over_halves(map(transposed, given.states), given.d_states))
    store_small(tiles.vectors.at[2], d_whole * whole_decay)
    d_to_end, d_from_start = tiles.d_states
    d_written = over_halves(given.updates, given.d_states)
    d_written *= decay_over(masks.later(), tiles.exponents)
    d_written = times_rows(d_written, by_row(table, chunks.WRITE))
    write(d_to_end, d_written * read(tiles.key))

    from_start = decay_over(masks.earlier(or_same=True), tiles.exponents)
    d_query = over_halves(given.d_out, given.states) * from_start
    d_query = times_rows(d_query, by_row(table, chunks.QUERY))
    d_key = over_halves(given.d_errors, given.states) * from_start
    d_key = times_rows(d_key, -by_row(table, chunks.KEY_NORM))
    along_key = sum_rows(d_key * read(tiles.key))
    d_key = times_rows(d_key, by_row(table, chunks.BETA))
    write(d_from_start, d_query * read(tiles.query) + d_key * read(tiles.key))
    d_log_decay = _add_to_spans(
        down_rows(load_small(tiles.vectors.at[2], PER_COLUMN), TILE),
        (masks.later(or_same=True), d_from_start),
        (masks.earlier(), d_to_end),
    )
    return _Sums(d_query, d_key + d_written, d_log_decay), along_key


def _pair_gradients(given: Scanned, table: Ref, overlaps: Ref) -> tuple[jax.Array, jax.Array]:
    """Replaces the states by the gradients of the scores below the diagonal, and of the overlaps
    on both sides of it. Gives that of the scores on it, and the overlaps' part of beta's.
    """
    (d_scores, d_overlaps), updates = given.states, [*map(transposed, given.updates)]
    column_norm = by_column(table, chunks.KEY_NORM)
    scaled = times_rows(
        over_halves(given.d_out, updates) * column_norm, by_row(table, chunks.QUERY)
    )
    own = diagonal(scaled)
    write(d_scores, masks.earlier().keep(scaled.astype(d_scores.dtype)))
    negated = over_halves(given.d_errors, updates)
    d_beta = -sum_rows(negated * read(overlaps))
    scaled = times_rows(negated * column_norm, -by_row(table, chunks.READ))
    lower = masks.earlier().keep(scaled.astype(d_overlaps.dtype))
    write(d_overlaps, lower)
    write(d_overlaps, lower + read_narrow(transposed(d_overlaps)))
    return own, d_beta


def _through_pairs(tiles: _Tiles, own: jax.Array, sums: _Sums) -> _Sums:
    """Level by level, as they were formed.

    At a level, a token is either the later one of all its pairs or the earlier one. So one decay
    for each token serves both sides.
    """
    (d_scores, d_overlaps), (queries, keys) = tiles.states, tiles.d_states

    def add_level(level: jax.Array, sums: _Sums) -> _Sums:
        half = lax.shift_left(jnp.int32(1), level)
        decay = decay_over(masks.spans(half), tiles.exponents)
        write(keys, read(tiles.key) * decay)
        write(queries, read(tiles.query) * decay)
        plgpu.commit_smem()

        def pull_back(*terms: tuple[Ref, Ref]) -> jax.Array:
            pairs = [read_narrow(x) for x, _ in terms]
            wanted = map(masks.other_half(half).keep, pairs)
            return (
                sum_of_products([(x, y) for x, (_, y) in zip(wanted, terms, strict=True)]) * decay
            )

        d_key = pull_back((d_overlaps, keys), (transposed(d_scores), queries))
        d_exponents, of_key = d_key * read(tiles.key), sums.key + d_key
        d_query = pull_back((d_scores, keys))
        write(queries, d_exponents + d_query * read(tiles.query))
        d_log_decay = _add_to_spans(sums.log_decay, (masks.spanned_by(half), queries))
        return _Sums(sums.query + d_query, of_key, d_log_decay)

    sums = sums._replace(
        query=sums.query + times_rows(read(tiles.key), own),
        key=sums.key + times_rows(read(tiles.query), own),
    )
    return lax.fori_loop(0, LEVELS, add_level, sums)


def _sum_columns(matrix: jax.Array, scratch: Ref) -> jax.Array:
    """Through the transpose, in two terms of 16 bits: a sum across warps needs shared scratch."""
    high, low = scratch
    rounded = matrix.astype(high.dtype).astype(jnp.float32)
    write(high, rounded)
    write(low, matrix - rounded)
    return sum_rows(read(transposed(high)) + read(transposed(low)))
