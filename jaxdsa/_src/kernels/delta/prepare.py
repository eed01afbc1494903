"""The kernel that computes, for all chunks at once, what does not depend on the state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.compat import Ref
from jaxdsa._src.kernels.delta import chunks, masks
from jaxdsa._src.kernels.delta.chunks import (
    HALVES,
    LEVELS,
    TABLE_SHAPE,
    WIDTH,
    Chunk,
    Prepared,
    by_column,
    over_halves,
    read,
    send,
    set_table_row,
    sum_rows,
    times_rows,
    wait_until_sent,
    write,
)
from jaxdsa._src.kernels.delta.gates import Gate, as_exponents, decay_between_tokens, decay_over
from jaxdsa._src.kernels.delta.masks import positions
from jaxdsa._src.kernels.tiles import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    full,
    load_small,
    sum_of_products,
    transposed,
)
from jaxdsa._src.sequence.recurrence import NORM_EPSILON, PADDING, DeltaInputs, DeltaOptions


class _Shared(NamedTuple):
    """Buffers are lists of 64 x 64 tiles."""

    query: Ref  # The results leave through this one and the next.
    key: Ref
    fine: Ref  # float16: the exponents, then the inverse's operands.
    table: Ref
    arrived: Ref
    gate: Ref = None
    decayed: Ref = None


def prepare_chunks(inputs: DeltaInputs, padded: jax.Array, options: DeltaOptions) -> Prepared:
    """The inputs have their batch folded into whole chunks. `padded` [chunk] counts padding."""
    (tokens, heads, _), dtype = inputs.value.shape, inputs.key.dtype
    per_channel = inputs.per_channel

    def delta_prepare(inputs: DeltaInputs, padded: Ref, *rest: Ref) -> None:
        out, shared = Prepared(*rest[: len(out_type)]), _Shared(*rest[len(out_type) :])
        chunk = Chunk.of_block(tokens, heads)
        for name in ("query", "key", "gate")[: 2 + per_channel]:
            source, target = getattr(inputs, name), getattr(shared, name)
            chunks.fetch_halves(chunk.of(source), target, shared.arrived)
        roles = load_small(inputs.roles.at[chunk.tokens], PER_ROW)
        beta = jnp.where(roles == PADDING, 0.0, load_small(chunk.of(inputs.beta), PER_ROW))
        if not per_channel:
            raw = load_small(chunk.of(inputs.gate), PER_ROW)
            log_decay = Gate.of(raw, roles, inputs, chunk, options).log_decay
            from_start, to_end = _head_decays(log_decay, shared.table)
            decay = decay_between_tokens(across_columns(log_decay, TILE), shared.fine[0])
        has_padding = padded[chunk.number]
        plgpu.barrier_wait(shared.arrived)
        tiles = *shared.query, *shared.key
        chunks.clear_padding(has_padding, inputs.roles.at[chunk.tokens], *tiles)

        query_norm, key_norm = (_inverse_norm(x, options) for x in (shared.query, shared.key))
        query_scale = query_norm * options.scale
        factors = [query_scale, beta * key_norm, key_norm]
        if per_channel:
            _decay_operands(inputs, roles, out, chunk, shared, options)
        else:
            factors = [
                x * y for x, y in zip(factors, (from_start, from_start, to_end), strict=True)
            ]
        for row, values in enumerate((*factors, beta, query_norm, key_norm)):
            set_table_row(shared.table, row, values)
        send((shared.table, chunk.entry(out.table)))

        scores, overlaps = _channel_pairs(shared) if per_channel else _head_pairs(decay, shared)
        column_norm = by_column(shared.table, chunks.KEY_NORM)
        write(tiles[0], times_rows(scores * column_norm, query_scale))
        send((tiles[0], chunk.of(out.scores)))
        overlaps = times_rows(overlaps * column_norm, key_norm)
        if per_channel:
            write(tiles[1], overlaps)
            send((tiles[1], chunk.of(out.overlaps)))
        write(tiles[2], _invert(times_rows(overlaps, beta), shared.fine))
        send((tiles[2], chunk.of(out.inverse)))
        wait_until_sent()

    def per_token(width: int) -> Any:
        return jax.ShapeDtypeStruct((tokens, heads, width), dtype)

    out_type = [jax.ShapeDtypeStruct((tokens // TILE, heads, *TABLE_SHAPE), jnp.float32)]
    out_type += [per_token(TILE)] * (2 + per_channel) + [per_token(WIDTH)] * 3 * per_channel
    scratch = [
        *[chunks.tile_buffers(2, dtype)] * 2,
        chunks.tile_buffers(2, jnp.float16),
        plgpu.SMEM(TABLE_SHAPE, jnp.float32),
        plgpu.Barrier(num_arrivals=2 * (2 + per_channel)),
    ]
    if per_channel:
        scratch += [chunks.tile_buffers(2, inputs.gate.dtype)]
        scratch += [chunks.tile_buffers(3, dtype)]
    launch = chunks.launch_over_chunks(delta_prepare, inputs.value, out_type, scratch, per_channel)
    return Prepared(*launch(inputs._replace(value=None), padded))


def _inverse_norm(tiles: Ref, options: DeltaOptions) -> jax.Array:
    if not options.normalize:
        return full((TILE,), 1, PER_ROW)
    low, high = map(read, tiles)
    return lax.rsqrt(sum_rows(low * low + high * high) + NORM_EPSILON)


def _head_decays(log_decay: jax.Array, table: Ref) -> tuple[jax.Array, jax.Array]:
    """Each token's decay from the chunk's start and to its end. The whole goes into the table."""
    row, column = positions()
    set_table_row(table, chunks.DECAY, log_decay)
    terms = by_column(table, chunks.DECAY)
    before, after = (sum_rows(jnp.where(x, terms, 0.0)) for x in (column <= row, column > row))
    for half in range(len(HALVES)):
        set_table_row(table, chunks.DECAY + half, jnp.exp(sum_rows(terms)))
    return jnp.exp(before), jnp.exp(after)


def _head_pairs(decay: jax.Array, shared: _Shared) -> tuple[jax.Array, jax.Array]:
    row, column = positions()
    keys = [transposed(tile) for tile in shared.key]
    scores, overlaps = (over_halves(left, keys) * decay for left in (shared.query, shared.key))
    return jnp.where(column <= row, scores, 0.0), jnp.where(column < row, overlaps, 0.0)


def _decay_operands(
    inputs: DeltaInputs,
    roles: jax.Array,
    out: Prepared,
    chunk: Chunk,
    shared: _Shared,
    options: DeltaOptions,
) -> None:
    """Stores the exponents, and sends the queries and keys as the state sees them."""
    for number, half in enumerate(HALVES):
        raw, exponents = read(shared.gate[number]), shared.fine[number]
        gate = Gate.of(raw, across_columns(roles, TILE), inputs, chunk, options, half)
        exponents[...] = as_exponents(gate.log_decay)
        whole = plgpu.layout_cast(gate.log_decay.sum(axis=0), PER_COLUMN)
        set_table_row(shared.table, chunks.DECAY + number, jnp.exp(whole))
        plgpu.commit_smem()
        from_start = decay_over(masks.earlier(or_same=True), exponents)
        to_end = decay_over(masks.later(), exponents)
        query, key = read(shared.query[number]), read(shared.key[number])
        wait_until_sent()
        copies = []
        for place, matrix in enumerate((query * from_start, key * from_start, key * to_end)):
            write(shared.decayed[place], matrix)
            copies.append((shared.decayed[place], chunk.of(out[place - 3]).at[:, half]))
        send(*copies)


def _channel_pairs(shared: _Shared) -> tuple[jax.Array, jax.Array]:
    """A pair meets at the middle of the smallest aligned block that holds it, one size at a time.

    Both factors of its decay are then at most 1, and each size takes one product.
    """

    def add_level(level: jax.Array, pairs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        half, queries = lax.shift_right_logical(jnp.int32(TILE // 2), level), []
        for number in range(len(HALVES)):
            decay = decay_over(masks.spans(half), shared.fine[number])
            write(shared.decayed[number], read(shared.key[number]) * decay)
            queries.append((read(shared.query[number]) * decay).astype(shared.query[0].dtype))
        plgpu.commit_smem()
        # Largest first, so that a pair keeps the product of its smallest block.
        (row, column), keys = positions(), shared.decayed[:2]
        wanted = ((row >> 1) ^ (column >> 1)) & -half == 0
        products = (over_halves(left, map(transposed, keys)) for left in (queries, keys))
        return tuple(jnp.where(wanted, new, old) for new, old in zip(products, pairs, strict=True))

    wait_until_sent()
    scores, overlaps = lax.fori_loop(0, LEVELS, add_level, (full((TILE, TILE), 0, MATRIX),) * 2)
    plain = over_halves(shared.query, map(transposed, shared.key))
    row, column = positions()
    own = jnp.where(column == row, plain, 0.0)
    return jnp.where(column < row, scores, own), jnp.where(column < row, overlaps, 0.0)


def _invert(lower: jax.Array, scratch: Ref) -> jax.Array:
    """`(I + lower)^-1`, by joining diagonal blocks in pairs. No power of `lower` is formed."""
    given, current = scratch
    write(given, -lower)

    def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
        write(current, inverse)
        plgpu.commit_smem()
        product = sum_of_products([(current, given)]).astype(current.dtype)
        corner = masks.other_half(lax.shift_left(jnp.int32(1), level)).keep(product)
        return sum_of_products([(corner, current)], plus=inverse)

    row, column = positions()
    pairs = jnp.where(row == column, 1.0, jnp.where(row ^ column == 1, -lower, 0.0))
    return lax.fori_loop(1, LEVELS, join, plgpu.layout_cast(pairs, MATRIX))
