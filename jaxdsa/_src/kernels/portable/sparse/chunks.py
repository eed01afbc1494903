"""The sparse kernels take a chunk of tokens at a time, so that P and dS need bounded memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.kv_tiles import KvTiles, TiledSelection
from jaxdsa._src.kernels.common.tiles import BLOCK, TILE, block_coordinates
from jaxdsa._src.kernels.portable.toolkit import launch


def block_heads(heads: int) -> int:
    return BLOCK if heads % BLOCK == 0 else TILE


class Work(NamedTuple):
    """What one block serves: some heads of one token, and one slice of the channels."""

    token: jax.Array
    place: jax.Array  # Of the token within its chunk.
    head_group: jax.Array
    block_heads: int
    channel_slice: jax.Array
    kv_tiles: KvTiles

    def heads(self) -> pl.Slice:
        return pl.ds(self.head_group * self.block_heads, self.block_heads)

    def warpgroup_heads(self) -> pl.Slice:
        """Where each warpgroup takes 64 of the block's heads."""
        return pl.ds(self.head_group * self.block_heads + lax.axis_index("warpgroup") * TILE, TILE)

    def tile(self, per_tile: Ref, step: jax.Array | int) -> Ref:
        """One KV tile's entry in an array [chunk, tiles, H, ...], such as P."""
        return per_tile.at[self.place, self.kv_tiles.first + step]


@dataclasses.dataclass(frozen=True)
class Chunk:
    """`size` tokens from `first` on. The last chunk may reach past the last token."""

    selection: TiledSelection  # Of all tokens.
    first: jax.Array
    size: int
    tiles: int  # The most KV tiles that a token can have.
    heads: int

    @property
    def block_heads(self) -> int:
        return block_heads(self.heads)

    @property
    def head_groups(self) -> int:
        return self.heads // self.block_heads

    def per_tile(self, dtype: jax.typing.DTypeLike, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size, self.tiles, self.heads, *shape), dtype)

    def launch(
        self,
        body: Callable[..., None],
        arrays: Sequence[object],
        *,
        scratch: Sequence[object],
        out_type: Sequence[object] = (),
        slices: int = 1,
        slices_apart: bool = False,
        warpgroups: int = 1,
    ) -> Any:
        """Runs `body(work, *arrays, *outputs, *scratch)` for each token, group and slice.

        A token's slices run side by side, or with `slices_apart` one after another for all tokens.
        """

        head_groups, heads = self.head_groups, self.block_heads

        @functools.wraps(body)
        def kernel(selection: TiledSelection, first: Ref, *refs: Ref) -> None:
            if slices_apart:
                channel_slice, place, group = block_coordinates(slices, self.size, head_groups)
            else:
                place, group, channel_slice = block_coordinates(self.size, head_groups, slices)
            token = first[0] + place

            @pl.when(token < selection.span.shape[0])
            def _() -> None:
                kv_tiles = KvTiles.of(selection, token)
                body(Work(token, place, group, heads, channel_slice, kv_tiles), *refs)

        run = launch(kernel, self.size * head_groups * slices, out_type, scratch, warpgroups)
        return run(self.selection, self.first.reshape(1), *arrays)
