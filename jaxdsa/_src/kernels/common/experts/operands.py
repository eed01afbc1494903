"""The operands of the experts' products, in the form that both families' kernels take."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxdsa._src.base.narrow import USUAL_BLOCKS, Matrix, Narrow
from jaxdsa._src.contracts.experts import ExpertTiles, Matrices
from jaxdsa._src.kernels.common.family import beyond_limits
from jaxdsa._src.kernels.common.launch import pad_to, round_up
from jaxdsa._src.kernels.common.tiles import BLOCK, TILE


def declines(dtype: DTypeLike, matrices: Sequence[Matrix] = ()) -> str | None:
    formats = [x.format if isinstance(x, Narrow) else "16 bits" for x in matrices]
    if len(set(formats[:2])) > 1:
        return f"the kernels need gate and up in one format, not in {formats[0]} and {formats[1]}"
    for matrix in matrices:
        if isinstance(matrix, Narrow) and not _has_known_blocks(matrix):
            return f"the kernels take no {matrix.format} with a scale for each {matrix.block}"
    return beyond_limits(dtype)


def _has_known_blocks(matrix: Narrow) -> bool:
    """In FP8, any will do in which a slab of 64 x 64 has one scale."""
    if matrix.format != "fp8":
        return matrix.block == USUAL_BLOCKS[matrix.format]
    pairs = zip(matrix.block, matrix.shape[-2:], strict=True)
    return all(side % TILE == 0 or side >= size for side, size in pairs)


def padded_columns(x: jax.Array, multiple: int) -> jax.Array:
    return pad_to(x, len(x), round_up(x.shape[1], multiple))


def rows_in_tiles(groups: ExpertTiles) -> jax.Array:
    """[M / 128]: the rows that its expert has from each tile on, without the padding."""
    earlier = (jnp.arange(len(groups.expert)) - groups.first_tile[groups.expert]) * BLOCK
    return groups.rows[groups.expert] - earlier


class Piled(NamedTuple):
    """Matrices on top of each other, as one array of two axes."""

    array: jax.Array
    first_row: jax.Array  # [M / 128]: where the matrix of each tile of rows begins.

    @classmethod
    def of(cls, matrices: Matrices, groups: ExpertTiles, multiple: int) -> "Piled":
        """Both sizes of a matrix are padded to the `multiple`, which copies the one layer."""
        stack, layer = matrices
        assert isinstance(stack, jax.Array)
        _, experts, *sizes = stack.shape
        height, width = (round_up(size, multiple) for size in sizes)
        if sizes[0] == 1 and len(groups.expert) < experts:
            # A decoding step pads only the biases of the few experts that it uses.
            own = pad_to(stack[layer, groups.expert], len(groups.expert), height, width)
            return cls(own.reshape(-1, width), jnp.arange(len(own), dtype=jnp.int32) * height)
        if [height, width] != sizes:
            stack, layer = (
                pad_to(stack[layer], experts, height, width)[None],
                jnp.zeros((), jnp.int32),
            )
        first_row = (layer * experts + jnp.maximum(groups.expert, 0)) * height
        return cls(stack.reshape(-1, width), first_row.astype(jnp.int32))
