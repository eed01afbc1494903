"""Indexers for a model that was published without them. `config.json` records them in one field."""

import dataclasses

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
    if not isinstance(layer, GroupedQueryAttentionConfig | MultiHeadLatentAttentionConfig):
        return layer
    if FIELD not in fields or layer.indexer or getattr(layer, "sliding_window", None):
        return layer
    sizes = {field.name: fields[FIELD][field.name] for field in dataclasses.fields(IndexerConfig)}
    return dataclasses.replace(layer, indexer=IndexerConfig(**sizes))
