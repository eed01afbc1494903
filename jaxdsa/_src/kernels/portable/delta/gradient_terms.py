"""The arithmetic of the last backward kernel, for 64 key channels of one chunk and head.

Q and K reach the results in two ways: through the state, and through the pairs A_qk and A_kk of
the chunk's tokens. Each function here that meets beta also gives its term of dbeta.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.delta import chunks, masks, pair_gradients
from jaxdsa._src.kernels.common.delta.chunks import (
    Scanned,
    by_column,
    by_row,
    read,
    sum_rows,
    times_rows,
    write,
)
from jaxdsa._src.kernels.common.delta.gates import (
    decay_over,
)
from jaxdsa._src.kernels.common.delta.pair_gradients import PairTiles, Sums
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    PER_ROW,
    TILE,
    down_rows,
    full,
)
from jaxdsa._src.kernels.portable.delta.tiles import MMA
from jaxdsa._src.kernels.portable.toolkit import mma_sum, transposed


class OverValues(NamedTuple):
    """Products over the value channels. Decays and scales make gradients of them."""

    query: jax.Array  # dO Sᵀ
    k_from_start: jax.Array  # d_residual Sᵀ
    k_to_end: jax.Array  # v_new dSᵀ
    a_qk: jax.Array  # dO v_newᵀ
    a_kk: jax.Array  # d_residual v_newᵀ
    decay: jax.Array  # rowsum(S * dS)

    @classmethod
    def zeros(cls) -> "OverValues":
        matrix = full((TILE, TILE), 0, ACC_LAYOUT)
        return cls(matrix, matrix, matrix, matrix, matrix, full((TILE,), 0, PER_ROW))


class Scales(NamedTuple):
    """For each token, from the chunk's table. A norm is the factor that gives a row length 1."""

    table: Ref
    beta: jax.Array
    query: jax.Array  # The norm times the operation's scale.
    query_norm: jax.Array
    key_norm: jax.Array

    @classmethod
    def of(cls, table: Ref, scale: float) -> "Scales":
        beta, query_norm = by_row(table, chunks.BETA), by_row(table, chunks.QUERY_NORM)
        return cls(table, beta, query_norm * scale, query_norm, by_row(table, chunks.KEY_NORM))


def add_value_channels(found: OverValues, tiles: Scanned) -> OverValues:
    """The tiles hold 64 value channels, as the columns of dO and the rows of the others."""
    state, d_state = (read(x.transpose((1, 0))) for x in (tiles.states, tiles.d_states))
    return OverValues(
        decay=found.decay + sum_rows(state * d_state),
        query=mma_sum([(tiles.d_out, tiles.states)], found.query),
        a_qk=mma_sum([(tiles.d_out, tiles.v_new)], found.a_qk),
        k_from_start=mma_sum([(transposed(tiles.d_residual), tiles.states)], found.k_from_start),
        a_kk=mma_sum([(transposed(tiles.d_residual), tiles.v_new)], found.a_kk),
        k_to_end=mma_sum([(transposed(tiles.v_new), tiles.d_states)], found.k_to_end),
    )


def write_channel_pairs(
    found: OverValues, tiles: PairTiles, scales: Scales, a_kk: Ref
) -> tuple[jax.Array, jax.Array]:
    """Fills the tiles for `through_channel_pairs`, and gives the diagonal that it needs."""
    d_a_qk, d_a_kk = _scaled_pairs(found, scales)
    write(tiles.d_a_qk, masks.earlier().keep(d_a_qk.astype(tiles.key.dtype)))
    own = chunks.diagonal(d_a_qk)
    d_beta = -sum_rows(found.a_kk * read(a_kk)) / 2  # Both of a chunk's blocks find this term.
    pair_gradients.write_symmetric(tiles.d_a_kk, tiles.remainder, times_rows(d_a_kk, scales.beta))
    return own, d_beta


def write_head_pairs(found: OverValues, tiles: PairTiles, scales: Scales, decay: jax.Array) -> None:
    """Writes the gradients of Q Kᵀ and K Kᵀ, and as the `remainder` the latter without beta."""
    d_a_qk, d_a_kk = (matrix * decay for matrix in _scaled_pairs(found, scales))
    dtype = tiles.key.dtype
    write(tiles.d_a_qk, masks.earlier(or_same=True).keep(d_a_qk.astype(dtype)))
    write(tiles.d_a_kk, masks.earlier().keep(times_rows(d_a_kk, scales.beta).astype(dtype)))
    write(tiles.remainder, masks.earlier().keep(d_a_kk.astype(dtype)))


def through_state(
    found: OverValues, tiles: PairTiles, scales: Scales, d_whole: jax.Array
) -> tuple[Sums, jax.Array]:
    """The terms between chunks. `d_whole` is the gradient of the whole chunk's log decay."""
    d_to_end, d_from_start = tiles.queries, tiles.keys
    to_end = decay_over(MMA, masks.later(), tiles.exponents)
    d_k_to_end = times_rows(found.k_to_end * to_end, scales.key_norm)
    write(d_to_end, d_k_to_end * read(tiles.key))

    from_start = decay_over(MMA, masks.earlier(or_same=True), tiles.exponents)
    d_query = times_rows(found.query * from_start, scales.query)
    d_key = times_rows(found.k_from_start * from_start, -scales.key_norm)
    along_key = sum_rows(d_key * read(tiles.key))
    d_key = times_rows(d_key, scales.beta)
    write(d_from_start, d_query * read(tiles.query) + d_key * read(tiles.key))
    d_key += d_k_to_end
    d_log_decay = pair_gradients.add_to_spans(
        MMA,
        down_rows(d_whole, TILE),
        (masks.later(or_same=True), d_from_start),
        (masks.earlier(), d_to_end),
    )
    return Sums(d_query, d_key, d_log_decay), along_key


def through_head_pairs(tiles: PairTiles, sums: Sums) -> tuple[Sums, jax.Array]:
    """Adds the terms within the chunk, with a decay per head, and sums dg over the channels."""
    query, key, d_a_qk, d_a_kk = tiles.query, tiles.key, tiles.d_a_qk, tiles.d_a_kk
    terms = tiles.queries
    qk, kk = (mma_sum([(left, transposed(key))]) for left in (query, key))
    d_beta = sum_rows(read(tiles.remainder) * kk)
    write(terms, read(d_a_qk) * qk + read(d_a_kk) * kk)
    # A token's log decay gets the gradient of every pair's decay whose span holds the token.
    spanning = mma_sum([(masks.earlier().as_operand(key.dtype), transposed(terms))])
    row, column = masks.positions()
    d_log_decay = sum_rows(sums.log_decay + jnp.where(column >= row, spanning, 0.0))
    d_query = mma_sum([(d_a_qk, key)], sums.query)
    pairs = [(d_a_kk, key), (transposed(d_a_kk), key), (transposed(d_a_qk), query)]
    return Sums(d_query, mma_sum(pairs, sums.key), d_log_decay), d_beta


def _scaled_pairs(found: OverValues, scales: Scales) -> tuple[jax.Array, jax.Array]:
    """dA_qk and dA_kk for Q and K before their norms, and without beta."""
    column_norm = by_column(scales.table, chunks.KEY_NORM)
    d_a_qk = times_rows(found.a_qk * column_norm, scales.query)
    return d_a_qk, times_rows(found.a_kk * column_norm, -scales.key_norm)
