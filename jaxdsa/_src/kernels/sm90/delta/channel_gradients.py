"""KDA's last backward kernel: dQ, dK, dV, dbeta and dg from both scans' results, for all chunks.

A block takes one chunk of one head, through the WY representation, the gate and the L2 norm. Each
of its two warpgroups loads and owns 64 channels. They synchronise once their tiles are in, and
again for the L2 norm's gradient. The elementwise work between its WGMMAs bounds it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.contracts.gated_delta_rule import DeltaInputs, DeltaOptions
from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.delta import chunks, masks
from jaxdsa._src.kernels.common.delta.chunks import (
    WIDTH,
    Chunk,
    Prepared,
    Scanned,
    by_column,
    by_row,
    diagonal,
    pull_back_values,
    read,
    sum_rows,
    times_rows,
    write,
)
from jaxdsa._src.kernels.common.delta.gates import Gate, as_exponents, decay_over
from jaxdsa._src.kernels.common.delta.pair_gradients import (
    PairTiles,
    Sums,
    add_to_spans,
    split,
    through_channel_pairs,
    write_symmetric,
)
from jaxdsa._src.kernels.common.tiles import (
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    down_rows,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90.delta.tiles import (
    WGMMA,
    tma_store,
    tma_store_wait,
    wgmma_halves,
)
from jaxdsa._src.kernels.sm90.wgmma import transposed


class _Tiles(NamedTuple):
    """With an axis for the two warpgroups. Both read the first three whole."""

    d_out: Ref
    d_residual: Ref
    v_new: Ref
    query: Ref
    key: Ref
    value: Ref  # Then dV, and then what rounding left of dA_kk.
    states: Ref  # For each half of the value channels. Then dA_qk and dA_kk.
    d_states: Ref  # The same. Then scratch.
    gate: Ref
    exponents: Ref
    vectors: Ref  # Partial sums for the gradients of the two norms and of the state's decay.
    scales: Ref
    gate_full: Ref
    full_barrier: Ref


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
        inputs: DeltaInputs, padded: Ref, scales: Ref, a_kk: Ref, scanned: Scanned, *rest: Ref
    ) -> None:
        d_query, d_key, d_value, d_gate, per_token, *d_bias = rest[: len(out_type)]
        *buffers, a_kk_tile, masked_barrier, norm_barrier = rest[len(out_type) :]
        chunk, mine = Chunk.of_block(tokens, heads), lax.axis_index("warpgroup")
        both, channels = _Tiles(*buffers), pl.ds(mine * TILE, TILE)
        tiles = _Tiles._make(
            [x.at[mine] for x in xs] if isinstance(xs, list) else xs.at[mine] for xs in both
        )
        plgpu.copy_gmem_to_smem(chunk.entry(scales), tiles.scales, tiles.gate_full)
        _load(inputs, scanned, chunk, channels, tiles)
        rows = pl.ds(mine * (TILE // 2), TILE // 2)
        plgpu.copy_gmem_to_smem(chunk.of(a_kk).at[rows], a_kk_tile.at[rows], tiles.full_barrier)
        scales, roles, has_padding = (
            tiles.scales,
            inputs.roles.at[chunk.tokens],
            padded[chunk.number],
        )
        role = load_small(roles, PER_ROW)

        def gate() -> Gate:
            each = across_columns(role, TILE)
            return Gate.of(read(tiles.gate), each, inputs, chunk, options, channels)

        def store(tile: Ref, target: Ref) -> None:
            tma_store((tile, chunk.of(target).at[:, channels]))

        plgpu.barrier_wait(tiles.gate_full)
        tiles.exponents[...] = as_exponents(gate().log_decay)
        plgpu.barrier_wait(tiles.full_barrier)
        chunks.clear_padding(
            WGMMA, has_padding, roles, tiles.query, tiles.key, tiles.value, tiles.d_out
        )
        plgpu.barrier_arrive(masked_barrier)
        d_beta = pull_back_values(tiles.d_residual, tiles.value, by_row(scales, chunks.BETA))
        store(tiles.value, d_value)
        plgpu.barrier_wait(masked_barrier)

        whole = ([x.at[0], x.at[1]] for x in both[:3])
        given = Scanned._make((*whole, tiles.states, tiles.d_states))
        sums, along_key = _through_state(given, tiles, scales, by_row(scales, chunks.DECAY + mine))
        own, along_a_kk = _pair_gradients(given, scales, a_kk_tile, tiles.value)
        d_beta += along_key + along_a_kk / 2  # Both warpgroups find the last term.
        store_small(per_token.at[0, mine, chunk.head, chunk.tokens], d_beta)
        d_a_qk, d_a_kk = tiles.states
        pair_tiles = PairTiles(
            tiles.query, tiles.key, tiles.exponents, d_a_qk, d_a_kk, tiles.value, *tiles.d_states
        )
        sums = through_channel_pairs(WGMMA, pair_tiles, own, sums)

        totals, raw = list(sums[:2]), (tiles.query, tiles.key)
        if options.normalize:
            for place in range(2):
                store_small(tiles.vectors.at[place], sum_rows(totals[place] * read(raw[place])))
            plgpu.barrier_arrive(norm_barrier)
        d_raw, rate_terms = gate().pull_back(sums.log_decay)
        write(tiles.gate, d_raw)
        store(tiles.gate, d_gate)
        if gated:
            store_small(per_token.at[1, mine, chunk.head, chunk.tokens], sum_rows(rate_terms))
            store_small(chunk.entry(d_bias[0]).at[channels], _sum_columns(d_raw, tiles.d_states))
        if options.normalize:
            plgpu.barrier_wait(norm_barrier)
            for place, row in enumerate((chunks.QUERY_NORM, chunks.KEY_NORM)):
                low, high = (load_small(both.vectors.at[half, place], PER_ROW) for half in range(2))
                norm = by_row(scales, row)
                totals[place] -= times_rows(read(raw[place]), (low + high) * norm * norm)
        for total, tile, target in zip(totals, raw, (d_query, d_key), strict=True):
            write(tile, total)
            store(tile, target)
        tma_store_wait()

    out_type: list[Any] = [jax.ShapeDtypeStruct(inputs.value.shape, dtype)] * 3
    out_type += [jax.ShapeDtypeStruct(inputs.gate.shape, inputs.gate.dtype)]
    out_type += [jax.ShapeDtypeStruct((1 + gated, 2, heads, tokens), jnp.float32)]
    out_type += [jax.ShapeDtypeStruct((tokens // TILE, heads, WIDTH), jnp.float32)] * gated
    each = swizzled_smem((2, TILE, TILE), dtype)
    scratch = [
        *[each] * 6,
        *[[each] * 2] * 2,
        *(swizzled_smem((2, TILE, TILE), kind) for kind in (inputs.gate.dtype, jnp.float16)),
        plgpu.SMEM((2, 3, TILE), jnp.float32),
        plgpu.SMEM((2, *chunks.SCALES_SHAPE), jnp.float32),
        plgpu.Barrier(num_arrivals=2, num_barriers=2),
        plgpu.Barrier(num_arrivals=11, num_barriers=2),
        swizzled_smem((TILE, TILE), dtype),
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
        inputs._replace(beta=None), padded, prepared.scales, prepared.a_kk, scanned
    )
    d_beta, *rate_terms = per_token.sum(axis=1).mT
    d_parameters = (*rate_terms, *d_bias) if gated else (None, None)
    return DeltaInputs._make((d_query, d_key, d_value, d_gate, d_beta, *d_parameters, None))


def _load(inputs: DeltaInputs, scanned: Scanned, chunk: Chunk, mine: Any, tiles: _Tiles) -> None:
    plgpu.copy_gmem_to_smem(chunk.of(inputs.gate).at[:, mine], tiles.gate, tiles.gate_full)
    sources = [chunk.of(x) for x in (*scanned[:3], *inputs[:3])]
    sources += [chunk.state(x, part) for x in scanned[3:] for part in range(2)]
    for source, target in zip(sources, (*tiles[:6], *tiles.states, *tiles.d_states), strict=True):
        plgpu.copy_gmem_to_smem(source.at[:, mine], target, tiles.full_barrier)


def _through_state(
    given: Scanned, tiles: _Tiles, scales: Ref, whole_decay: jax.Array
) -> tuple[Sums, jax.Array]:
    """The inter-chunk terms, through Q S, K S and Kᵀ v_new. Also gives their term of dbeta."""
    d_whole = diagonal(wgmma_halves(map(transposed, given.states), given.d_states))
    store_small(tiles.vectors.at[2], d_whole * whole_decay)
    d_to_end, d_from_start = tiles.d_states
    d_k_to_end = wgmma_halves(given.v_new, given.d_states)
    d_k_to_end *= decay_over(WGMMA, masks.later(), tiles.exponents)
    d_k_to_end = times_rows(d_k_to_end, by_row(scales, chunks.V_NEW_SCALE))
    write(d_to_end, d_k_to_end * read(tiles.key))

    from_start = decay_over(WGMMA, masks.earlier(or_same=True), tiles.exponents)
    d_query = wgmma_halves(given.d_out, given.states) * from_start
    d_query = times_rows(d_query, by_row(scales, chunks.QS_SCALE))
    d_key = wgmma_halves(given.d_residual, given.states) * from_start
    d_key = times_rows(d_key, -by_row(scales, chunks.KEY_NORM))
    along_key = sum_rows(d_key * read(tiles.key))
    d_key = times_rows(d_key, by_row(scales, chunks.BETA))
    write(d_from_start, d_query * read(tiles.query) + d_key * read(tiles.key))
    d_log_decay = add_to_spans(
        WGMMA,
        down_rows(load_small(tiles.vectors.at[2], PER_COLUMN), TILE),
        (masks.later(or_same=True), d_from_start),
        (masks.earlier(), d_to_end),
    )
    return Sums(d_query, d_key + d_k_to_end, d_log_decay), along_key


def _pair_gradients(
    given: Scanned, scales: Ref, a_kk: Ref, remainder: Ref
) -> tuple[jax.Array, jax.Array]:
    """Overwrites the states with dA_qk below the diagonal, and with dA_kk + dA_kkᵀ.

    Gives the diagonal of dA_qk, and A_kk's term of dbeta.
    """
    (d_a_qk, d_a_kk), v_new = given.states, [*map(transposed, given.v_new)]
    column_norm = by_column(scales, chunks.KEY_NORM)
    scaled = times_rows(
        wgmma_halves(given.d_out, v_new) * column_norm, by_row(scales, chunks.QS_SCALE)
    )
    own = diagonal(scaled)
    write(d_a_qk, masks.earlier().keep(scaled.astype(d_a_qk.dtype)))
    negated = wgmma_halves(given.d_residual, v_new)
    d_beta = -sum_rows(negated * read(a_kk))
    scaled = times_rows(negated * column_norm, -by_row(scales, chunks.KS_SCALE))
    tma_store_wait()
    write_symmetric(d_a_kk, remainder, scaled)
    return own, d_beta


def _sum_columns(matrix: jax.Array, scratch: Ref) -> jax.Array:
    """By rows of the transpose, split in two 16-bit terms: a sum across warps needs more SMEM."""
    high, low = scratch
    high[...], low[...] = split(matrix, high.dtype)
    return sum_rows(read(transposed(high)) + read(transposed(low)))
