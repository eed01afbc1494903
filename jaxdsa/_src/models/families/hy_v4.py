"""Hunyuan's `hy_v4`: DeepSeek's sparse attention with sinks and a gate, in unmixed streams."""

import dataclasses
import re
from collections.abc import Iterable

from jaxdsa._src.layers.attention.dense_config import MultiHeadLatentAttentionConfig
from jaxdsa._src.layers.common.streams import StreamsConfig
from jaxdsa._src.layers.feed_forward.config import ExpertsConfig, MlpConfig
from jaxdsa._src.layers.indexer.config import LatentIndexerConfig
from jaxdsa._src.layers.kinds import Config
from jaxdsa._src.models.families import deepseek_v3, deepseek_v32
from jaxdsa._src.models.family import Family
from jaxdsa._src.models.fields import Fields
from jaxdsa._src.models.rope_fields import with_latent_rope
from jaxdsa._src.models.tensors import Stored, renamed
from jaxdsa._src.sequence.rope import Rotary

_CONNECTIONS = {"attn_hc.": "hc_attn_layer.hc_", "ffn_hc.": "hc_mlp_layer.hc_"}
_CONNECTIONS |= {"hc_head.hc_": "hc_head.hc_head_"}


def _attention(fields: Fields, layer: int) -> Config:
    rotation = deepseek_v3.rotation(fields)
    width, theta, yarn = fields["qk_rope_head_dim"], rotation["rope_theta"], rotation["yarn"]
    usual = {"index_topk_pattern": None, "index_topk_freq": 4, "index_skip_topk_offset": 2}
    indexer = LatentIndexerConfig(
        **deepseek_v32.indexer_sizes(fields),
        block_size=1,
        rotary=Rotary(width, theta, yarn, interleaved=True, on_last=True),
        norm_eps=fields["rms_norm_eps"],
        is_shared=not deepseek_v32.has_indexer(fields | usual, layer),
    )
    return MultiHeadLatentAttentionConfig(
        **deepseek_v3.latent_sizes(fields),
        **rotation,
        attn_output_gate=True,
        attention_sinks=True,
        indexer=indexer,
    )


def _mlp_or_experts(fields: Fields, layer: int) -> MlpConfig | ExpertsConfig:
    mlp = deepseek_v3.mlp_or_experts(fields | {"first_k_dense_replace": 1}, layer)
    if isinstance(mlp, MlpConfig):
        return mlp
    return dataclasses.replace(mlp, clips_shared=False).clipped(swiglu_limit=fields["swiglu_limit"])


def _streams(fields: Fields) -> StreamsConfig:
    names = "hidden_size", "hc_mult", "hc_eps", "rms_norm_eps", "hc_magnitude"
    return StreamsConfig(hc_sinkhorn_iters=None, **{name: fields[name] for name in names})


def _tensors(config: Config, parameters: Iterable[str]) -> list[Stored]:
    return renamed(parameters, {"sinks": "learnable_sink_param", "gate_proj": "linear_gate"}, True)


def _more_names(name: str) -> list[str]:
    """Published files have `hc_pre` after a connection's name, and transformers saves it before."""
    for ours, theirs in _CONNECTIONS.items():
        if ours in name:
            forms = theirs, theirs.replace(".", ".hc_pre."), f"hc_pre.{theirs}"
            return [name.replace(ours, form) for form in forms]
    return [re.sub(r"\.gate_proj\b", ".linear_gate", name)]


FAMILIES = {
    "hy_v4": Family(
        attention=_attention,
        mlp=_mlp_or_experts,
        streams=_streams,
        attention_tensors=_tensors,
        more_names=_more_names,
        joins=lambda name: ".experts." in name,
        mtp_depth=lambda _: 0,
        with_rope=with_latent_rope,
    )
}
