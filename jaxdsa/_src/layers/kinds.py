"""Which layer a config describes."""

from typing import get_args

from jaxdsa._src.layers.attention.compressed import CompressedSparseAttention
from jaxdsa._src.layers.attention.compressed_config import CompressedSparseAttentionConfig
from jaxdsa._src.layers.attention.dense_config import (
    GroupedQueryAttentionConfig,
    MultiHeadLatentAttentionConfig,
)
from jaxdsa._src.layers.attention.grouped import GroupedQueryAttention
from jaxdsa._src.layers.attention.latent import MultiHeadLatentAttention
from jaxdsa._src.layers.attention.sparse import DeepSeekSparseAttention
from jaxdsa._src.layers.attention.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.layers.delta.config import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from jaxdsa._src.layers.delta.layers import GatedDeltaNet, KimiDeltaAttention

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


def new_layer(config: Config, **options: object) -> AnyLayer:
    kind = next(kind for kind in get_args(AnyLayer) if isinstance(config, kind.CONFIG))
    return kind(config, **options)
