"""Which layer a config describes."""

from typing import Any, get_args

from jaxdsa._src.layers.compressed_attention import CompressedSparseAttention
from jaxdsa._src.layers.compressed_config import CompressedSparseAttentionConfig
from jaxdsa._src.layers.delta import GatedDeltaNet, KimiDeltaAttention
from jaxdsa._src.layers.delta_config import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from jaxdsa._src.layers.dense_attention import GroupedQueryAttention, MultiHeadLatentAttention
from jaxdsa._src.layers.dense_config import (
    GroupedQueryAttentionConfig,
    MultiHeadLatentAttentionConfig,
)
from jaxdsa._src.layers.sparse_attention import DeepSeekSparseAttention
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig

Config = (
    DeepSeekSparseAttentionConfig
    | CompressedSparseAttentionConfig
    | GatedDeltaNetConfig
    | KimiDeltaAttentionConfig
    | GroupedQueryAttentionConfig
    | MultiHeadLatentAttentionConfig
)
AnyLayer = (
    DeepSeekSparseAttention
    | CompressedSparseAttention
    | GatedDeltaNet
    | KimiDeltaAttention
    | GroupedQueryAttention
    | MultiHeadLatentAttention
)


def new_layer(config: Config, **options: Any) -> AnyLayer:
    kind = next(kind for kind in get_args(AnyLayer) if isinstance(config, kind._CONFIG))
    return kind(config, **options)
