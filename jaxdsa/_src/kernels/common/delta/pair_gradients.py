"""Takes the gradients of a chunk's A_qk and A_kk to Q, K and a decay per channel."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.delta import chunks, masks
from jaxdsa._src.kernels.common.delta.chunks import (
    LEVELS,
    Products,
    read,
    read_narrow,
    times_rows,
    write,
)
from jaxdsa._src.kernels.common.delta.gates import decay_over


class PairTiles(NamedTuple):
    """For 64 of the channels."""

    query: Ref
    key: Ref
    exponents: Ref
    d_a_qk: Ref
    d_a_kk: Ref
    remainder: Ref  # What rounding left of dA_kk.
    queries: Ref  # This and the next are scratch.
    keys: Ref


class Sums(NamedTuple):
    """Gradients for 64 channels, to which terms are added."""

    query: jax.Array
    key: jax.Array
    log_decay: jax.Array


def write_symmetric(tile: Ref, remainder: Ref, d_a_kk: jax.Array) -> None:
    """Writes the part of dA_kk below the diagonal, plus its transpose.

    It takes two 16-bit terms: when keys repeat, dg is a small sum of its large entries.
    """
    for target, term in zip((tile, remainder), split(d_a_kk, tile.dtype), strict=True):
        lower = masks.earlier().keep(term)
        write(target, lower)
        write(target, lower + read_narrow(target.transpose((1, 0))))


def add_to_spans(products: Products, total: jax.Array, *terms: tuple[masks.Mask, Ref]) -> jax.Array:
    """Adds to dg. A term is a mask [token, row] of rows' spans, and their log decays' gradient."""
    products.fence()
    return products.total([(mask.as_operand(x.dtype), x) for mask, x in terms], plus=total)


def through_channel_pairs(products: Products, tiles: PairTiles, own: jax.Array, sums: Sums) -> Sums:
    """The intra-chunk terms, one block size at a time, as `wy.py` formed A_qk and A_kk.

    At one size, a token is either the later one of all its pairs or the earlier one. So one decay
    for each token serves both sides. `own` is the diagonal of dA_qk.
    """
    d_a_qk, d_a_kk, queries, keys = tiles.d_a_qk, tiles.d_a_kk, tiles.queries, tiles.keys

    def add_level(level: jax.Array, sums: Sums) -> Sums:
        half = lax.shift_left(jnp.int32(1), level)
        decay = decay_over(products, masks.spans(half), tiles.exponents)
        write(keys, read(tiles.key) * decay)
        write(queries, read(tiles.query) * decay)
        products.fence()

        def pull_back(*terms: tuple[Ref, Ref]) -> jax.Array:
            pairs = [read_narrow(x) for x, _ in terms]
            wanted = map(masks.other_half(half).keep, pairs)
            return products.total([(x, y) for x, (_, y) in zip(wanted, terms, strict=True)]) * decay

        d_key = pull_back(
            (d_a_kk, keys), (tiles.remainder, keys), (d_a_qk.transpose((1, 0)), queries)
        )
        d_exponents, of_key = d_key * read(tiles.key), sums.key + d_key
        d_query = pull_back((d_a_qk, keys))
        write(queries, d_exponents + d_query * read(tiles.query))
        d_log_decay = add_to_spans(products, sums.log_decay, (masks.spanned_by(half), queries))
        return Sums(sums.query + d_query, of_key, d_log_decay)

    sums = sums._replace(
        query=sums.query + times_rows(read(tiles.key), own),
        key=sums.key + times_rows(read(tiles.query), own),
    )
    return lax.fori_loop(0, LEVELS, add_level, sums)


def split(matrix: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Two 16-bit terms whose sum has twice their precision."""
    high = matrix.astype(dtype)
    return high, (matrix - chunks.widen(high)).astype(dtype)
