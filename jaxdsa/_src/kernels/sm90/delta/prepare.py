"""The delta rule's WY representation, for all chunks at once: all that is independent of the state.

    A_qk = tril(Q Kᵀ * decay)    A_kk = strict_tril(K Kᵀ * decay)    T = (I + diag(beta) A_kk)^-1

W and U are never formed: the scans apply T themselves. The gate and the L2 norm are fused in. A
block is one warpgroup, for one chunk of one head, and loads and stores by TMA. HBM bounds it with a
decay per head, and the elementwise work between its WGMMAs with a decay per channel.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.contracts.gated_delta_rule import NORM_EPSILON, DeltaInputs, DeltaOptions
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    full,
    load_small,
)
from jaxdsa._src.kernels.sm90.delta import chunks, masks
from jaxdsa._src.kernels.sm90.delta.chunks import (
    HALVES,
    LEVELS,
    SCALES_SHAPE,
    WIDTH,
    Chunk,
    Prepared,
    by_column,
    read,
    set_scale_row,
    sum_rows,
    times_rows,
    tma_store,
    tma_store_wait,
    wgmma_halves,
    write,
)
from jaxdsa._src.kernels.sm90.delta.gates import (
    Gate,
    as_exponents,
    decay_between_tokens,
    decay_over,
)
from jaxdsa._src.kernels.sm90.delta.masks import positions
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum
from jaxdsa._src.sequence.documents import PADDING

_SMALL_ENTRY = 2**-5  # Of T. Its own rounding is far below that of the entries near 1.


class _Smem(NamedTuple):
    """Buffers are lists of 64 x 64 tiles."""

    query: Ref  # A_qk, A_kk and T are staged for TMA in this one and the next.
    key: Ref
    fp16_tiles: Ref  # The log decays, then the operands of the inversion.
    scales: Ref
    full_barrier: Ref
    gate: Ref = None
    decayed: Ref = None
    unit: Ref = None  # Q and K in float16, then K with a level's decay. It aliases the two above.


def prepare_chunks(inputs: DeltaInputs, padded: jax.Array, options: DeltaOptions) -> Prepared:
    """The inputs have their batch folded into whole chunks. `padded` [chunk] counts padding."""
    (tokens, heads, _), dtype = inputs.value.shape, inputs.key.dtype
    per_channel = inputs.per_channel

    def delta_prepare(inputs: DeltaInputs, padded: Ref, *rest: Ref) -> None:
        out, buffers = Prepared(*rest[: len(out_type)]), rest[len(out_type) :]
        if per_channel:
            early, unit = buffers[-1]
            buffers = *buffers[:-1], *early, unit
        smem = _Smem(*buffers)
        chunk = Chunk.of_block(tokens, heads)
        for name in ("query", "key", "gate")[: 2 + per_channel]:
            source, target = getattr(inputs, name), getattr(smem, name)
            chunks.tma_load_halves(chunk.of(source), target, smem.full_barrier)
        roles = load_small(inputs.roles.at[chunk.tokens], PER_ROW)
        beta = jnp.where(roles == PADDING, 0.0, load_small(chunk.of(inputs.beta), PER_ROW))
        if not per_channel:
            raw = load_small(chunk.of(inputs.gate), PER_ROW)
            log_decay = Gate.of(raw, roles, inputs, chunk, options).log_decay
            from_start, to_end = _head_decays(log_decay, smem.scales)
            decay = decay_between_tokens(across_columns(log_decay, TILE), smem.fp16_tiles[0])
        has_padding = padded[chunk.number]
        plgpu.barrier_wait(smem.full_barrier)
        tiles = *smem.query, *smem.key
        chunks.clear_padding(has_padding, inputs.roles.at[chunk.tokens], *tiles)

        squares = [_sum_of_squares(x) for x in (smem.query, smem.key)]
        query_norm, key_norm = (_inverse_norm(x, options) for x in squares)
        query_scale = query_norm * options.scale
        factors = [query_scale, beta * key_norm, key_norm]
        if per_channel:
            _decay_operands(inputs, roles, out, chunk, smem, options)
        else:
            factors = [
                x * y for x, y in zip(factors, (from_start, from_start, to_end), strict=True)
            ]
        for row, values in enumerate((*factors, beta, query_norm, key_norm)):
            set_scale_row(smem.scales, row, values)
        tma_store((smem.scales, chunk.entry(out.scales)))

        if per_channel:
            lifts = [_float16_lift(x) for x in squares]
            a_qk, a_kk = _channel_pairs(smem, lifts)
            query_scale, key_norm = query_scale / lifts[0], key_norm / lifts[1]
            tma_store_wait()
            set_scale_row(smem.scales, chunks.KEY_NORM, key_norm)
        else:
            a_qk, a_kk = _head_pairs(decay, smem)
        column_norm = by_column(smem.scales, chunks.KEY_NORM)
        write(tiles[0], times_rows(a_qk * column_norm, query_scale))
        tma_store((tiles[0], chunk.of(out.a_qk)))
        a_kk = times_rows(a_kk * column_norm, key_norm)
        if per_channel:
            write(tiles[1], a_kk)
            tma_store((tiles[1], chunk.of(out.a_kk)))
        wy_inverse = _ut_transform(times_rows(a_kk, beta), smem.fp16_tiles)
        write(tiles[2], _shape_rounding(wy_inverse, dtype, smem.fp16_tiles[1]))
        tma_store((tiles[2], chunk.of(out.wy_inverse)))
        tma_store_wait()

    def per_token(width: int) -> Any:
        return jax.ShapeDtypeStruct((tokens, heads, width), dtype)

    out_type = [jax.ShapeDtypeStruct((tokens // TILE, heads, *SCALES_SHAPE), jnp.float32)]
    out_type += [per_token(TILE)] * (2 + per_channel) + [per_token(WIDTH)] * 3 * per_channel
    scratch = [
        *[chunks.tile_buffers(2, dtype)] * 2,
        chunks.tile_buffers(2, jnp.float16),
        plgpu.SMEM(SCALES_SHAPE, jnp.float32),
        plgpu.Barrier(num_arrivals=2 * (2 + per_channel)),
    ]
    if per_channel:
        early = chunks.tile_buffers(2, inputs.gate.dtype), chunks.tile_buffers(3, dtype)
        scratch += [plgpu.RefUnion(early, [chunks.tile_buffers(2, jnp.float16)] * 3)]
    launch = chunks.launch_over_chunks(delta_prepare, inputs.value, out_type, scratch, per_channel)
    return Prepared(*launch(inputs._replace(value=None), padded))


def _sum_of_squares(tiles: Ref) -> jax.Array:
    low, high = map(read, tiles)
    return sum_rows(low * low + high * high)


def _inverse_norm(squares: jax.Array, options: DeltaOptions) -> jax.Array:
    return lax.rsqrt(squares + NORM_EPSILON) if options.normalize else full((TILE,), 1, PER_ROW)


def _float16_lift(squares: jax.Array) -> jax.Array:
    """The power of two that gives a row a length near 1,000: it is then exact in float16."""
    bits = lax.bitcast_convert_type(1024 * lax.rsqrt(squares + 1e-30), jnp.int32)
    return lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)


def _head_decays(log_decay: jax.Array, scales: Ref) -> tuple[jax.Array, jax.Array]:
    """Each token's decay from the chunk's start and to its end. The whole chunk's is stored."""
    row, column = positions()
    set_scale_row(scales, chunks.DECAY, log_decay)
    terms = by_column(scales, chunks.DECAY)
    before, after = (sum_rows(jnp.where(x, terms, 0.0)) for x in (column <= row, column > row))
    for half in range(len(HALVES)):
        set_scale_row(scales, chunks.DECAY + half, jnp.exp(sum_rows(terms)))
    return jnp.exp(before), jnp.exp(after)


def _head_pairs(decay: jax.Array, smem: _Smem) -> tuple[jax.Array, jax.Array]:
    row, column = positions()
    keys = [transposed(tile) for tile in smem.key]
    a_qk, a_kk = (wgmma_halves(left, keys) * decay for left in (smem.query, smem.key))
    return jnp.where(column <= row, a_qk, 0.0), jnp.where(column < row, a_kk, 0.0)


def _decay_operands(
    inputs: DeltaInputs,
    roles: jax.Array,
    out: Prepared,
    chunk: Chunk,
    smem: _Smem,
    options: DeltaOptions,
) -> None:
    """Puts the log decays in SMEM, and stores Q and K with their decays applied."""
    for number, half in enumerate(HALVES):
        raw, exponents = read(smem.gate[number]), smem.fp16_tiles[number]
        gate = Gate.of(raw, across_columns(roles, TILE), inputs, chunk, options, half)
        exponents[...] = as_exponents(gate.log_decay)
        whole = plgpu.layout_cast(gate.log_decay.sum(axis=0), PER_COLUMN)
        set_scale_row(smem.scales, chunks.DECAY + number, jnp.exp(whole))
        plgpu.commit_smem()
        from_start = decay_over(masks.earlier(or_same=True), exponents)
        to_end = decay_over(masks.later(), exponents)
        query, key = read(smem.query[number]), read(smem.key[number])
        tma_store_wait()
        copies = []
        for place, matrix in enumerate((query * from_start, key * from_start, key * to_end)):
            write(smem.decayed[place], matrix)
            copies.append((smem.decayed[place], chunk.of(out[place - 3]).at[:, half]))
        tma_store(*copies)


def _channel_pairs(smem: _Smem, lifts: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """A_qk and A_kk with a decay per channel, of Q and K times their rows' `lifts`.

    The decay must be split between Q or K and Kᵀ. For tokens i > j it is split at the middle of the
    smallest aligned block that holds both, so that both factors are at most 1. Each block size
    takes one WGMMA, in float16: when keys repeat, T magnifies the rounding of A_kk.
    """
    query, key, keys = smem.unit

    def add_level(level: jax.Array, pairs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        half, queries = lax.shift_right_logical(jnp.int32(TILE // 2), level), []
        for number in range(len(HALVES)):
            decay = decay_over(masks.spans(half), smem.fp16_tiles[number])
            write(keys[number], read(key[number]) * decay)
            # Nothing magnifies the rounding of A_qk, so its factors can meet in float16.
            queries.append(chunks.read_narrow(query[number]) * decay.astype(jnp.float16))
        plgpu.commit_smem()
        # Largest first, so that a pair keeps the product of its smallest block.
        row, column = positions()
        wanted = ((row >> 1) ^ (column >> 1)) & -half == 0
        products = (wgmma_halves(left, map(transposed, keys)) for left in (queries, keys))
        return tuple(jnp.where(wanted, new, old) for new, old in zip(products, pairs, strict=True))

    lifted = [
        [times_rows(read(tile), lift) for tile in tiles]
        for tiles, lift in zip((smem.query, smem.key), lifts, strict=True)
    ]
    plain = sum_rows(jnp.add(*map(jnp.multiply, *lifted)))
    plgpu.wait_smem_to_gmem(1, wait_read_only=True)  # All but the scales, which no buffer aliases.
    for target, matrix in zip((*query, *key), (*lifted[0], *lifted[1]), strict=True):
        write(target, matrix)
    a_qk, a_kk = lax.fori_loop(0, LEVELS, add_level, (full((TILE, TILE), 0, ACC_LAYOUT),) * 2)
    row, column = positions()
    own = jnp.where(column == row, across_columns(plain, TILE), 0.0)
    return jnp.where(column < row, a_qk, own), jnp.where(column < row, a_kk, 0.0)


def _ut_transform(lower: jax.Array, scratch: Ref) -> jax.Array:
    """T = `(I + lower)^-1`, by merging diagonal blocks in pairs. Powers of `lower` overflow."""
    given, current = scratch
    write(given, -lower)

    def join(level: jax.Array, wy_inverse: jax.Array) -> jax.Array:
        write(current, wy_inverse)
        plgpu.commit_smem()
        product = wgmma_sum([(current, given)]).astype(current.dtype)
        corner = masks.other_half(lax.shift_left(jnp.int32(1), level)).keep(product)
        return wgmma_sum([(corner, current)], plus=wy_inverse)

    row, column = positions()
    pairs = jnp.where(row == column, 1.0, jnp.where(row ^ column == 1, -lower, 0.0))
    return lax.fori_loop(1, LEVELS, join, plgpu.layout_cast(pairs, ACC_LAYOUT))


def _shape_rounding(wy_inverse: jax.Array, dtype: Any, scratch: Ref) -> jax.Array:
    """Turns T's rounding error E into T E, by changing its small entries to offset the large.

    The recurrence multiplies that error by `I + lower`. When keys repeat, E would add up over the
    chunk's tokens, and T E does not.
    """
    write(scratch, chunks.widen(wy_inverse.astype(dtype)) - wy_inverse)
    plgpu.commit_smem()
    shaped = wgmma_sum([(wy_inverse.astype(scratch.dtype), scratch)], plus=wy_inverse)
    return jnp.where(jnp.abs(wy_inverse) < _SMALL_ENTRY, shaped, wy_inverse)
