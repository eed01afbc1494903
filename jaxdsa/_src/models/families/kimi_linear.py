"""Kimi Linear: KDA, and latent attention without rotation in every fourth layer."""

from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.layers.attention.dense_config import (
    MultiHeadLatentAttentionConfig,
)
from jaxdsa._src.layers.delta.config import KimiDeltaAttentionConfig
from jaxdsa._src.layers.feed_forward.config import ExpertsConfig, MlpConfig
from jaxdsa._src.layers.kinds import Config
from jaxdsa._src.models.families import deepseek_v3
from jaxdsa._src.models.family import Family
from jaxdsa._src.models.fields import (
    Fields,
    check_delta_switches,
    is_linear,
)

# DeepSeek-V3's names for its fields, and for its experts' projections.
_FIELDS = {
    "num_experts": "n_routed_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "num_expert_group": "n_group",
    "moe_renormalize": "norm_topk_prob",
    "moe_router_activation_func": "scoring_func",
}
_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def delta(fields: Fields, bound: float | None) -> Config:
    """Published files nest these fields; transformers saves them flat."""
    nested = fields.get("linear_attn_config") or {}
    check_delta_switches(fields | nested)
    return KimiDeltaAttentionConfig(
        hidden_size=fields["hidden_size"],
        num_heads=nested.get("num_heads") or fields["linear_num_heads"],
        head_dim=nested.get("head_dim") or fields["linear_head_dim"],
        short_conv_kernel_size=nested.get("short_conv_kernel_size")
        or fields["linear_conv_kernel_dim"],
        gate_lower_bound=bound,
        rms_norm_eps=fields["rms_norm_eps"],
    )


def _attention(fields: Fields, layer: int) -> Config:
    nested = fields.get("linear_attn_config") or {}
    if "kda_layers" in nested and not fields.get("layer_types"):
        is_kda = layer + 1 in nested["kda_layers"]  # That list counts from 1.
    else:
        is_kda = is_linear(fields, layer)
    if is_kda:
        return delta(fields, nested.get("gate_lower_bound"))
    check_choice("mla_use_nope", fields.get("mla_use_nope", True), [True])
    return MultiHeadLatentAttentionConfig(**deepseek_v3.latent_sizes(fields), rope_theta=None)


def _mlp_or_experts(fields: Fields, layer: int) -> MlpConfig | ExpertsConfig:
    renamed = {ours: fields[theirs] for theirs, ours in _FIELDS.items() if theirs in fields}
    return deepseek_v3.mlp_or_experts({"first_k_dense_replace": 1} | fields | renamed, layer)


def _own_name(name: str) -> str:
    parts = name.replace(".mlp.", ".block_sparse_moe.").split(".")
    return ".".join(_PROJECTIONS.get(x, x) if "experts" in parts else x for x in parts)


def module_name(name: str) -> str:
    return name.replace(".self_attn.f_", ".self_attn.forget_gate.f_")


FAMILIES = {
    "kimi_linear": Family(
        attention=_attention, mlp=_mlp_or_experts, own_name=_own_name, module_name=module_name
    ),
}
