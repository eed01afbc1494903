"""The delta rule's WY representation of one chunk.

    A_qk = tril(Q Kᵀ * decay)    A_kk = strict_tril(K Kᵀ * decay)    T = (I + diag(beta) A_kk)^-1

W and U are never formed: the scans apply T themselves.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.contracts.gated_delta_rule import NORM_EPSILON, DeltaOptions
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.delta import chunks, masks
from jaxdsa._src.kernels.common.delta.chunks import (
    HALVES,
    LEVELS,
    Products,
    by_column,
    read,
    set_scale_row,
    sum_rows,
    times_rows,
    write,
)
from jaxdsa._src.kernels.common.delta.gates import decay_over
from jaxdsa._src.kernels.common.delta.masks import positions
from jaxdsa._src.kernels.common.tiles import ACC_LAYOUT, PER_ROW, TILE, across_columns, full

_SMALL_ENTRY = 2**-5  # Of T. Its own rounding is far below that of the entries near 1.


def sum_of_squares(tiles: Ref) -> jax.Array:
    low, high = map(read, tiles)
    return sum_rows(low * low + high * high)


def inverse_norm(squares: jax.Array, options: DeltaOptions) -> jax.Array:
    return lax.rsqrt(squares + NORM_EPSILON) if options.normalize else full((TILE,), 1, PER_ROW)


def float16_lift(squares: jax.Array) -> jax.Array:
    """The power of two that gives a row a length near 1,000: it is then exact in float16."""
    bits = lax.bitcast_convert_type(1024 * lax.rsqrt(squares + 1e-30), jnp.int32)
    return lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)


def head_decays(log_decay: jax.Array, scales: Ref) -> tuple[jax.Array, jax.Array]:
    """Each token's decay from the chunk's start and to its end. The whole chunk's is stored."""
    row, column = positions()
    set_scale_row(scales, chunks.DECAY, log_decay)
    terms = by_column(scales, chunks.DECAY)
    before, after = (sum_rows(jnp.where(x, terms, 0.0)) for x in (column <= row, column > row))
    for half in range(len(HALVES)):
        set_scale_row(scales, chunks.DECAY + half, jnp.exp(sum_rows(terms)))
    return jnp.exp(before), jnp.exp(after)


def head_pairs(
    products: Products, decay: jax.Array, query: Ref, key: Ref
) -> tuple[jax.Array, jax.Array]:
    """A_qk and A_kk with a decay per head. Q and K are two tiles each."""
    row, column = positions()
    a_qk, a_kk = (_over_channels(products, left, key) * decay for left in (query, key))
    return jnp.where(column <= row, a_qk, 0.0), jnp.where(column < row, a_kk, 0.0)


def lifted_rows(query: Ref, key: Ref, lifts: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
    """The halves of Q and of K times their rows' `lifts`, and the diagonal of that Q Kᵀ."""
    queries, keys = (
        [times_rows(read(tile), lift) for tile in tiles]
        for tiles, lift in zip((query, key), lifts, strict=True)
    )
    return [*queries, *keys], sum_rows(queries[0] * keys[0] + queries[1] * keys[1])


def channel_pairs(
    products: Products, lifted: list[jax.Array], plain: jax.Array, exponents: Ref, scratch: Ref
) -> tuple[jax.Array, jax.Array]:
    """A_qk and A_kk with a decay per channel, from the two results of `lifted_rows`.

    The decay must be split between Q or K and Kᵀ. For tokens i > j it is split at the middle of the
    smallest aligned block that holds both, so that both factors are at most 1. Each block size
    takes one product, in float16: when keys repeat, T magnifies the rounding of A_kk.
    """
    query, key, keys = scratch  # In float16, two tiles each. The last is K with a level's decay.

    def add_level(level: jax.Array, pairs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        half, queries = lax.shift_right_logical(jnp.int32(TILE // 2), level), []
        for number in range(len(HALVES)):
            decay = decay_over(products, masks.spans(half), exponents[number])
            write(keys[number], read(key[number]) * decay)
            # Nothing magnifies the rounding of A_qk, so its factors can meet in float16.
            queries.append(chunks.read_narrow(query[number]) * decay.astype(jnp.float16))
        products.fence()
        # Largest first, so that a pair keeps the product of its smallest block.
        row, column = positions()
        wanted = ((row >> 1) ^ (column >> 1)) & -half == 0
        found = (_over_channels(products, left, keys) for left in (queries, keys))
        return tuple(jnp.where(wanted, new, old) for new, old in zip(found, pairs, strict=True))

    for target, matrix in zip((*query, *key), lifted, strict=True):
        write(target, matrix)
    a_qk, a_kk = lax.fori_loop(0, LEVELS, add_level, (full((TILE, TILE), 0, ACC_LAYOUT),) * 2)
    row, column = positions()
    own = jnp.where(column == row, across_columns(plain, TILE), 0.0)
    return jnp.where(column < row, a_qk, own), jnp.where(column < row, a_kk, 0.0)


def ut_transform(products: Products, lower: jax.Array, scratch: Ref) -> jax.Array:
    """T = `(I + lower)^-1`, by merging diagonal blocks in pairs. Powers of `lower` overflow."""
    given, current = scratch
    write(given, -lower)

    def join(level: jax.Array, wy_inverse: jax.Array) -> jax.Array:
        write(current, wy_inverse)
        products.fence()
        product = products.total([(current, given)]).astype(current.dtype)
        corner = masks.other_half(lax.shift_left(jnp.int32(1), level)).keep(product)
        return products.total([(corner, current)], plus=wy_inverse)

    row, column = positions()
    pairs = jnp.where(row == column, 1.0, jnp.where(row ^ column == 1, -lower, 0.0))
    return lax.fori_loop(1, LEVELS, join, plgpu.layout_cast(pairs, ACC_LAYOUT))


def shape_rounding(
    products: Products, wy_inverse: jax.Array, dtype: Any, scratch: Ref
) -> jax.Array:
    """Turns T's rounding error E into T E, by changing its small entries to offset the large.

    The recurrence multiplies that error by `I + lower`. When keys repeat, E would add up over the
    chunk's tokens, and T E does not.
    """
    write(scratch, chunks.widen(wy_inverse.astype(dtype)) - wy_inverse)
    products.fence()
    shaped = products.total([(wy_inverse.astype(scratch.dtype), scratch)], plus=wy_inverse)
    return jnp.where(jnp.abs(wy_inverse) < _SMALL_ENTRY, shaped, wy_inverse)


def _over_channels(products: Products, left: Any, right: Ref) -> jax.Array:
    """`left @ right.T`, where each comes in two halves of the channels."""
    return products.total([(a, products.transposed(b)) for a, b in zip(left, right, strict=True)])
