"""Dense attention for one query a row, split over its keys as in Flash-Decoding.

A block takes one split of one key head, with the forward pass's mainloop. The heads that share the
key head are the rows of Q, so K and V are read once. That reading bounds it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.dense.schedule import Masker
from jaxdsa._src.kernels.common.tiles import ACC_LAYOUT, LOG2_E, TILE, block_coordinates
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.dense.forward import Tiles
from jaxdsa._src.kernels.portable.toolkit import launch
from jaxdsa._src.sequence.selection import Ranges


def attend_splits(
    query: jax.Array, key: jax.Array, value: jax.Array, ranges: Ranges, scale: float
) -> tuple[jax.Array, jax.Array]:
    """Q is [B, Hk, G, D], for up to 64 heads. K and V are [B, S, Hk, D].

    `ranges` [B, splits] give O [B, splits, Hk, G, Dv] and the LSE [B, splits, Hk, 64].
    """
    (batch, key_heads, group, dim), value_dim = query.shape, value.shape[3]
    splits = ranges[0].shape[1]

    def dense_attention_step(
        inputs: list[Ref], ranges: list[Ref], out: Ref, lse: Ref, tiles: Tiles
    ) -> None:
        query, key, value = inputs
        row, split, head = block_coordinates(batch, splits, key_heads)
        start, stop = (bound[row, split] for bound in ranges)
        # A split that sees nothing takes one step, over a tile that is all masked.
        first = jnp.minimum(lax.div(start, TILE), key.shape[1] // TILE - 1)
        steps = jnp.maximum(lax.div(stop + TILE - 1, TILE) - first, 1)

        def masker(tile: jax.Array) -> Masker:
            column = plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), 1, layout=ACC_LAYOUT)
            is_seen = (column >= start - tile * TILE) & (column < stop - tile * TILE)
            return lambda s: jnp.where(is_seen, s, -jnp.inf)

        ptx.copy_rows(query.at[row, head], 0, tiles.query, stop=group)
        sources = key.at[row, :, head], value.at[row, :, head]
        o, (top, total) = tiles.attend(*sources, steps, lambda step: first + step, masker, scale)
        store_small(lse.at[row, split, head], top / LOG2_E + jnp.log(total))
        tiles.store(o, jnp.where(total == 0, 0.0, 1 / total), out.at[row, split, head], 0)

    out_type = (
        jax.ShapeDtypeStruct((batch, splits, key_heads, group, value_dim), query.dtype),
        jax.ShapeDtypeStruct((batch, splits, key_heads, TILE), jnp.float32),
    )
    scratch = [Tiles.scratch(TILE, dim, value_dim, query.dtype)]
    run = launch(dense_attention_step, batch * splits * key_heads, out_type, scratch)
    return run([query, key, value], ranges)
