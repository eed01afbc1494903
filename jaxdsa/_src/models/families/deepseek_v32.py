"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention."""

import functools
from typing import Any

from jaxdsa._src.base.checks import check_integer
from jaxdsa._src.layers.attention.sparse_config import DeepSeekSparseAttentionConfig, owns_indexer
from jaxdsa._src.layers.kinds import Config
from jaxdsa._src.models.families import deepseek_v3
from jaxdsa._src.models.family import Family
from jaxdsa._src.models.fields import (
    Fields,
    check_softmax_switches,
    entry_of,
    mtp_number,
    sizes_of,
)
from jaxdsa._src.models.rope_fields import with_latent_rope


def _attention(fields: Fields, layer: int, *, pairs_neighbours: bool) -> Config:
    check_softmax_switches(fields)
    return DeepSeekSparseAttentionConfig(
        **sizes_of(DeepSeekSparseAttentionConfig, fields),
        **deepseek_v3.rotation(fields),
        index_rope_interleaved=fields.get("indexer_rope_interleave", pairs_neighbours),
        has_indexer=has_indexer(fields, layer),
    )


def indexer_sizes(fields: Fields) -> dict[str, Any]:
    names = {"topk": "index_topk", "num_heads": "index_n_heads", "head_dim": "index_head_dim"}
    return {ours: fields[theirs] for ours, theirs in names.items()}


def has_indexer(fields: Fields, layer: int) -> bool:
    pattern = fields.get("indexer_types") or fields.get("index_topk_pattern") or ()
    if mtp_number(fields, layer) is not None and layer >= len(pattern):
        return True
    if pattern:
        choices = "full", "F", "shared", "S"
        return entry_of("the indexer pattern", pattern, layer, choices) in choices[:2]
    frequency = check_integer("index_topk_freq", fields.get("index_topk_freq") or 1)
    return owns_indexer(layer, frequency=frequency, offset=fields.get("index_skip_topk_offset", 2))


FAMILIES = {
    name: Family(
        attention=functools.partial(_attention, pairs_neighbours=pairs_neighbours),
        mlp=deepseek_v3.mlp_or_experts,
        with_rope=with_latent_rope,
    )
    for name, pairs_neighbours in (("deepseek_v32", False), ("glm_moe_dsa", True))
}
