"""Narrowing trained weights without losing their update.

A weight that began on a 16-bit value and moved by less than half a step rounds back to where it
began, and a short fine-tune moves most weights less than that. Stochastic rounding goes to either
neighbour with the odds that make the mean exact. A value that the narrow type holds never moves.
"""

import zlib
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Seed = Sequence[int]

_PIECE = 2**16  # The temporary arrays for this many values stay in the processor's cache.
_FLOAT_TYPES = "bfloat16", "float16", "float32", "float64"


def checked_float_type(name: str, dtype: DTypeLike) -> np.dtype:
    try:
        found = jnp.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found.name not in _FLOAT_TYPES:
        raise ValueError(f"{name} must be one of {', '.join(_FLOAT_TYPES)}; got {dtype!r}.")
    return found


def holds_all(wide: np.dtype, narrow: np.dtype) -> bool:
    """Whether every value of the second float type is one of the first."""
    return wide == narrow or wide.itemsize > narrow.itemsize


def seed_of(name: str, before: np.ndarray | None) -> Seed:
    """The seed depends on the tensor's values before training too. Otherwise a model that is
    trained and saved again and again would round the same weights up every time.
    """
    sample = b"" if before is None else before.flat[:: max(before.size // 256, 1)].tobytes()
    return zlib.crc32(name.encode()), zlib.crc32(sample)


def round_stochastically(values: np.ndarray, dtype: np.dtype, seed: Seed) -> np.ndarray:
    """The same seed gives the same result on any machine."""
    if holds_all(dtype, values.dtype):
        return values.astype(dtype, copy=False)
    flat, rounded = values.ravel(), np.empty(values.size, dtype)
    random = np.random.PCG64(seed)  # NumPy promises that its raw stream never changes.
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        noise = random.random_raw(-(-piece.size // 4)).view(np.uint16)[: piece.size]
        if piece.dtype == np.float32 and dtype == jnp.bfloat16 and not np.isnan(piece).any():
            # A bfloat16 is the upper half of a float32, so the noise carries into it or does not.
            bits = piece.view(np.uint32) + noise
            rounded.view(np.uint16)[start : start + _PIECE] = bits >> 16
        else:
            rounded[start : start + _PIECE] = _to_a_neighbour(piece, dtype, noise)
    return rounded.reshape(values.shape)


def _to_a_neighbour(values: np.ndarray, dtype: np.dtype, noise: np.ndarray) -> np.ndarray:
    info = jnp.finfo(dtype)
    values = values.astype(np.float64)
    exponent = np.maximum(np.frexp(values)[1] - 1, info.minexp)
    step = np.ldexp(1.0, exponent - info.nmant)
    with np.errstate(over="ignore", invalid="ignore"):
        size = np.floor(np.abs(values) / step + (noise + 0.5) / 2**16) * step
        return np.copysign(size, values).astype(dtype)


def narrow_changes(
    values: np.ndarray, is_unchanged: np.ndarray, original: np.ndarray, dtype: np.dtype, seed: Seed
) -> np.ndarray:
    """Unchanged weights come from the original, which may be more precise than the model was."""
    with np.errstate(over="ignore"):
        original = original.astype(dtype)
    if is_unchanged.all():
        return original
    return np.where(is_unchanged, original, round_stochastically(values, dtype, seed))


def check_finite(tensor: np.ndarray, parameters: Sequence[str]) -> None:
    """A sink of -inf is allowed: it means that the head has none."""
    flat = tensor.ravel(order="K")
    if parameters[0].endswith("sinks"):
        flat = flat[flat != -np.inf]
    if not all(_is_finite(flat[start : start + _PIECE]) for start in range(0, flat.size, _PIECE)):
        raise ValueError(
            f"{' or '.join(parameters)} holds NaN or is infinite in {tensor.dtype}, so nothing "
            "was saved."
        )


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype == jnp.bfloat16:  # NumPy is several times faster on the bits.
        return int((values.view(np.uint16) & 0x7FFF).max()) < 0x7F80
    return bool(np.isfinite(values).all())
