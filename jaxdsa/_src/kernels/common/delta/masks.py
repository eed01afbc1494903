"""Masks of a chunk's 64 x 64 matrices. Each keeps one range of columns in every row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common import ptx
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    down_rows,
)


class Mask(NamedTuple):
    start: jax.Array
    stop: jax.Array

    def keep(self, matrix: jax.Array) -> jax.Array:
        """For a matrix of 16 bits."""
        return ptx.keep_columns(matrix, *self)

    def as_operand(self, dtype: Any, one: float = 1.0) -> jax.Array:
        return self.keep(plgpu.layout_cast(jnp.full((TILE, TILE), one, dtype), ACC_LAYOUT))


def positions() -> tuple[jax.Array, jax.Array]:
    """The row and the column of each entry, to mask float32 with."""
    row = plgpu.layout_cast(across_columns(_tokens(), TILE), ACC_LAYOUT)
    return row, down_rows(_tokens(PER_COLUMN), TILE)


def earlier(or_same: bool = False) -> Mask:
    return Mask(_in_every_row(0), _tokens() + int(or_same))


def later(or_same: bool = False) -> Mask:
    return Mask(_tokens() + int(not or_same), _in_every_row(TILE))


def whole_rows(kept: jax.Array) -> Mask:
    return Mask(_in_every_row(0), jnp.where(kept, TILE, 0))


def other_half(half: Any) -> Mask:
    """The half of a token's block that it is not in. Blocks are aligned, and twice `half` long."""
    start = (_tokens() & -half) ^ half
    return Mask(start, start + half)


def spans(half: Any) -> Mask:
    """The tokens whose decays lie between a token and the middle of its block."""
    token = _tokens()
    middle = (token & -half) | half
    return Mask(jnp.minimum(token + 1, middle), jnp.maximum(token + 1, middle))


def spanned_by(half: Any) -> Mask:
    """The transpose of `spans`."""
    token = _tokens()
    edge = (token + half) & (-2 * half)  # The nearer end of the block.
    return Mask(jnp.minimum(token, edge), jnp.maximum(token, edge))


def _in_every_row(column: int) -> jax.Array:
    return plgpu.layout_cast(jnp.full(TILE, column, jnp.int32), PER_ROW)


def _tokens(layout: Any = PER_ROW) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=layout)
