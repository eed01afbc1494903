"""The kernel that takes the gradients of what was prepared back to inputs with a decay per head."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.delta import chunks
from jaxdsa._src.kernels.delta.chunks import (
    HALVES,
    WIDTH,
    Chunk,
    Prepared,
    as_operand,
    by_column,
    by_row,
    positions,
    read,
    send,
    sum_rows,
    times_rows,
    write,
)
from jaxdsa._src.kernels.delta.gates import Gate, decay_between_tokens
from jaxdsa._src.kernels.delta.prepared_gradients import D_BETA, D_DECAY, PreparedGradients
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


def head_gradients(
    inputs: DeltaInputs,
    padded: jax.Array,
    prepared: Prepared,
    given: PreparedGradients,
    options: DeltaOptions,
) -> DeltaInputs:
    """Those of queries and keys are for each of H heads, and those of a_log for each token."""
    (tokens, heads, _), dtype = inputs.value.shape, inputs.key.dtype

    def delta_head_gradients(
        inputs: DeltaInputs,
        padded: Ref,
        table: Ref,
        given: PreparedGradients,
        d_query: Ref,
        d_key: Ref,
        per_token: Ref,
        *scratch: Ref,
    ) -> None:
        query, key, d_decayed, d_read, d_write, pairs, exponents, terms, vectors, arrived = scratch
        chunk = Chunk.of_block(tokens, heads)
        sources = inputs.query, inputs.key, given.query, given.read_key, given.write_key
        for source, target in zip(sources, scratch, strict=False):
            plgpu.copy_gmem_to_smem(chunk.of(source), target, arrived)
        chunks.fetch_halves(chunk.of(given.pairs), pairs, arrived)
        table, d_table = chunk.entry(table), chunk.entry(given.table)
        factors = [by_row(table, row) for row in range(chunks.DECAY + 1)]
        query_factor, read_factor, write_factor, beta, query_norm, key_norm, whole_decay = factors
        d_beta = by_row(d_table, D_BETA)
        d_whole = whole_decay * sum_rows(by_column(d_table, D_DECAY, len(HALVES)))
        roles = load_small(inputs.roles.at[chunk.tokens], PER_ROW)
        gate = Gate.of(load_small(chunk.of(inputs.gate), PER_ROW), roles, inputs, chunk, options)
        row, column = positions()
        chunks.set_table_row(vectors, 0, gate.log_decay)
        from_start = jnp.exp(sum_rows(jnp.where(column <= row, by_column(vectors, 0), 0.0)))
        decay = decay_between_tokens(across_columns(gate.log_decay, TILE), exponents)
        decay *= by_column(table, chunks.KEY_NORM)
        has_padding = padded[chunk.number]
        plgpu.barrier_wait(arrived)
        chunks.clear_padding(has_padding, inputs.roles.at[chunk.tokens], query, key)

        # From here on these are gradients of plain products of the inputs.
        d_scores, d_overlaps = pairs
        scaled = times_rows(read(d_scores) * decay, query_norm * options.scale)
        write(d_scores, jnp.where(column <= row, scaled, 0.0))
        d_exponents = scaled * sum_of_products([(query, transposed(key))])
        scaled = jnp.where(column < row, times_rows(read(d_overlaps) * decay, key_norm), 0.0)
        write(d_overlaps, times_rows(scaled, beta))
        scaled *= sum_of_products([(key, transposed(key))])
        d_beta += sum_rows(scaled)
        terms_of_pairs = jnp.where(column < row, d_exponents + times_rows(scaled, beta), 0.0)
        write(terms, terms_of_pairs)
        plgpu.commit_smem()

        def finish(total: jax.Array, x: Ref, norm: jax.Array, tile: Ref, target: Ref) -> None:
            if options.normalize:
                total -= times_rows(read(x), sum_rows(total * read(x)) * norm * norm)
            write(tile, total)
            send((tile, chunk.of(target)))

        total = times_rows(read(d_decayed), query_factor)
        d_from_start = sum_rows(total * read(query))
        total = sum_of_products([(d_scores, key)], plus=total)
        finish(total, query, query_norm, d_decayed, d_query)

        along_key = sum_rows(read(d_read) * read(key))
        d_beta += along_key * key_norm * from_start
        chunks.set_table_row(vectors, 0, d_from_start + along_key * read_factor)
        chunks.set_table_row(vectors, 1, sum_rows(read(d_write) * read(key)) * write_factor)
        total = times_rows(read(d_read), read_factor) + times_rows(read(d_write), write_factor)
        products = (d_overlaps, key), (transposed(d_overlaps), key), (transposed(d_scores), query)
        finish(sum_of_products(products, plus=total), key, key_norm, d_read, d_key)

        # A token's decay acts on every span that holds it.
        row, column = positions()
        spanning = sum_of_products([(as_operand(column < row, terms.dtype), transposed(terms))])
        spanning = jnp.where(column >= row, spanning + by_column(vectors, 0), by_column(vectors, 1))
        for place, values in enumerate((d_beta, *gate.pull_back(sum_rows(spanning) + d_whole))):
            if values is not None:
                store_small(per_token.at[place, chunk.head, chunk.tokens], values)
        chunks.wait_until_sent()

    gated = inputs.a_log is not None
    out_type: list[Any] = [jax.ShapeDtypeStruct(inputs.value.shape, dtype)] * 2
    out_type += [jax.ShapeDtypeStruct((2 + gated, heads, tokens), jnp.float32)]
    scratch = [
        *[operand_buffer((TILE, WIDTH), dtype)] * 5,
        chunks.tile_buffers(2, dtype),
        operand_buffer((TILE, TILE), jnp.float16),
        operand_buffer((TILE, TILE), dtype),
        plgpu.SMEM((1, WIDTH), jnp.float32),
        plgpu.Barrier(num_arrivals=7),
    ]
    d_query, d_key, per_token = chunks.launch_over_chunks(
        delta_head_gradients, inputs.value, out_type, scratch
    )(inputs._replace(value=None, beta=None), padded, prepared.table, given)
    d_beta, d_gate, *rate_terms = per_token.mT
    d_parameters = (rate_terms[0], d_gate) if gated else (None, None)
    return DeltaInputs._make((d_query, d_key, None, d_gate, d_beta, *d_parameters, None))
