"""Operands and results of inline PTX."""

from typing import Any

import numpy as np
from jax.experimental.mosaic.gpu import utils as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

SCALAR = plgpu.Layout.WG_SPLAT(())
ONE_THREAD = """.reg .b32 thread; .reg .pred one;
    mov.u32 thread, %tid.x; and.b32 thread, thread, 127; setp.eq.u32 one, thread, 0;"""


def assemble(text: str, constraints: str, operands: list[Any], returns: str = "!llvm.void") -> Any:
    clobbers = ",".join(filter(None, [constraints, "~{memory}"]))
    result = ir.Type.parse(returns)
    return llvm.inline_asm(result, operands, f"{{{text}}}", clobbers, has_side_effects=True)


def address_of(ref: Any) -> Any:
    bits = 32 if mgpu.is_smem_ref(ref) else 64
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.memref_ptr(ref))


def strides_of(ref: Any) -> list[int]:
    return ref.type.get_strides_and_offset()[0]


def scalars_of(array: Any) -> np.ndarray:
    """The elements that one thread holds, in register order."""
    elements = [
        vector.extract(register, [], [lane])
        for register in array.registers.flat
        for lane in range(register.type.shape[0])
    ]
    return np.array(elements, object)


def words_of(array: Any) -> np.ndarray:
    """The same as 32-bit integers, each of which holds two 16-bit elements."""
    word = ir.IntegerType.get_signless(32)
    held = scalars_of(array) if mgpu.bitwidth(array.mlir_dtype) == 32 else array.registers.flat
    return np.array([llvm.bitcast(word, x) for x in held], object)
