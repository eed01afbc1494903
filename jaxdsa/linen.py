"""The layers of `jaxdsa.nnx` as Flax Linen modules. They take the configs found there."""

from jaxdsa._src.layers.linen import (
    CompressedSparseAttention,
    DeepSeekSparseAttention,
    GatedDeltaNet,
    GroupedQueryAttention,
    KimiDeltaAttention,
    MultiHeadLatentAttention,
)

__all__ = [
    "CompressedSparseAttention",
    "DeepSeekSparseAttention",
    "GatedDeltaNet",
    "GroupedQueryAttention",
    "KimiDeltaAttention",
    "MultiHeadLatentAttention",
]
