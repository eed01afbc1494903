"""Flax NNX layers."""

from jaxdsa._src.layers.attention_base import AttentionAux
from jaxdsa._src.layers.checkpoints import load_layer
from jaxdsa._src.layers.compressed_attention import CompressedSparseAttention
from jaxdsa._src.layers.compressed_config import CompressedSparseAttentionConfig
from jaxdsa._src.layers.sparse_attention import DeepSeekSparseAttention
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.sequence.rope import Yarn

__all__ = [
    "AttentionAux",
    "CompressedSparseAttention",
    "CompressedSparseAttentionConfig",
    "DeepSeekSparseAttention",
    "DeepSeekSparseAttentionConfig",
    "Yarn",
    "load_layer",
]
