"""The kernel that takes both scans' results back to inputs with a decay per head.

Two blocks share a multiprocessor, so that one computes while the other loads. That leaves each six
buffers for ten operands: the later ones arrive in buffers that have had their last use.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.delta import chunks, masks
from jaxdsa._src.kernels.delta.chunks import (
    HALVES,
    WIDTH,
    Chunk,
    Prepared,
    by_column,
    by_row,
    over_halves,
    read,
    send,
    sum_rows,
    times_rows,
    write,
)
from jaxdsa._src.kernels.delta.gates import Gate, decay_between_tokens
from jaxdsa._src.kernels.delta.scanned import Scanned, diagonal, pull_back_values
from jaxdsa._src.kernels.tiles import (
    PER_ROW,
    TILE,
    across_columns,
    load_small,
    operand_buffer,
    sum_of_products,
    transposed,
)
from jaxdsa._src.sequence.recurrence import DeltaInputs, DeltaOptions

# The rows of a block's vectors. The last three are gradients of logarithms of decays.
_LOG_DECAY, _D_WHOLE, _D_FROM_START, _D_TO_END = range(4)


class _Shared(NamedTuple):
    updates: Ref  # Then the gradients of the scores and the overlaps.
    d_errors: Ref  # Then the keys' gradient.
    states: Ref  # Two. Then the queries and the values.
    d_states: Ref  # Two. Then the keys and the output's gradient, and then the queries' gradient.
    exponents: Ref
    vectors: Ref
    arrived: Ref
    refilled: Ref  # One for the `d_states`, and one for the `states`.


class _Factors(NamedTuple):
    """The rows of a chunk's table."""

    query: jax.Array
    read: jax.Array
    write: jax.Array
    beta: jax.Array
    query_norm: jax.Array
    key_norm: jax.Array
    whole_decay: jax.Array


def head_gradients(
    inputs: DeltaInputs,
    padded: jax.Array,
    prepared: Prepared,
    scanned: Scanned,
    options: DeltaOptions,
) -> DeltaInputs:
    """Those of queries and keys are for each of H heads, and those of a_log for each token."""
    (tokens, heads, _), dtype = inputs.value.shape, inputs.key.dtype

    def delta_head_gradients(
        inputs: DeltaInputs,
        padded: Ref,
        table: Ref,
        scanned: Scanned,
        d_query: Ref,
        d_key: Ref,
        d_value: Ref,
        per_token: Ref,
        *scratch: Ref,
    ) -> None:
        shared, chunk = _Shared(*scratch), Chunk.of_block(tokens, heads)
        (query, value), (key, d_out), vectors = shared.states, shared.d_states, shared.vectors
        _fetch_scanned(scanned, chunk, shared)
        table, has_padding = chunk.entry(table), padded[chunk.number]
        factors = _Factors._make(by_row(table, row) for row in range(chunks.DECAY + 1))
        roles, raw = inputs.roles.at[chunk.tokens], load_small(chunk.of(inputs.gate), PER_ROW)
        gate = Gate.of(raw, load_small(roles, PER_ROW), inputs, chunk, options)
        row, column = masks.positions()
        chunks.set_table_row(vectors, _LOG_DECAY, gate.log_decay)
        from_start = jnp.exp(
            sum_rows(jnp.where(column <= row, by_column(vectors, _LOG_DECAY), 0.0))
        )

        def prefetch(*sources: Ref) -> None:
            for source in sources:
                plgpu.async_prefetch(chunk.of(source))

        def refill(number: int, sources: tuple[Ref, Ref], targets: Ref) -> None:
            plgpu.commit_smem()  # Every warp is done with the targets.
            for source, target in zip(sources, targets, strict=True):
                plgpu.copy_gmem_to_smem(chunk.of(source), target, shared.refilled.at[number])

        def admit(number: int, targets: Ref) -> None:
            plgpu.barrier_wait(shared.refilled.at[number])
            chunks.clear_padding(has_padding, roles, *targets)

        def finish(total: jax.Array, x: Ref, norm: jax.Array, tile: Ref, target: Ref) -> None:
            if options.normalize:
                total -= times_rows(read(x), sum_rows(total * read(x)) * norm * norm)
            write(tile, total)
            send((tile, chunk.of(target)))

        prefetch(inputs.key, scanned.d_out)
        plgpu.barrier_wait(shared.arrived)
        prefetch(inputs.query, inputs.value)
        d_whole = diagonal(over_halves(shared.states, map(transposed, shared.d_states)))
        d_written = over_halves(_halves(shared.updates), shared.d_states)
        refill(0, (inputs.key, scanned.d_out), shared.d_states)
        chunks.set_table_row(vectors, _D_WHOLE, d_whole * factors.whole_decay)
        admit(0, shared.d_states)
        of_key = times_rows(d_written, factors.write)
        chunks.set_table_row(vectors, _D_TO_END, sum_rows(of_key * read(key)))
        negated = over_halves(_halves(shared.d_errors), shared.states)
        along_key = -sum_rows(negated * read(key))
        of_key -= times_rows(negated, factors.read)
        d_beta = along_key * factors.key_norm * from_start
        decay = decay_between_tokens(across_columns(gate.log_decay, TILE), shared.exponents)
        decay *= by_column(table, chunks.KEY_NORM)
        d_beta += _pair_gradients(shared, decay, factors, options.scale)
        d_scores, d_overlaps = _halves(shared.updates)

        of_query = times_rows(over_halves(_halves(d_out), shared.states), factors.query)
        refill(1, (inputs.query, inputs.value), shared.states)
        products = (d_overlaps, key), (transposed(d_overlaps), key)
        of_key = sum_of_products(products, plus=of_key)
        admit(1, shared.states)
        d_from_start = sum_rows(of_query * read(query)) + along_key * factors.read
        chunks.set_table_row(vectors, _D_FROM_START, d_from_start)
        of_query = sum_of_products([(d_scores, key)], plus=of_query)
        finish(of_query, query, factors.query_norm, d_out, d_query)
        d_beta += pull_back_values(shared.d_errors, value, factors.beta)
        send((value, chunk.of(d_value)))
        of_key = sum_of_products([(transposed(d_scores), query)], plus=of_key)
        finish(of_key, key, factors.key_norm, shared.d_errors, d_key)

        for place, values in enumerate((d_beta, *gate.pull_back(_log_decay_gradient(shared)))):
            if values is not None:
                store_small(per_token.at[place, chunk.head, chunk.tokens], values)
        chunks.wait_until_sent()

    gated = inputs.a_log is not None
    out_type: list[Any] = [jax.ShapeDtypeStruct(inputs.value.shape, dtype)] * 3
    out_type += [jax.ShapeDtypeStruct((2 + gated, heads, tokens), jnp.float32)]
    wide = operand_buffer((TILE, WIDTH), dtype)
    scratch = _Shared(
        updates=wide,
        d_errors=wide,
        states=[wide] * 2,
        d_states=[wide] * 2,
        exponents=operand_buffer((TILE, TILE), jnp.float16),
        vectors=plgpu.SMEM((2, WIDTH), jnp.float32),
        arrived=plgpu.Barrier(num_arrivals=6),
        refilled=plgpu.Barrier(num_arrivals=2, num_barriers=2),
    )
    *of_tokens, per_token = chunks.launch_over_chunks(
        delta_head_gradients, inputs.value, out_type, scratch
    )(inputs._replace(beta=None), padded, prepared.table, scanned)
    d_beta, d_gate, *rate_terms = per_token.mT
    d_parameters = (rate_terms[0], d_gate) if gated else (None, None)
    return DeltaInputs._make((*of_tokens, d_gate, d_beta, *d_parameters, None))


def _halves(buffer: Ref) -> list[Ref]:
    return [buffer.at[:, half] for half in HALVES]


def _fetch_scanned(scanned: Scanned, chunk: Chunk, shared: _Shared) -> None:
    plgpu.copy_gmem_to_smem(chunk.of(scanned.updates), shared.updates, shared.arrived)
    plgpu.copy_gmem_to_smem(chunk.of(scanned.d_errors), shared.d_errors, shared.arrived)
    for source, targets in (scanned.states, shared.states), (scanned.d_states, shared.d_states):
        for part, target in enumerate(targets):
            plgpu.copy_gmem_to_smem(chunk.state(source, part), target, shared.arrived)


def _pair_gradients(
    shared: _Shared, decay: jax.Array, factors: _Factors, scale: float
) -> jax.Array:
    """Replaces the updates by the gradients of plain products of the inputs. Gives beta's part."""
    (key, d_out), (d_scores, d_overlaps) = shared.d_states, _halves(shared.updates)
    updates = [*map(transposed, _halves(shared.updates))]
    of_scores = over_halves(_halves(d_out), updates) * decay
    of_scores = times_rows(of_scores, factors.query_norm * scale).astype(d_scores.dtype)
    of_overlaps = over_halves(_halves(shared.d_errors), updates) * decay
    row, column = masks.positions()
    of_overlaps = jnp.where(column < row, times_rows(of_overlaps, -factors.key_norm), 0.0)
    write(d_scores, masks.earlier(or_same=True).keep(of_scores))
    write(d_overlaps, times_rows(of_overlaps, factors.beta))
    plgpu.commit_smem()
    return sum_rows(of_overlaps * sum_of_products([(key, transposed(key))]))


def _log_decay_gradient(shared: _Shared) -> jax.Array:
    """A token's decay acts on every span that holds it."""
    query, key, vectors = shared.states[0], shared.d_states[0], shared.vectors
    d_scores, d_overlaps = _halves(shared.updates)
    of_scores = read(d_scores) * sum_of_products([(query, transposed(key))])
    terms = d_scores
    write(terms, of_scores + read(d_overlaps) * sum_of_products([(key, transposed(key))]))
    plgpu.commit_smem()
    spanning = sum_of_products([(masks.earlier().as_operand(terms.dtype), transposed(terms))])
    row, column = masks.positions()
    spanning += by_column(vectors, _D_FROM_START)
    spanning = jnp.where(column >= row, spanning, by_column(vectors, _D_TO_END))
    return sum_rows(spanning + by_column(vectors, _D_WHOLE))
