"""`ExpertsBackend` in plain XLA, a tile of rows at a time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.narrow import Matrix, widened
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.contracts.experts import (
    ROW_TILE,
    ExpertTiles,
    GatedTerm,
    Rows,
    Swiglu,
    Term,
    Terms,
)
from jaxdsa._src.ops import blocks


def declines(dtype: DTypeLike, matrices: Sequence[Matrix] = ()) -> None:
    """The XLA path takes every type and size."""


def top_k(scores: jax.Array, *, k: int) -> jax.Array:
    return lax.top_k(scores, k)[1]


def product(terms: Sequence[Term], groups: ExpertTiles, *, transposed: bool) -> jax.Array:
    subscripts = "mk,nk->mn" if transposed else "mk,kn->mn"

    def step(tile: jax.Array, out: jax.Array) -> jax.Array:
        parts = []
        for rows, (stack, layer) in terms:
            own_rows, matrix = _tile(rows, tile), stack[layer, groups.expert[tile]]
            parts.append(blocks.product(subscripts, own_rows, widened(matrix, out.dtype)))
        total = jnp.asarray(sum(parts), out.dtype)
        return lax.dynamic_update_slice_in_dim(out, total, tile * ROW_TILE, 0)

    rows, matrices = terms[0]
    shape = len(groups.expert) * ROW_TILE, matrices.stack.shape[2 if transposed else 3]
    zeros = varying_like(jnp.zeros(shape, rows.array.dtype), terms, groups)
    return lax.fori_loop(0, (groups.expert >= 0).sum(), step, zeros)


def gated_product(
    terms: Sequence[GatedTerm], weights: jax.Array, groups: ExpertTiles, *, activation: Swiglu
) -> tuple[jax.Array, jax.Array, jax.Array]:
    gate = product([(rows, x) for rows, x, _ in terms], groups, transposed=False)
    up = product([(rows, x) for rows, _, x in terms], groups, transposed=False)
    return gate, up, activation.weighted(gate, up, weights)


def fp8(
    terms: Terms,
    scales: jax.Array,
    weights: jax.Array | None,
    groups: ExpertTiles,
    *,
    dtype: DTypeLike,
    activation: Swiglu | None,
) -> list[jax.Array]:
    """Widening FP8 is exact, so this has the kernels' arithmetic, and gains no speed."""
    # On a GPU, XLA would skip a rounding to FP8 that is widened at once.
    terms = lax.optimization_barrier(terms)
    rows, results = [Rows(x.array.astype(dtype), x.tokens) for x, _ in terms], []
    for matrices in zip(*(own for _, own in terms), strict=True):
        sums = product(list(zip(rows, matrices, strict=True)), groups, transposed=True)
        results.append((sums * scales[:, None]).astype(dtype))
    if activation is not None and weights is not None:
        results.append(activation.weighted(results[0], results[1], weights))
    return results


def kernel_gradients(rows: Rows, d_out: Rows, groups: ExpertTiles) -> jax.Array:
    shape, dtype = (rows.array.shape[1], d_out.array.shape[1]), rows.array.dtype

    def step(tile: jax.Array, total: jax.Array) -> jax.Array:
        return total + blocks.product("mk,mn->kn", _tile(rows, tile), _tile(d_out, tile))

    def expert(span: tuple[jax.Array, jax.Array]) -> jax.Array:
        zeros = varying_like(jnp.zeros(shape, wide_type(dtype)), rows, d_out)
        return lax.fori_loop(*span, step, zeros).astype(dtype)

    tiles = -(-groups.rows // ROW_TILE)
    return lax.map(expert, (groups.first_tile, groups.first_tile + tiles))


def combine(rows: jax.Array, places: jax.Array) -> jax.Array:
    wide = wide_type(rows.dtype)
    terms = (Rows(rows, x).gathered().astype(wide) for x in jnp.unstack(places, axis=1))
    return jnp.asarray(sum(terms), rows.dtype)


def _tile(rows: Rows, number: jax.Array) -> jax.Array:
    if rows.tokens is None:
        return lax.dynamic_slice_in_dim(rows.array, number * ROW_TILE, ROW_TILE)
    tokens = lax.dynamic_slice_in_dim(rows.tokens, number * ROW_TILE, ROW_TILE)
    return Rows(rows.array, tokens).gathered()
