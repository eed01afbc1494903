"""Sparse attention for one query a row, where the GPU can take every KV tile at once.

A block is one warpgroup, for 64 heads and one tile. It carries no sums from tile to tile, so both
products fit in one kernel, and XLA merges the tiles' results. Latency bounds it.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.kv_tiles import mask_bias
from jaxdsa._src.kernels.common.launch import pad_to, round_up
from jaxdsa._src.kernels.common.softmax import Softmax
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
    LOG2_E,
    PER_COLUMN,
    TILE,
    across_columns,
    block_coordinates,
    down_rows,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.toolkit import columns, launch, mma_sum, transposed
from jaxdsa._src.sequence.selection import Selection


def attend_tiles(
    query: jax.Array, kv: jax.Array, selection: Selection, scale: float, value_dim: int
) -> tuple[jax.Array, jax.Array]:
    """Q is [B, H, D] and `kv` [S, D], both padded, and `selection` is folded.

    Gives each tile's O [B, tiles, H, Dv] and LSE [B, tiles, H].
    """
    (batch, heads, dim), ids = query.shape, _tiles_of(selection)
    tiles = ids.shape[1]

    def sparse_attention_step(query: Ref, kv: Ref, ids: Ref, out: Ref, lse: Ref, rows: Ref) -> None:
        row, tile, group = block_coordinates(batch, tiles, heads // TILE)
        own = pl.ds(group * TILE, TILE)
        ptx.gather_tile(kv, load_small(ids.at[row, tile], ptx.IDS_LAYOUT), rows)
        q = load_small(query.at[row, own], ACC_LAYOUT)
        bias = down_rows(mask_bias(load_small(ids.at[row, tile], PER_COLUMN)), TILE)
        ptx.wait_for_copies()
        ptx.sync_block()

        # Adding the bias would keep the NaN that a query with no keys may hold.
        s = jnp.where(bias < 0, -jnp.inf, mma_sum([(q, transposed(rows))]))
        (top, total), p, _ = Softmax.empty().step(s, scale)
        store_small(lse.at[row, tile, own], top / LOG2_E + jnp.log(total))
        p, factor = p.astype(rows.dtype), jnp.where(total == 0, 0.0, 1 / total)
        for start in range(0, value_dim, BLOCK):
            o = mma_sum([(p, columns(rows, start, BLOCK))]) * across_columns(factor, BLOCK)
            ptx.sync_block()  # Nobody reads these channels any more, so O may take their place.
            rows[:, pl.ds(start, BLOCK)] = o.astype(rows.dtype)
        ptx.sync_block()
        ptx.store_rows(rows.at[:, :value_dim], out.at[row, tile, own], 0)

    out_type = (
        jax.ShapeDtypeStruct((batch, tiles, heads, value_dim), query.dtype),
        jax.ShapeDtypeStruct((batch, tiles, heads), jnp.float32),
    )
    scratch = [swizzled_smem((TILE, dim), kv.dtype)]
    run = launch(sparse_attention_step, batch * tiles * heads // TILE, out_type, scratch)
    return run(query, kv, ids)


def _tiles_of(selection: Selection) -> jax.Array:
    """[B, tiles, 64]: the rows of the list and of the ranges, with -1 for none."""
    parts = [] if selection.indices is None else [selection.indices]
    for (start, stop), longest in zip(selection.ranges, selection.longest_ranges, strict=True):
        rows = start[:, None] + jnp.arange(longest)[None]
        parts.append(jnp.where(rows < stop[:, None], rows, -1))
    ids = jnp.concatenate(parts, axis=1)
    return pad_to(ids, len(ids), round_up(ids.shape[1], TILE), fill=-1).reshape(len(ids), -1, TILE)
