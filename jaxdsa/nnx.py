"""Flax NNX layers."""

from jaxdsa._src.layers.checkpoints import load_layer
from jaxdsa._src.layers.sparse_attention import AttentionAux, DeepSeekSparseAttention
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.sequence.rope import Yarn

__all__ = [
    "AttentionAux",
    "DeepSeekSparseAttention",
    "DeepSeekSparseAttentionConfig",
    "Yarn",
    "load_layer",
]
