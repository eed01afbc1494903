"""Indexers for a model that was published without them. `config.json` records them in one field."""

import dataclasses
from typing import Any

from jaxdsa._src.layers.attention.dense_config import (
    GroupedQueryAttentionConfig,
    MultiHeadLatentAttentionConfig,
)
from jaxdsa._src.layers.indexer.config import IndexerConfig
from jaxdsa._src.layers.kinds import Config
from jaxdsa._src.models.fields import Fields

FIELD = "jaxdsa_indexer"


def with_added_indexer(layer: Config, fields: Fields) -> Config:
    """A window is sparse already, and stays as it is."""
    is_dense = isinstance(layer, GroupedQueryAttentionConfig | MultiHeadLatentAttentionConfig)
    config: Any = layer
    if FIELD not in fields or not is_dense or config.indexer or getattr(layer, "sliding_window", 0):
        return layer
    sizes = {field.name: fields[FIELD][field.name] for field in dataclasses.fields(IndexerConfig)}
    return dataclasses.replace(config, indexer=IndexerConfig(**sizes))
