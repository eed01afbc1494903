"""Sparse attention's dKV = dSᵀ Q + Pᵀ dO, added to the rows that each token selected.

A block is one warpgroup. It keeps a slice of the channels of Q and dO in shared memory, for up to
128 heads, so that it adds to a row only once for all of them. The next tiles of dS and P arrive
while it adds. L2 bounds it, through the atomic adds.
"""

import jax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.scatter import Scatter
from jaxdsa._src.kernels.common.tiles import PER_ROW, TILE, swizzled_smem
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.sparse.chunks import Chunk, Work
from jaxdsa._src.kernels.portable.toolkit import mma_sum, transposed


def add_kv_gradients(
    chunk: Chunk, terms: list[tuple[jax.Array, jax.Array]], columns: range, d_kv: Scatter
) -> None:
    """Each term is weights [chunk, tiles, H, 64] and an array [N, H, channels]. Slices of the
    channels begin at `columns`.
    """
    heads, width, dtype = chunk.block_heads, columns.step, terms[0][0].dtype

    def sparse_attention_dkv(
        work: Work, terms: Ref, d_kv: Scatter, weight_tiles: Ref, head_tiles: Ref
    ) -> None:
        kv_tiles, own = work.kv_tiles, work.heads()
        column = columns.start + work.channel_slice * width
        first_tile = (work.place * chunk.head_groups + work.head_group) * chunk.tiles

        def fetch(step: jax.Array | int) -> None:
            @pl.when(step < kv_tiles.steps)
            def _() -> None:
                for term, (weights, _) in enumerate(terms):
                    ptx.copy_rows(work.tile(weights, step).at[own], 0, weight_tiles.at[term])

            ptx.commit_copies()

        for term, (_, per_head) in enumerate(terms):
            source = per_head.at[work.token, own, pl.ds(column, width)]
            ptx.copy_rows(source, 0, head_tiles.at[term])
        fetch(0)

        @pl.loop(0, kv_tiles.steps)
        def add_tile(step: jax.Array) -> None:
            ids = kv_tiles.load(step, PER_ROW)
            ptx.wait_for_copies(0)
            ptx.sync_warpgroup()
            update = mma_sum(
                [(transposed(weight_tiles.at[n]), head_tiles.at[n]) for n in range(len(terms))]
            )
            ptx.sync_warpgroup()  # Every warp is done with the weights.
            fetch(step + 1)
            d_kv.add(first_tile + step, ids, column, update)

        ptx.wait_for_copies(0)

    chunk.launch(
        sparse_attention_dkv,
        [terms, d_kv],
        scratch=[swizzled_smem((len(terms), heads, size), dtype) for size in (TILE, width)],
        slices=len(columns),
        slices_apart=True,  # Then only one slice of the sums competes for L2.
    )
