"""All of the delta rule that is independent of the state, for all chunks at once.

A block takes one chunk of one head, through the gate and the L2 norm. `common/delta/wy.py` has the
formulas. Its dependent products and the elementwise work between them bound it.
"""

from typing import Any, NamedTuple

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
    tile_buffers,
    times_rows,
)
from jaxdsa._src.kernels.common.delta.gates import (
    Gate,
    as_exponents,
    decay_between_tokens,
    decay_over,
)
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable.delta.tiles import MMA, finish_loading, start_loading, store
from jaxdsa._src.sequence.documents import PADDING


class _Smem(NamedTuple):
    """A buffer of 128 channels is a list of two tiles."""

    query: Ref
    key: Ref
    lifted: Ref  # The buffers of `wy.channel_pairs`. They overwrite the two above.
    fp16_tiles: Ref  # The log decays, then the operands of the inversion.
    staging: Ref
    scales: Ref


def prepare_chunks(inputs: DeltaInputs, padded: jax.Array, options: DeltaOptions) -> Prepared:
    """The inputs have their batch folded into whole chunks. `padded` [chunk] counts padding."""
    (tokens, heads, _), dtype = inputs.value.shape, inputs.key.dtype
    out_type = Prepared.shapes(inputs)

    def delta_prepare(inputs: DeltaInputs, padded: Ref, *refs: Ref) -> None:
        out = Prepared(*refs[: len(out_type)])
        ((query, key), lifted), *others = refs[len(out_type) :]
        smem, chunk = _Smem(query, key, lifted, *others), Chunk.of_block(tokens, heads)
        start_loading(chunk.of(inputs.query), query)
        start_loading(chunk.of(inputs.key), key)
        roles = load_small(inputs.roles.at[chunk.tokens], PER_ROW)
        beta = jnp.where(roles == PADDING, 0.0, load_small(chunk.of(inputs.beta), PER_ROW))
        if inputs.per_channel:
            _read_channel_gates(inputs, roles, chunk, smem, options)
        else:
            raw = load_small(chunk.of(inputs.gate), PER_ROW)
            log_decay = Gate.of(raw, roles, inputs, chunk, options).log_decay
            from_start, to_end = wy.head_decays(log_decay, smem.scales)
            decay = decay_between_tokens(MMA, across_columns(log_decay, TILE), smem.fp16_tiles[0])
        has_padding = padded[chunk.number]
        finish_loading()
        chunks.clear_padding(MMA, has_padding, inputs.roles.at[chunk.tokens], *query, *key)

        squares = [wy.sum_of_squares(x) for x in (query, key)]
        query_norm, key_norm = (wy.inverse_norm(x, options) for x in squares)
        query_scale = query_norm * options.scale
        factors = [query_scale, beta * key_norm, key_norm]
        if not inputs.per_channel:
            factors = [factors[0] * from_start, factors[1] * from_start, factors[2] * to_end]
        for row, values in enumerate((*factors, beta, query_norm, key_norm)):
            set_scale_row(smem.scales, row, values)
        chunk.entry(out.scales)[...] = smem.scales[...]

        if inputs.per_channel:
            _store_decayed_operands(out, chunk, smem)
            lifts = [wy.float16_lift(x) for x in squares]
            rows, own = wy.lifted_rows(query, key, lifts)
            a_qk, a_kk = wy.channel_pairs(MMA, rows, own, smem.fp16_tiles, lifted)
            query_scale, key_norm = query_scale / lifts[0], key_norm / lifts[1]
            set_scale_row(smem.scales, chunks.KEY_NORM, key_norm)
        else:
            a_qk, a_kk = wy.head_pairs(MMA, decay, query, key)
        column_norm = by_column(smem.scales, chunks.KEY_NORM)
        store(chunk.of(out.a_qk), times_rows(a_qk * column_norm, query_scale), smem.staging)
        a_kk = times_rows(a_kk * column_norm, key_norm)
        if inputs.per_channel:
            store(chunk.of(out.a_kk), a_kk, smem.staging)
        wy_inverse = wy.ut_transform(MMA, times_rows(a_kk, beta), smem.fp16_tiles)
        wy_inverse = wy.shape_rounding(MMA, wy_inverse, dtype, smem.fp16_tiles[1])
        store(chunk.of(out.wy_inverse), wy_inverse, smem.staging)

    lifted: list[Any] = [tile_buffers(2, jnp.float16)] * 3 if inputs.per_channel else []
    scratch = [
        plgpu.RefUnion([tile_buffers(2, dtype)] * 2, lifted),
        tile_buffers(2, jnp.float16),
        swizzled_smem((TILE, TILE), dtype),
        plgpu.SMEM(SCALES_SHAPE, jnp.float32),
    ]
    launch = chunks.launch_over_chunks(
        delta_prepare, inputs.value, out_type, scratch, sums_columns=inputs.per_channel
    )
    return Prepared(*launch(inputs._replace(value=None), padded))


def _read_channel_gates(
    inputs: DeltaInputs, roles: jax.Array, chunk: Chunk, smem: _Smem, options: DeltaOptions
) -> None:
    """Puts the log decays in SMEM, and the whole chunk's decay among the scales."""
    gates = [load_small(chunk.of(inputs.gate).at[:, half], ACC_LAYOUT) for half in HALVES]
    for number, (half, raw) in enumerate(zip(HALVES, gates, strict=True)):
        gate = Gate.of(chunks.widen(raw), across_columns(roles, TILE), inputs, chunk, options, half)
        smem.fp16_tiles[number][...] = as_exponents(gate.log_decay)
        whole = plgpu.layout_cast(gate.log_decay.sum(axis=0), PER_COLUMN)
        set_scale_row(smem.scales, chunks.DECAY + number, jnp.exp(whole))


def _store_decayed_operands(out: Prepared, chunk: Chunk, smem: _Smem) -> None:
    """Q and K times their decays from the chunk's start, and K times its decay to the end."""
    for number, half in enumerate(HALVES):
        exponents, key = smem.fp16_tiles[number], read(smem.key[number])
        from_start = decay_over(MMA, masks.earlier(or_same=True), exponents)
        store(chunk.of(out.query).at[:, half], read(smem.query[number]) * from_start, smem.staging)
        store(chunk.of(out.k_from_start).at[:, half], key * from_start, smem.staging)
        to_end = decay_over(MMA, masks.later(), exponents)
        store(chunk.of(out.k_to_end).at[:, half], key * to_end, smem.staging)
