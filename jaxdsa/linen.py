"""The layers of `jaxdsa.nnx` as Flax Linen modules. They take the configs found there."""

from jaxdsa._src.layers.linen import (
    CompressedSparseAttention,
    DeepSeekSparseAttention,
    GatedDeltaNet,
    KimiDeltaAttention,
)

__all__ = [
    "CompressedSparseAttention",
    "DeepSeekSparseAttention",
    "GatedDeltaNet",
    "KimiDeltaAttention",
]
