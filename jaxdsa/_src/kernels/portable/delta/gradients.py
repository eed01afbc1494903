"""The last backward kernel: dQ, dK, dV, dbeta and dg from both scans' results, for all chunks.

A block takes 64 key channels of one chunk and head, and gives dV for the same 64 value channels.
XLA adds the two blocks' sums over channels, and takes dQ and dK through the L2 norm, which needs
one of those sums. Registers allow two blocks on an SM, too few to hide their latency.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.contracts.gated_delta_rule import DeltaInputs, DeltaOptions
from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.delta import chunks, pair_gradients
from jaxdsa._src.kernels.common.delta.chunks import (
    HALVES,
    Chunk,
    Prepared,
    Scanned,
    by_row,
    read,
    sum_rows,
)
from jaxdsa._src.kernels.common.delta.gates import (
    Gate,
    as_exponents,
    decay_between_tokens,
)
from jaxdsa._src.kernels.common.delta.pair_gradients import PairTiles
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    block_coordinates,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.delta import gradient_terms as terms
from jaxdsa._src.kernels.portable.delta.gradient_terms import OverValues, Scales
from jaxdsa._src.kernels.portable.delta.tiles import MMA, WITH_BARRIERS, finish_loading, store
from jaxdsa._src.sequence.documents import PADDING


class _Smem(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    scanned: Scanned  # For 64 value channels at a time. Then the tiles of the pairs' gradients.
    exponents: Ref
    # First A_kk, or with a decay per head, scratch for the decays between tokens. Then a vector.
    # They share their memory, so that two blocks fit in an SM of an A100.
    reused: Ref


class _Outputs(NamedTuple):
    """The gradients, and for each half of the channels some sums over them: [2, H, N]."""

    query: Any  # Before the L2 norm's part is taken off.
    key: Any
    value: Any
    gate: Any  # A sum, with a decay per head.
    beta: Any  # This and the rest are sums.
    a_log: Any
    along: Any  # Of the query and the key: the multiples of them that the L2 norm takes off.


class _Block(NamedTuple):
    inputs: DeltaInputs
    options: DeltaOptions
    chunk: Chunk
    half: jax.Array

    @property
    def channels(self) -> Any:
        return pl.ds(self.half * TILE, TILE)

    def of(self, ref: Ref) -> Ref:
        """Its part of [N, H or Hk, 128]."""
        return self.chunk.of(ref).at[:, self.channels]

    def store_sum(self, target: Ref, values: jax.Array) -> None:
        store_small(target.at[self.half, self.chunk.head, self.chunk.tokens], values)

    def gate(self) -> Gate:
        inputs, options, chunk, _ = self
        roles = load_small(inputs.roles.at[chunk.tokens], PER_ROW)
        if not inputs.per_channel:
            raw = load_small(chunk.of(inputs.gate), PER_ROW)
            return Gate.of(raw, roles, inputs, chunk, options)
        raw = chunks.widen(load_small(self.of(inputs.gate), ACC_LAYOUT))
        return Gate.of(raw, across_columns(roles, TILE), inputs, chunk, options, self.channels)


def input_gradients(
    inputs: DeltaInputs,
    padded: jax.Array,
    prepared: Prepared,
    scanned: Scanned,
    options: DeltaOptions,
) -> DeltaInputs:
    """Those of queries and keys are for each of H heads, and a_log's and dt_bias's are terms."""
    (tokens, heads, _), dtype = inputs.value.shape, inputs.key.dtype
    blocks = tokens // TILE, heads, len(HALVES)

    def delta_gradients(
        inputs: DeltaInputs, padded: Ref, prepared: Prepared, scanned: Scanned, *refs: Ref
    ) -> None:
        out, smem = _Outputs(*refs[: len(out_type)]), _Smem(*refs[len(out_type) :])
        number, head, half = block_coordinates(*blocks)
        block = _Block(inputs, options, Chunk(number, head, heads), half)
        _run_block(block, padded[number], prepared, scanned, out, smem)

    gated = inputs.a_log is not None
    each_channel = jax.ShapeDtypeStruct(inputs.value.shape, dtype)
    each_half = jax.ShapeDtypeStruct((len(HALVES), heads, tokens), jnp.float32)
    out_type = _Outputs(
        query=each_channel,
        key=each_channel,
        value=each_channel,
        gate=each_channel.update(dtype=inputs.gate.dtype) if inputs.per_channel else each_half,
        beta=each_half,
        a_log=each_half if gated else None,
        along=[each_half] * 2 if options.normalize else None,
    )
    tile, fp16_tile = (swizzled_smem((TILE, TILE), kind) for kind in (dtype, jnp.float16))
    scratch = _Smem(
        query=tile,
        key=tile,
        value=tile,
        scanned=Scanned(tile, tile, tile, tile, tile),
        exponents=fp16_tile,
        reused=plgpu.RefUnion(
            tile if inputs.per_channel else fp16_tile, plgpu.SMEM((TILE,), jnp.float32)
        ),
    )
    launch = pallas_kernel(
        delta_gradients,
        out_type=list(out_type),
        scratch_types=list(scratch),
        grid=(math.prod(blocks),),
        grid_names=("block",),
        compiler_params=WITH_BARRIERS,
    )
    needed = Prepared(prepared.scales, wy_inverse=None, a_qk=None, a_kk=prepared.a_kk)
    return _join_halves(_Outputs(*launch(inputs, padded, needed, scanned)), inputs)


def _run_block(
    block: _Block,
    has_padding: jax.Array,
    prepared: Prepared,
    scanned: Scanned,
    out: _Outputs,
    smem: _Smem,
) -> None:
    inputs, options, chunk, half = block
    pairs, vector = smem.reused
    ptx.copy_rows(block.of(inputs.query), 0, smem.query)
    ptx.copy_rows(block.of(inputs.key), 0, smem.key)
    ptx.copy_rows(block.of(inputs.value), 0, smem.value)
    if inputs.per_channel:
        ptx.copy_rows(chunk.of(prepared.a_kk), 0, pairs)
    # The block's own value channels come second, and stay for dV.
    _start_loading(block, scanned, 1 - half, smem.scanned)
    scales = Scales.of(chunk.entry(prepared.scales), options.scale)
    whole_decay = by_row(scales.table, chunks.DECAY + half)
    log_decay = block.gate().log_decay
    if not inputs.per_channel:
        log_decay = across_columns(log_decay, TILE)
    smem.exponents[...] = as_exponents(log_decay)

    def add_part(index: jax.Array, found: OverValues) -> OverValues:
        finish_loading()
        given = smem.query, smem.key, smem.value, smem.scanned.d_out
        chunks.clear_padding(MMA, has_padding, inputs.roles.at[chunk.tokens], *given)
        found = terms.add_value_channels(found, smem.scanned)

        @pl.when(index == 0)
        def _() -> None:
            ptx.sync_warpgroup()
            _start_loading(block, scanned, half, smem.scanned)

        return found

    found = lax.fori_loop(0, len(HALVES), add_part, OverValues.zeros())
    d_residual = smem.scanned.d_residual.transpose((1, 0))
    d_beta = chunks.pull_back_values(d_residual, smem.value, scales.beta)
    ptx.store_rows(smem.value, block.of(out.value), 0)

    # The pairs go to SMEM first, to free their registers.
    tiles = PairTiles(smem.query, smem.key, smem.exponents, *smem.scanned)
    if inputs.per_channel:
        own, along_pairs = terms.write_channel_pairs(found, tiles, scales, pairs)
    else:
        terms.write_head_pairs(found, tiles, scales, decay_between_tokens(MMA, log_decay, pairs))
    store_small(vector, found.decay * whole_decay)
    sums, along_key = terms.through_state(found, tiles, scales, load_small(vector, PER_COLUMN))
    if inputs.per_channel:
        sums = pair_gradients.through_channel_pairs(MMA, tiles, own, sums)
    else:
        sums, along_pairs = terms.through_head_pairs(tiles, sums)

    block.store_sum(out.beta, d_beta + along_pairs + along_key)
    store(block.of(out.query), sums.query, smem.value)
    store(block.of(out.key), sums.key, smem.value)
    if options.normalize:
        block.store_sum(
            out.along[0], sum_rows(sums.query * read(smem.query)) * scales.query_norm**2
        )
        block.store_sum(out.along[1], sum_rows(sums.key * read(smem.key)) * scales.key_norm**2)
    d_raw, rate_terms = block.gate().pull_back(sums.log_decay)
    if inputs.per_channel:
        store_small(block.of(out.gate), d_raw.astype(out.gate.dtype))
    else:
        block.store_sum(out.gate, d_raw)
    if rate_terms is not None:
        block.store_sum(out.a_log, sum_rows(rate_terms) if inputs.per_channel else rate_terms)


def _start_loading(block: _Block, scanned: Scanned, part: jax.Array, tiles: Scanned) -> None:
    """Of one part of the value channels."""
    chunk, channels = block.chunk, block.channels
    ptx.copy_rows(chunk.of(scanned.d_out).at[:, pl.ds(part * TILE, TILE)], 0, tiles.d_out)
    ptx.copy_rows(chunk.state(scanned.d_residual, part), 0, tiles.d_residual)
    ptx.copy_rows(chunk.state(scanned.v_new, part), 0, tiles.v_new)
    ptx.copy_rows(chunk.state(scanned.states, part).at[:, channels], 0, tiles.states)
    ptx.copy_rows(chunk.state(scanned.d_states, part).at[:, channels], 0, tiles.d_states)


def _join_halves(found: _Outputs, inputs: DeltaInputs) -> DeltaInputs:
    def total(halves: jax.Array) -> jax.Array:
        return halves.sum(axis=0).T

    def through_norm(place: int) -> jax.Array:
        if found.along is None:
            return found[place]
        rows = jnp.where(inputs.roles[:, None, None] == PADDING, 0, inputs[place])
        rows = jnp.repeat(rows, found.value.shape[1] // rows.shape[1], axis=1)
        return found[place] - rows * total(found.along[place])[..., None]

    d_gate = found.gate if inputs.per_channel else total(found.gate)
    d_a_log, d_bias = None, None
    if found.a_log is not None:
        d_a_log, d_bias = total(found.a_log), d_gate.astype(jnp.float32)
    d_tokens = through_norm(0), through_norm(1), found.value, d_gate, total(found.beta)
    return DeltaInputs(*d_tokens, d_a_log, d_bias, None)
