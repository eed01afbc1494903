"""All of the delta rule that is independent of the state, for all chunks at once.

`common/delta/wy.py` has the formulas. The gate and the L2 norm are fused in. A block is one
warpgroup, for one chunk of one head, and loads and stores by TMA. HBM bounds it with a decay per
head, and the elementwise work between its WGMMAs with a decay per channel.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.contracts.gated_delta_rule import DeltaInputs, DeltaOptions
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.delta import chunks, masks, wy
from jaxdsa._src.kernels.common.delta.chunks import (
    HALVES,
    SCALES_SHAPE,
    Chunk,
    Prepared,
    by_column,
    read,
    set_scale_row,
    times_rows,
    write,
)
from jaxdsa._src.kernels.common.delta.gates import (
    Gate,
    as_exponents,
    decay_between_tokens,
    decay_over,
)
from jaxdsa._src.kernels.common.tiles import (
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    load_small,
)
from jaxdsa._src.kernels.sm90.delta.tiles import (
    WGMMA,
    tma_load_halves,
    tma_store,
    tma_store_wait,
)
from jaxdsa._src.sequence.documents import PADDING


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
            tma_load_halves(chunk.of(source), target, smem.full_barrier)
        roles = load_small(inputs.roles.at[chunk.tokens], PER_ROW)
        beta = jnp.where(roles == PADDING, 0.0, load_small(chunk.of(inputs.beta), PER_ROW))
        if not per_channel:
            raw = load_small(chunk.of(inputs.gate), PER_ROW)
            log_decay = Gate.of(raw, roles, inputs, chunk, options).log_decay
            from_start, to_end = wy.head_decays(log_decay, smem.scales)
            decay = decay_between_tokens(WGMMA, across_columns(log_decay, TILE), smem.fp16_tiles[0])
        has_padding = padded[chunk.number]
        plgpu.barrier_wait(smem.full_barrier)
        tiles = *smem.query, *smem.key
        chunks.clear_padding(WGMMA, has_padding, inputs.roles.at[chunk.tokens], *tiles)

        squares = [wy.sum_of_squares(x) for x in (smem.query, smem.key)]
        query_norm, key_norm = (wy.inverse_norm(x, options) for x in squares)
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
            lifts = [wy.float16_lift(x) for x in squares]
            lifted, own = wy.lifted_rows(smem.query, smem.key, lifts)
            # All but the scales, which no buffer aliases.
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            a_qk, a_kk = wy.channel_pairs(WGMMA, lifted, own, smem.fp16_tiles, smem.unit)
            query_scale, key_norm = query_scale / lifts[0], key_norm / lifts[1]
            tma_store_wait()
            set_scale_row(smem.scales, chunks.KEY_NORM, key_norm)
        else:
            a_qk, a_kk = wy.head_pairs(WGMMA, decay, smem.query, smem.key)
        column_norm = by_column(smem.scales, chunks.KEY_NORM)
        write(tiles[0], times_rows(a_qk * column_norm, query_scale))
        tma_store((tiles[0], chunk.of(out.a_qk)))
        a_kk = times_rows(a_kk * column_norm, key_norm)
        if per_channel:
            write(tiles[1], a_kk)
            tma_store((tiles[1], chunk.of(out.a_kk)))
        wy_inverse = wy.ut_transform(WGMMA, times_rows(a_kk, beta), smem.fp16_tiles)
        write(tiles[2], wy.shape_rounding(WGMMA, wy_inverse, dtype, smem.fp16_tiles[1]))
        tma_store((tiles[2], chunk.of(out.wy_inverse)))
        tma_store_wait()

    out_type = Prepared.shapes(inputs)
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
        from_start = decay_over(WGMMA, masks.earlier(or_same=True), exponents)
        to_end = decay_over(WGMMA, masks.later(), exponents)
        query, key = read(smem.query[number]), read(smem.key[number])
        tma_store_wait()
        copies = []
        for place, matrix in enumerate((query * from_start, key * from_start, key * to_end)):
            write(smem.decayed[place], matrix)
            copies.append((smem.decayed[place], chunk.of(out[place - 3]).at[:, half]))
        tma_store(*copies)
