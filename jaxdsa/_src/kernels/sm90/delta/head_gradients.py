"""GDN's last backward kernel: dQ, dK, dV, dbeta and dg from both scans' results, for all chunks.

It fuses FLA's `chunk_bwd_dqkwg` and `prepare_wy_repr_bwd` with the gate and the L2 norm. A block is
one warpgroup, for one chunk of one head. HBM bounds it, so two blocks share an SM, and one computes
while the other loads. Each then has six buffers for ten operands: TMA refills those that are spent.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.contracts.gated_delta_rule import DeltaInputs, DeltaOptions
from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.delta import chunks, masks
from jaxdsa._src.kernels.common.delta.chunks import (
    HALVES,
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
from jaxdsa._src.kernels.common.delta.gates import Gate, decay_between_tokens
from jaxdsa._src.kernels.common.tiles import (
    PER_ROW,
    TILE,
    across_columns,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90.delta.tiles import (
    WGMMA,
    tma_store,
    tma_store_wait,
    wgmma_halves,
)
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum

# The rows of a block's vectors. The last three are gradients of logarithms of decays.
_LOG_DECAY, _D_WHOLE, _D_FROM_START, _D_TO_END = range(4)


class _Smem(NamedTuple):
    v_new: Ref  # Then dA_qk and dA_kk.
    d_residual: Ref  # Then dK.
    states: Ref  # Two. Then Q and V.
    d_states: Ref  # Two. Then K and dO, and dQ in place of dO.
    exponents: Ref
    vectors: Ref
    full_barrier: Ref
    refill_barriers: Ref  # One for the `d_states`, and one for the `states`.


class _Scales(NamedTuple):
    """The rows of a chunk's scales."""

    qs: jax.Array
    ks: jax.Array
    v_new: jax.Array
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
        scales: Ref,
        scanned: Scanned,
        d_query: Ref,
        d_key: Ref,
        d_value: Ref,
        per_token: Ref,
        *scratch: Ref,
    ) -> None:
        smem, chunk = _Smem(*scratch), Chunk.of_block(tokens, heads)
        (query, value), (key, d_out), vectors = smem.states, smem.d_states, smem.vectors
        _load_scanned(scanned, chunk, smem)
        scales, has_padding = chunk.entry(scales), padded[chunk.number]
        factors = _Scales._make(by_row(scales, row) for row in range(chunks.DECAY + 1))
        roles, raw = inputs.roles.at[chunk.tokens], load_small(chunk.of(inputs.gate), PER_ROW)
        gate = Gate.of(raw, load_small(roles, PER_ROW), inputs, chunk, options)
        row, column = masks.positions()
        chunks.set_scale_row(vectors, _LOG_DECAY, gate.log_decay)
        from_start = jnp.exp(
            sum_rows(jnp.where(column <= row, by_column(vectors, _LOG_DECAY), 0.0))
        )

        def prefetch(*sources: Ref) -> None:
            for source in sources:
                plgpu.async_prefetch(chunk.of(source))

        def refill(number: int, sources: tuple[Ref, Ref], targets: Ref) -> None:
            plgpu.commit_smem()  # Every warp is done with the targets.
            for source, target in zip(sources, targets, strict=True):
                plgpu.copy_gmem_to_smem(chunk.of(source), target, smem.refill_barriers.at[number])

        def wait_and_mask(number: int, targets: Ref) -> None:
            plgpu.barrier_wait(smem.refill_barriers.at[number])
            chunks.clear_padding(WGMMA, has_padding, roles, *targets)

        def finish(total: jax.Array, x: Ref, norm: jax.Array, tile: Ref, target: Ref) -> None:
            if options.normalize:
                total -= times_rows(read(x), sum_rows(total * read(x)) * norm * norm)
            write(tile, total)
            tma_store((tile, chunk.of(target)))

        prefetch(inputs.key, scanned.d_out)
        plgpu.barrier_wait(smem.full_barrier)
        prefetch(inputs.query, inputs.value)
        d_whole = diagonal(wgmma_halves(smem.states, map(transposed, smem.d_states)))
        d_k_to_end = wgmma_halves(_halves(smem.v_new), smem.d_states)
        refill(0, (inputs.key, scanned.d_out), smem.d_states)
        chunks.set_scale_row(vectors, _D_WHOLE, d_whole * factors.whole_decay)
        wait_and_mask(0, smem.d_states)
        of_key = times_rows(d_k_to_end, factors.v_new)
        chunks.set_scale_row(vectors, _D_TO_END, sum_rows(of_key * read(key)))
        negated = wgmma_halves(_halves(smem.d_residual), smem.states)
        along_key = -sum_rows(negated * read(key))
        of_key -= times_rows(negated, factors.ks)
        d_beta = along_key * factors.key_norm * from_start
        decay = decay_between_tokens(WGMMA, across_columns(gate.log_decay, TILE), smem.exponents)
        decay *= by_column(scales, chunks.KEY_NORM)
        d_beta += _pair_gradients(smem, decay, factors, options.scale)
        d_a_qk, d_a_kk = _halves(smem.v_new)

        of_query = times_rows(wgmma_halves(_halves(d_out), smem.states), factors.qs)
        refill(1, (inputs.query, inputs.value), smem.states)
        products = (d_a_kk, key), (transposed(d_a_kk), key)
        of_key = wgmma_sum(products, plus=of_key)
        wait_and_mask(1, smem.states)
        d_from_start = sum_rows(of_query * read(query)) + along_key * factors.ks
        chunks.set_scale_row(vectors, _D_FROM_START, d_from_start)
        of_query = wgmma_sum([(d_a_qk, key)], plus=of_query)
        finish(of_query, query, factors.query_norm, d_out, d_query)
        d_beta += pull_back_values(smem.d_residual, value, factors.beta)
        tma_store((value, chunk.of(d_value)))
        of_key = wgmma_sum([(transposed(d_a_qk), query)], plus=of_key)
        finish(of_key, key, factors.key_norm, smem.d_residual, d_key)

        for place, values in enumerate((d_beta, *gate.pull_back(_log_decay_gradient(smem)))):
            if values is not None:
                store_small(per_token.at[place, chunk.head, chunk.tokens], values)
        tma_store_wait()

    gated = inputs.a_log is not None
    out_type: list[Any] = [jax.ShapeDtypeStruct(inputs.value.shape, dtype)] * 3
    out_type += [jax.ShapeDtypeStruct((2 + gated, heads, tokens), jnp.float32)]
    wide = swizzled_smem((TILE, WIDTH), dtype)
    scratch = _Smem(
        v_new=wide,
        d_residual=wide,
        states=[wide] * 2,
        d_states=[wide] * 2,
        exponents=swizzled_smem((TILE, TILE), jnp.float16),
        vectors=plgpu.SMEM((2, WIDTH), jnp.float32),
        full_barrier=plgpu.Barrier(num_arrivals=6),
        refill_barriers=plgpu.Barrier(num_arrivals=2, num_barriers=2),
    )
    *of_tokens, per_token = chunks.launch_over_chunks(
        delta_head_gradients, inputs.value, out_type, scratch
    )(inputs._replace(beta=None), padded, prepared.scales, scanned)
    d_beta, d_gate, *rate_terms = per_token.mT
    d_parameters = (rate_terms[0], d_gate) if gated else (None, None)
    return DeltaInputs._make((*of_tokens, d_gate, d_beta, *d_parameters, None))


def _halves(buffer: Ref) -> list[Ref]:
    return [buffer.at[:, half] for half in HALVES]


def _load_scanned(scanned: Scanned, chunk: Chunk, smem: _Smem) -> None:
    plgpu.copy_gmem_to_smem(chunk.of(scanned.v_new), smem.v_new, smem.full_barrier)
    plgpu.copy_gmem_to_smem(chunk.of(scanned.d_residual), smem.d_residual, smem.full_barrier)
    for source, targets in (scanned.states, smem.states), (scanned.d_states, smem.d_states):
        for part, target in enumerate(targets):
            plgpu.copy_gmem_to_smem(chunk.state(source, part), target, smem.full_barrier)


def _pair_gradients(smem: _Smem, decay: jax.Array, factors: _Scales, scale: float) -> jax.Array:
    """Overwrites v_new with the gradients of Q Kᵀ and K Kᵀ. Gives A_kk's term of dbeta."""
    (key, d_out), (d_a_qk, d_a_kk) = smem.d_states, _halves(smem.v_new)
    v_new = [*map(transposed, _halves(smem.v_new))]
    of_a_qk = wgmma_halves(_halves(d_out), v_new) * decay
    of_a_qk = times_rows(of_a_qk, factors.query_norm * scale).astype(d_a_qk.dtype)
    of_a_kk = wgmma_halves(_halves(smem.d_residual), v_new) * decay
    row, column = masks.positions()
    of_a_kk = jnp.where(column < row, times_rows(of_a_kk, -factors.key_norm), 0.0)
    write(d_a_qk, masks.earlier(or_same=True).keep(of_a_qk))
    write(d_a_kk, times_rows(of_a_kk, factors.beta))
    plgpu.commit_smem()
    return sum_rows(of_a_kk * wgmma_sum([(key, transposed(key))]))


def _log_decay_gradient(smem: _Smem) -> jax.Array:
    """dg: a token's log decay gets the gradient of every decay whose span holds the token."""
    query, key, vectors = smem.states[0], smem.d_states[0], smem.vectors
    d_a_qk, d_a_kk = _halves(smem.v_new)
    of_a_qk = read(d_a_qk) * wgmma_sum([(query, transposed(key))])
    terms = d_a_qk
    write(terms, of_a_qk + read(d_a_kk) * wgmma_sum([(key, transposed(key))]))
    plgpu.commit_smem()
    spanning = wgmma_sum([(masks.earlier().as_operand(terms.dtype), transposed(terms))])
    row, column = masks.positions()
    spanning += by_column(vectors, _D_FROM_START)
    spanning = jnp.where(column >= row, spanning, by_column(vectors, _D_TO_END))
    return sum_rows(spanning + by_column(vectors, _D_WHOLE))
