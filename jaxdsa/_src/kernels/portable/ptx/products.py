"""A warpgroup's matrix product, from `ldmatrix` and `mma.sync`.

Of every 64 rows, each of the four warps owns 16. One `mma.sync` multiplies 16 x 16 by 16 x 8, and
one `ldmatrix` loads 16 x 16 from SMEM, as four matrices of 8 x 8. Pallas's own `mma` needs its
operands whole in registers, and on JAX 0.11 cannot take an accumulator as one of them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.ptx.assembly import (
    address_of,
    assemble,
    scalars_of,
    strides_of,
    words_of,
)
from jaxdsa._src.kernels.common.tiles import ACC_LAYOUT, SWIZZLED, TILE


class View(NamedTuple):
    """Some columns of a tile of swizzled SMEM, perhaps transposed."""

    tile: Ref
    start: int  # A multiple of 16, and of 64 in a transposed left operand.
    size: int
    is_transposed: bool = False

    @classmethod
    def of(cls, tile: "Ref | View") -> "View":
        return tile if isinstance(tile, View) else cls(tile, 0, tile.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.tile.shape[0]
        return (self.size, rows) if self.is_transposed else (rows, self.size)

    @property
    def dtype(self) -> Any:
        return self.tile.dtype


def mma(a: jax.Array | View, b: View, plus: jax.Array | None) -> jax.Array:
    """`plus + a @ b`."""
    (rows, depth), width = a.shape, b.shape[1]
    assert (rows % TILE, depth % 16, width % 8) == (0, 0, 0), (a.shape, b.shape)
    assert (depth, a.dtype) == (b.shape[0], b.dtype), (a.shape, a.dtype, b.shape, b.dtype)
    tile_type, count = plgpu.RefType(SWIZZLED), rows * width // 128
    left, left_type = (a.tile, tile_type) if isinstance(a, View) else (a, ACC_LAYOUT)
    addends = [] if plus is None else [plus]

    @plgpu.inline_mgpu(
        arg_types=(left_type, tile_type, *(ACC_LAYOUT for _ in addends)),
        return_type=plgpu.ShapeDtypeStruct((rows, width), jnp.float32, layout=ACC_LAYOUT),
    )
    def multiply(_: Any, left: Any, right: Any, *addends: Any) -> Any:
        program = _Program(results=count)
        sums = np.array([f"${index}" for index in range(count)]).reshape(rows // TILE, -1, 4)
        so_far = np.full(sums.shape, "0f00000000")
        if addends:
            so_far = program.inputs(scalars_of(addends[0]), "f").reshape(sums.shape)
        if isinstance(a, View):
            a_tile = _Fragments(program, a, left, is_left=True)
        else:  # An accumulator's registers are already in the order of a left operand's.
            held = program.inputs(words_of(left), "r").reshape(rows // TILE, -1, 4)
        b_tile = _Fragments(program, b, right, is_left=False)
        kind = "bf16" if b.dtype == jnp.bfloat16 else "f16"

        for k in range(0, depth, 16):
            if isinstance(a, View):
                a_parts = [a_tile.load(m, k) for m in range(0, rows, TILE)]
            else:
                a_parts = list(held[:, k // 16])
            for n in range(0, width, 16):
                b_parts = b_tile.load(k, n, matrices=min(width - n, 16) // 4).reshape(-1, 2)
                for m, a_part in enumerate(a_parts):
                    for place, b_part in enumerate(b_parts, start=n // 8):
                        operands = sums[m, place], a_part, b_part, so_far[m, place]
                        program.text += f"""mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32
                            {", ".join(map(_braced, operands))};"""
            so_far = sums
        return _as_accumulator(program.run(), (rows, width))

    return multiply(left, b.tile, *addends)


class _Program:
    """One piece of PTX with float32 results, and the values that it is given."""

    def __init__(self, results: int) -> None:
        self.results, self.text = results, ""
        self.constraints = ["=&f"] * results
        self.values: list[Any] = []

    def inputs(self, values: Any, constraint: str) -> np.ndarray:
        """Gives their names."""
        first = len(self.constraints)
        self.values.extend(values)
        self.constraints.extend(constraint for _ in values)
        return np.array([f"${index}" for index in range(first, len(self.constraints))])

    def run(self) -> list[Any]:
        returns = f"!llvm.struct<({', '.join(['f32'] * self.results)})>"
        found = assemble(self.text, ",".join(self.constraints), self.values, returns)
        return [llvm.extractvalue(ir.F32Type.get(), found, [i]) for i in range(self.results)]


class _Fragments:
    """Loads an operand 16 x 16 at a time. Each lane names one row of one of the four matrices."""

    def __init__(self, program: _Program, view: View, tile: Any, is_left: bool) -> None:
        self.program, self.view, self.name = program, view, "a" if is_left else "b"
        self.group_bytes, self.line_bytes = (2 * stride for stride in strides_of(tile)[:2])
        # `mma.sync` wants both operands' elements side by side along K.
        self.turn = ".trans" if view.is_transposed == is_left else ""
        # The matrices go down the operand first, which in a transposed one is across the tile.
        down, across = ("chunk", "group") if view.is_transposed else ("group", "chunk")
        own_rows = f"bfe.u32 warp, thread, 5, 2; mad.lo.u32 {down}, warp, 2, {down};"
        (base,) = program.inputs([address_of(tile)], "r")
        # The swizzle gives each pair of chunks in a line an address of its own. The tile's is added
        # last, so that ptxas keeps the rest in the same registers for all tiles of one width.
        pairs = "".join(
            f"xor.b32 row, chunk, {32 * pair}; add.u32 {self.name}{pair}, row, {base};"
            for pair in range(4)
        )
        program.text += f""".reg .b32 {self.name}<4>; {{ .reg .b32 thread, warp, row, group, chunk;
            mov.u32 thread, %tid.x; and.b32 row, thread, 7;
            bfe.u32 {down}, thread, 3, 1; bfe.u32 {across}, thread, 4, 1;
            {own_rows if is_left else ""} xor.b32 chunk, chunk, row; shl.b32 chunk, chunk, 4;
            mad.lo.u32 chunk, group, {self.group_bytes}, chunk; mad.lo.u32 chunk, row, 128, chunk;
            {pairs} }}"""

    def load(self, row: int, column: int, matrices: int = 4) -> np.ndarray:
        """Gives the names of the registers."""
        prefix = f"{self.name}_{row}_{column}_"
        if self.view.is_transposed:
            row, column = column, row
        line, within = divmod(self.view.start + column, TILE)
        offset = row // 8 * self.group_bytes + line * self.line_bytes
        names = np.array([f"{prefix}{index}" for index in range(matrices)])
        self.program.text += f""".reg .b32 {prefix}<4>;
            ldmatrix.sync.aligned.m8n8.x{matrices}{self.turn}.shared.b16
            {_braced(names)}, [{self.name}{within // 16}+{offset}];"""
        return names


def _braced(names: np.ndarray) -> str:
    return f"{{{', '.join(names)}}}"


def _as_accumulator(scalars: list[Any], shape: tuple[int, int]) -> Any:
    pair, layout = ir.VectorType.get((2,), ir.F32Type.get()), ACC_LAYOUT.to_mgpu()
    pairs = [vector.from_elements(pair, scalars[i : i + 2]) for i in range(0, len(scalars), 2)]
    registers = np.array(pairs, object).reshape(layout.registers_shape(shape))
    return FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
