"""What the delta rule's kernels share: a block's chunk, its scale factors, and their operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.contracts.gated_delta_rule import DeltaInputs
from jaxdsa._src.kernels.common import ptx
from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.delta import masks
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    block_coordinates,
    down_rows,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.sequence.documents import PADDING

WIDTH = 128  # Of keys and values, after padding.
HALVES = tuple(pl.ds(start, TILE) for start in range(0, WIDTH, TILE))

# The rows of a chunk's scales, one number for each token. The first three multiply Q S, K S and
# v_new: the L2 norm, beta for K S, and a decay per head. DECAY, of the state's channels, takes two.
QS_SCALE, KS_SCALE, V_NEW_SCALE, BETA, QUERY_NORM, KEY_NORM, DECAY = range(7)
SCALES_SHAPE = DECAY // 2 + 1, WIDTH  # Two rows to a line.
LEVELS = TILE.bit_length() - 1  # How often a chunk can be halved.


class Products(NamedTuple):
    """How a family of kernels multiplies tiles."""

    total: Callable[..., jax.Array]  # `plus + sum(a @ b)`, from pairs (a, b) and `plus`.
    transposed: Callable[[Ref], Ref]  # A tile, as an operand.
    fence: Callable[[], None]  # Lets the products see what the warpgroup has written to SMEM.


class Prepared(NamedTuple):
    """All that does not depend on the state. `wy.py` has the formulas."""

    scales: Any  # [chunk, H, *SCALES_SHAPE]
    wy_inverse: Any  # [N, H, 64]: T.
    a_qk: Any  # [N, H, 64]
    # Only with a decay per channel. With one per head, the scans read the inputs and scale them.
    a_kk: Any = None  # [N, H, 64]
    query: Any = None  # [N, H, 128]
    k_from_start: Any = None
    k_to_end: Any = None

    @staticmethod
    def shapes(inputs: DeltaInputs) -> list[jax.ShapeDtypeStruct]:
        """Of the fields that these inputs need."""
        tokens, heads, _ = inputs.value.shape
        widths = [TILE, TILE, TILE, WIDTH, WIDTH, WIDTH] if inputs.per_channel else [TILE, TILE]
        return [
            jax.ShapeDtypeStruct((tokens // TILE, heads, *SCALES_SHAPE), jnp.float32),
            *(jax.ShapeDtypeStruct((tokens, heads, width), inputs.key.dtype) for width in widths),
        ]


class Operands(NamedTuple):
    """What a scan reads: arrays, or one chunk's buffers. A kernel leaves out what it can."""

    scales: Any
    wy_inverse: Any
    value: Any  # V or dO.
    k_from_start: Any
    k_to_end: Any = None  # None with a decay per head: `k_from_start` is then plain K, and serves.
    query: Any = None
    a_qk: Any = None

    @property
    def update_key(self) -> Ref:
        return self.k_from_start if self.k_to_end is None else self.k_to_end


class Scanned(NamedTuple):
    """What the two scans leave for the last backward kernel."""

    d_out: Any  # [N, H, V]
    # The next two are [N, H, V] on Hopper, and [chunk * H, V, 64] in the portable kernels.
    d_residual: Any  # Of `beta (V - K S)`, which T turns into v_new.
    v_new: Any
    states: Any  # [chunk * H, V, K]
    d_states: Any


class Padding(NamedTuple):
    roles: Any  # [N]
    count: Any  # [chunk]


class Chunk(NamedTuple):
    """One head of 64 tokens."""

    number: jax.Array
    head: jax.Array
    heads: int

    @classmethod
    def of_block(cls, tokens: int, heads: int) -> "Chunk":
        number, head = block_coordinates(tokens // TILE, heads)
        return cls(number, head, heads)

    @property
    def tokens(self) -> Any:
        return pl.ds(self.number * TILE, TILE)

    def of(self, ref: Ref) -> Ref:
        """Its part of [N, H or Hk, ...]."""
        return ref.at[self.tokens, lax.div(self.head, self.heads // ref.shape[1])]

    def entry(self, ref: Ref) -> Ref:
        """Its part of [chunk, H, ...]."""
        return ref.at[self.number, self.head]

    def state(self, ref: Ref, part: Any) -> Ref:
        """64 value channels of its state in [chunk * H, V, K]. TMA allows no more axes."""
        return ref.at[self.number * self.heads + self.head, pl.ds(part * TILE, TILE)]


def launch_over_chunks(
    body: Any,
    value: jax.Array,
    out_type: Any,
    scratch: Sequence[Any],
    sums_columns: bool = False,
    **options: Any,
) -> Any:
    """One block for each chunk and head. Pallas places the barriers within a warpgroup."""
    tokens, heads, _ = value.shape
    return pallas_kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=(tokens // TILE * heads,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=2048 * sums_columns
        ),
        **options,
    )


def scale_row(scales: Ref, row: Any, rows: int = 1) -> Ref:
    return scales.at[row // 2, pl.ds(row % 2 * TILE, rows * TILE)]


def set_scale_row(scales: Ref, row: int, values: jax.Array) -> None:
    store_small(scale_row(scales, row, len(values) // TILE), values)


def by_row(scales: Ref, row: Any) -> jax.Array:
    return load_small(scale_row(scales, row), PER_ROW)


def by_column(scales: Ref, row: Any, rows: int = 1) -> jax.Array:
    """A row of the scales, repeated down a matrix."""
    return down_rows(load_small(scale_row(scales, row, rows), PER_COLUMN), TILE)


def times_rows(matrix: jax.Array, factors: jax.Array) -> jax.Array:
    return matrix * across_columns(factors, matrix.shape[1])


def read_narrow(tile: Ref) -> jax.Array:
    return plgpu.load(tile, layout=ACC_LAYOUT)


def widen(narrow: jax.Array) -> jax.Array:
    return ptx.widen(narrow) if narrow.dtype == jnp.bfloat16 else narrow.astype(jnp.float32)


def read(tile: Ref) -> jax.Array:
    return widen(read_narrow(tile))


def write(tile: Ref, matrix: jax.Array) -> None:
    tile[...] = matrix.astype(tile.dtype)


def clear_padding(products: Products, padded: jax.Array, roles: Ref, *tiles: Ref) -> None:
    """Padding may hold NaN, which a factor of zero would not keep out of a product."""

    @pl.when(padded > 0)
    def _() -> None:
        real = masks.whole_rows(load_small(roles, PER_ROW) != PADDING)
        for tile in tiles:
            for half in HALVES[: tile.shape[1] // TILE]:
                part = tile.at[:, half]
                write(part, real.keep(read_narrow(part)))
        products.fence()


def tile_buffers(count: int, dtype: Any) -> list[Any]:
    """Of 64 x 64 each. TMA cannot store some columns of a wider buffer."""
    return [swizzled_smem((TILE, TILE), dtype)] * count


def sum_rows(matrix: jax.Array) -> jax.Array:
    return plgpu.layout_cast(matrix.sum(axis=1), PER_ROW)


def diagonal(matrix: jax.Array) -> jax.Array:
    row, column = masks.positions()
    return sum_rows(jnp.where(row == column, matrix, 0.0))


def pull_back_values(d_residual: Ref, values: Ref, beta: jax.Array) -> jax.Array:
    """Overwrites V with dV, and gives V's term of dbeta."""
    d_weighted = read(d_residual)
    d_beta = sum_rows(d_weighted * read(values))
    write(values, times_rows(d_weighted, beta))
    return d_beta
