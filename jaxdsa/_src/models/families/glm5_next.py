"""GLM-5.3-Flash: KDA with a bounded gate, pooled sparse attention, and hyper-connections."""

import dataclasses
from collections.abc import Iterable

from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.layers.attention.dense_config import MultiHeadLatentAttentionConfig
from jaxdsa._src.layers.feed_forward.config import ExpertsConfig, MlpConfig
from jaxdsa._src.layers.indexer.config import LatentIndexerConfig
from jaxdsa._src.layers.kinds import Config
from jaxdsa._src.models.families import deepseek_v3, deepseek_v4, deepseek_v32, kimi_linear
from jaxdsa._src.models.family import Family
from jaxdsa._src.models.fields import Fields, is_linear
from jaxdsa._src.models.tensors import Stored, renamed

_POOLING = {
    "pool_gate.weight": "index_kpool_compress_gate",
    "pool_bias": "index_kpool_compress_ape",
}


def _attention(fields: Fields, layer: int) -> Config:
    if is_linear(fields, layer):
        nested = fields.get("linear_attn_config") or {}
        bound = nested.get("gate_lower_bound", fields.get("linear_lower_bound", -5.0))
        if bound is None and nested and nested.get("safe_gate", True):
            bound = -5.0
        return kimi_linear.delta(fields, bound)
    fields = {"qk_rope_head_dim": 0} | fields
    check_choice("qk_rope_head_dim", fields["qk_rope_head_dim"], [0])
    indexer = LatentIndexerConfig(
        **deepseek_v32.indexer_sizes(fields),
        block_size=fields["index_kpool"],
        pools=True,
        tail=fields.get("index_kpool_always_select_tail", True),
        rotary=None,
        norm_eps=1e-6,
        is_shared=not deepseek_v32.has_indexer(fields, layer),
    )
    return MultiHeadLatentAttentionConfig(
        **deepseek_v3.latent_sizes(fields),
        rope_theta=None,
        latent_norm_eps=fields["rms_norm_eps"],
        indexer=indexer,
    )


def _mlp_or_experts(fields: Fields, layer: int) -> MlpConfig | ExpertsConfig:
    # transformers takes three dense layers unless it is given their types.
    mlp = deepseek_v3.mlp_or_experts(fields | {"first_k_dense_replace": 3}, layer)
    return mlp.clipped(swiglu_limit=fields["swiglu_limit"])


def _tensors(config: Config, parameters: Iterable[str]) -> list[Stored]:
    return renamed(parameters, _POOLING)


FAMILIES = dict.fromkeys(
    ["glm5_next", "glm5_next_text"],
    Family(
        attention=_attention,
        mlp=_mlp_or_experts,
        streams=lambda fields: dataclasses.replace(deepseek_v4.streams(fields), ends_in_mean=True),
        attention_tensors=_tensors,
        own_name=lambda name: name.replace("attn_hc.", "hc_attn_").replace("ffn_hc.", "hc_ffn_"),
        module_name=kimi_linear.module_name,
        mtp_depth=lambda _: 0,
    ),
)
