"""Sparse attention's weights for each head and selected key: P, and its logits' gradient dS.

Each kernel multiplies a token's Q or dO with its gathered rows, and stores [heads, 64 keys] tiles
in 16 bits. Each of one or two warpgroups holds 64 heads in registers. Shared memory holds one KV
tile, and each part of its channels is refilled while the others are multiplied. Its bandwidth
bounds them, since every warp reads the whole tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.kv_tiles import mask_bias
from jaxdsa._src.kernels.common.softmax import Softmax
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    LOG2_E,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    down_rows,
    load_small,
    slice_width,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.sparse.chunks import Chunk, Work
from jaxdsa._src.kernels.portable.toolkit import mma_sum, transposed

State = TypeVar("State")


class Unnormalized(NamedTuple):
    """What the online softmax leaves of a chunk's logits."""

    p: Ref  # [chunk, tiles, H, 64], relative to `maxima`.
    maxima: Ref  # [chunk, tiles, H]: of the logits up to and including each tile, in base 2.
    normalizer: Ref  # [chunk, H]: 1 over the sum with the sink, relative to the last maximum.
    lse: Ref  # [chunk, H], without the sink.


def online_softmax(
    chunk: Chunk, query: jax.Array, kv: jax.Array, sinks: jax.Array, scale: float
) -> Unnormalized:
    """For `query` [N, H, D], `kv` [S, D] and `sinks` [B, H]."""
    tokens_in_row = len(query) // len(sinks)

    def sparse_attention_softmax(
        work: Work, query: Ref, kv: Ref, sinks: Ref, out: Unnormalized, keys: Ref, staging: Ref
    ) -> None:
        heads = work.warpgroup_heads()

        def visit(step: jax.Array, s: jax.Array, softmax: Softmax) -> Softmax:
            ids = work.kv_tiles.load(step, PER_COLUMN)
            softmax, p, _ = softmax.step(s + down_rows(mask_bias(ids), TILE), scale)
            _store(p, staging, work.tile(out.p, step).at[heads])
            store_small(work.tile(out.maxima, step).at[heads], softmax.top)
            return softmax

        own = query.at[work.token, heads]
        top, total = _fold_products(visit, Softmax.empty(), work, own, kv, keys)
        sink = load_small(sinks.at[lax.div(work.token, tokens_in_row), heads], PER_ROW)
        with_sink = total + jnp.exp2(sink * LOG2_E - top)
        store_small(out.normalizer.at[work.place, heads], jnp.where(total == 0, 0.0, 1 / with_sink))
        store_small(out.lse.at[work.place, heads], top / LOG2_E + jnp.log(total))

    per_head = jax.ShapeDtypeStruct((chunk.size, chunk.heads), jnp.float32)
    out = Unnormalized(
        chunk.per_tile(kv.dtype, TILE), chunk.per_tile(jnp.float32), per_head, per_head
    )
    return _launch(sparse_attention_softmax, chunk, [query, kv, sinks], out, tiles=1)


def recompute_p(
    chunk: Chunk, query: jax.Array, kv: jax.Array, lse: jax.Array, scale: float
) -> jax.Array:
    """`P = exp(scale * Q Kᵀ - lse)`, as [chunk, tiles, H, 64]."""

    def sparse_attention_p(
        work: Work, query: Ref, kv: Ref, lse: Ref, p: Ref, keys: Ref, staging: Ref
    ) -> None:
        heads = work.warpgroup_heads()
        log2_sum = load_small(lse.at[work.token, heads], PER_ROW) * LOG2_E

        def visit(step: jax.Array, s: jax.Array, _: None) -> None:
            s += down_rows(mask_bias(work.kv_tiles.load(step, PER_COLUMN)), TILE)
            weights = jnp.exp2(s * (scale * LOG2_E) - across_columns(log2_sum, TILE))
            _store(weights, staging, work.tile(p, step).at[heads])

        _fold_products(visit, None, work, query.at[work.token, heads], kv, keys)

    out = chunk.per_tile(kv.dtype, TILE)
    return _launch(sparse_attention_p, chunk, [query, kv, lse], out, tiles=1)


def compute_ds(
    chunk: Chunk, d_out: jax.Array, kv: jax.Array, p: jax.Array, delta: jax.Array, scale: float
) -> jax.Array:
    """`dS = scale * P * (dO Vᵀ - delta)`, in the shape of P."""

    def sparse_attention_ds(work: Work, *refs: Ref) -> None:
        d_out, kv, p, delta, ds, values, staging, p_tiles = refs
        heads, p_tile = work.warpgroup_heads(), p_tiles.at[lax.axis_index("warpgroup")]
        centre = load_small(delta.at[work.token, heads], PER_ROW)

        def fetch_p(step: jax.Array) -> None:
            ptx.copy_rows(work.tile(p, step).at[heads], 0, p_tile)

        def visit(step: jax.Array, dp: jax.Array, _: None) -> None:
            weights = load_small(p_tile, ACC_LAYOUT).astype(jnp.float32)
            slopes = (dp - across_columns(centre, TILE)) * scale
            _store(weights * slopes, staging, work.tile(ds, step).at[heads])

        _fold_products(visit, None, work, d_out.at[work.token, heads], kv, values, fetch_p)

    out = chunk.per_tile(kv.dtype, TILE)
    return _launch(sparse_attention_ds, chunk, [d_out, kv, p, delta], out, tiles=2)


def _fold_products(
    visit: Callable[[jax.Array, jax.Array, State], State],
    state: State,
    work: Work,
    per_head: Ref,
    kv: Ref,
    buffer: Ref,
    fetch: Callable[[jax.Array], None] | None = None,
) -> State:
    """`visit(step, per_head @ tileᵀ, state)` for each KV tile. Copies that `fetch` starts at the
    beginning of a step have landed by its visit.
    """
    kv_tiles, (parts, _, width) = work.kv_tiles, buffer.shape
    warpgroups = lax.axis_size("warpgroup")

    def gather(part: int, ids: jax.Array) -> None:
        @pl.when(warpgroups == 1 or lax.axis_index("warpgroup") == part % warpgroups)
        def _() -> None:
            ptx.gather_tile(kv.at[:, pl.ds(part * width, width)], ids, buffer.at[part])

        ptx.commit_copies()

    def one_tile(step: jax.Array, state: State) -> State:
        product, next_ids = None, kv_tiles.to_gather(step + 1, ptx.IDS_LAYOUT)
        if fetch is not None:
            fetch(step)
        for part in range(parts):
            product = mma_sum([(left[part], transposed(buffer.at[part]))], plus=product)
            # Past this barrier, the next part has landed and every warp is done with this one.
            ptx.wait_for_copies(parts - 2)
            ptx.sync_block()
            gather(part, next_ids)
        assert product is not None
        return visit(step, product, state)

    first_ids = kv_tiles.to_gather(0, ptx.IDS_LAYOUT)
    for part in range(parts):
        gather(part, first_ids)
    left = [
        load_small(per_head.at[:, pl.ds(part * width, width)], ACC_LAYOUT) for part in range(parts)
    ]
    ptx.wait_for_copies(parts - 1)
    ptx.sync_block()
    state = lax.fori_loop(0, kv_tiles.steps, one_tile, state)
    ptx.wait_for_copies(0)
    return state


def _store(weights: jax.Array, staging: Ref, target: Ref) -> None:
    """Through shared memory, so that whole lines are written."""
    tile = staging.at[lax.axis_index("warpgroup")]
    tile[...] = weights.astype(tile.dtype)
    ptx.sync_warpgroup()
    ptx.store_rows(tile, target, 0)


def _launch(
    body: Callable[..., None],
    chunk: Chunk,
    arrays: list[jax.Array],
    out: jax.ShapeDtypeStruct | Unnormalized,
    tiles: int,
) -> Any:
    """Each warpgroup gets `tiles` buffers of 64 by 64. A KV tile has two parts or more."""
    channels, dtype = arrays[0].shape[2], arrays[0].dtype
    warpgroups = chunk.block_heads // TILE
    width = slice_width(channels) if channels > 3 * TILE else TILE
    scratch = [swizzled_smem((channels // width, TILE, width), dtype)]
    scratch += [swizzled_smem((warpgroups, TILE, TILE), dtype) for _ in range(tiles)]
    return chunk.launch(
        body,
        arrays,
        scratch=scratch,
        out_type=[out],
        warpgroups=warpgroups,
    )[0]
