"""Flax NNX layers and models."""

from jaxdsa._src.checkpoints.api import load_layer, save_layer
from jaxdsa._src.checkpoints.model_loading import load_model, new_model
from jaxdsa._src.checkpoints.model_saving import save_model
from jaxdsa._src.generation.api import Completion, generate
from jaxdsa._src.layers.attention_base import indexer_parameters
from jaxdsa._src.layers.base import AttentionAux
from jaxdsa._src.layers.compressed_attention import CompressedSparseAttention
from jaxdsa._src.layers.compressed_config import CompressedSparseAttentionConfig
from jaxdsa._src.layers.delta import GatedDeltaNet, KimiDeltaAttention
from jaxdsa._src.layers.delta_config import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from jaxdsa._src.layers.dense_attention import GroupedQueryAttention, MultiHeadLatentAttention
from jaxdsa._src.layers.dense_config import (
    GroupedQueryAttentionConfig,
    MultiHeadLatentAttentionConfig,
)
from jaxdsa._src.layers.indexer_config import IndexerConfig
from jaxdsa._src.layers.sparse_attention import DeepSeekSparseAttention
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.models.lora import add_lora
from jaxdsa._src.models.model import LanguageModel, ModelAux
from jaxdsa._src.sequence.rope import Llama3Scaling, Yarn

__all__ = [
    "AttentionAux",
    "Completion",
    "CompressedSparseAttention",
    "CompressedSparseAttentionConfig",
    "DeepSeekSparseAttention",
    "DeepSeekSparseAttentionConfig",
    "GatedDeltaNet",
    "GatedDeltaNetConfig",
    "GroupedQueryAttention",
    "GroupedQueryAttentionConfig",
    "IndexerConfig",
    "KimiDeltaAttention",
    "KimiDeltaAttentionConfig",
    "LanguageModel",
    "Llama3Scaling",
    "ModelAux",
    "MultiHeadLatentAttention",
    "MultiHeadLatentAttentionConfig",
    "Yarn",
    "add_lora",
    "generate",
    "indexer_parameters",
    "load_layer",
    "load_model",
    "new_model",
    "save_layer",
    "save_model",
]
