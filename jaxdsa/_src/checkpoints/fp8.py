"""Matrices in FP8, with a scale for each block."""

from typing import Any

import numpy as np

from jaxdsa._src.base.checks import check_choice, check_integer

Block = tuple[int, ...]
_LARGEST = 448


def block_size(quantization: dict[str, Any] | None) -> Block | None:
    """From `quantization_config`."""
    if not quantization:
        return None
    check_choice("quant_method", quantization.get("quant_method"), ["fp8"])
    size = quantization.get("weight_block_size", [128, 128])
    if not isinstance(size, list) or len(size) != 2:
        raise ValueError(f"weight_block_size must be two integers, got {size!r}.")
    return tuple(check_integer("weight_block_size", side) for side in size)


def scales_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return tuple(-(-size // side) for size, side in zip(shape, block, strict=False))


def dequantize(values: np.ndarray, scales: np.ndarray, block: Block) -> np.ndarray:
    return values.astype(np.float32) * _for_each_entry(scales, values.shape, block)


def quantize(matrix: np.ndarray, old_scales: np.ndarray, block: Block) -> list[np.ndarray]:
    """The values, not yet rounded, and their scales: powers of two if the old ones were."""
    largest = abs(matrix := matrix.astype(np.float32))
    for axis, side in enumerate(block):
        largest = np.maximum.reduceat(largest, np.arange(0, matrix.shape[axis], side), axis)
    scales = np.where(largest > 0, largest / _LARGEST, 1)
    if (np.frexp(old_scales.astype(np.float32))[0] == 0.5).all():
        scales = np.exp2(np.ceil(np.log2(scales)))
    scales = scales.astype(old_scales.dtype)
    values = matrix / _for_each_entry(scales, matrix.shape, block)
    return [values.clip(-_LARGEST, _LARGEST), scales]


def _for_each_entry(scales: np.ndarray, shape: tuple[int, ...], block: Block) -> np.ndarray:
    blocks = (np.arange(size) // side for size, side in zip(shape, block, strict=True))
    return scales.astype(np.float32)[np.ix_(*blocks)]
