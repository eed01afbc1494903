"""From a model's `config.json` to the config of one of its dense attention layers."""

import math
from typing import Any

from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.checkpoints.fields import entry_of, rope_of, rope_type, sizes_of, yarn_of
from jaxdsa._src.layers.dense_config import (
    GroupedQueryAttentionConfig,
    MultiHeadLatentAttentionConfig,
)
from jaxdsa._src.sequence.rope import Llama3Scaling

_GATED = {"qk_norm": "zero_centered", "attn_output_gate": True, "head_dim": 256}
# What each family's code fixes, and its width for a file that gives none.
GROUPED_MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {"qk_norm": "plain", "head_dim": 128},
    "qwen3_moe": {"qk_norm": "plain"},
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _GATED),
}
LATENT_MODELS = "deepseek_v3", "kimi_linear"


def grouped_config(model: dict[str, Any], layer: int) -> GroupedQueryAttentionConfig:
    family, rope = GROUPED_MODELS[model["model_type"]], rope_of(model)
    heads, gated = model["num_attention_heads"], "attn_output_gate" in family
    rotated = rope.get("partial_rotary_factor") or model.get("partial_rotary_factor")
    if not gated and rotated not in (None, 1):
        raise ValueError(f"partial_rotary_factor = {rotated} is not supported in this family.")
    check_choice("attn_output_gate", model.get("attn_output_gate", gated), [gated])
    fields = {
        "hidden_size": model["hidden_size"],
        "num_attention_heads": heads,
        "num_key_value_heads": model.get("num_key_value_heads") or heads,
        "head_dim": model.get("head_dim") or family.get("head_dim", model["hidden_size"] // heads),
        "rope_theta": rope.get("rope_theta") or model.get("rope_theta", 10_000.0),
        "partial_rotary_factor": rotated or (0.25 if gated else 1.0),
        "sliding_window": _window(model, layer),
    }
    if "qk_norm" in family:
        fields["rms_norm_eps"] = model["rms_norm_eps"]
    return GroupedQueryAttentionConfig(**family | fields | _stretch(model, rope))


def latent_config(model: dict[str, Any]) -> MultiHeadLatentAttentionConfig:
    sizes = sizes_of(MultiHeadLatentAttentionConfig, model)
    sizes["q_lora_rank"] = model["q_lora_rank"]
    if model["model_type"] == "kimi_linear":
        check_choice("mla_use_nope", model.get("mla_use_nope", True), [True])
        return MultiHeadLatentAttentionConfig(**sizes, rope_theta=None)
    rope = rope_of(model)
    theta = rope.get("rope_theta") or model["rope_theta"]
    return MultiHeadLatentAttentionConfig(**sizes, rope_theta=theta, yarn=yarn_of(rope))


def _window(model: dict[str, Any], layer: int) -> int | None:
    slides = model["model_type"] in ("qwen3", "qwen3_moe") and model.get("use_sliding_window")
    if slides and model["model_type"] == "qwen3":
        slides = layer >= model.get("max_window_layers", 28)
        if kinds := model.get("layer_types"):
            choices = "full_attention", "sliding_attention"
            slides = entry_of("layer_types", kinds, layer, choices) == choices[1]
    return model.get("sliding_window", 4096) if slides else None


def _stretch(model: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    check_choice("rope_type", kind := rope_type(rope), ("default", "yarn", "llama3"))
    if kind == "default":
        return {}
    length = "original_max_position_embeddings"
    rope = rope | {length: rope.get(length) or model["max_position_embeddings"]}
    if kind == "llama3":
        factors = {name: rope[name] for name in ("factor", "low_freq_factor", "high_freq_factor")}
        return {"rope_scaling": Llama3Scaling(original_length=rope[length], **factors)}

    def growth(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(rope["factor"], 1))

    amplitude = growth(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = growth(rope["mscale"]) / growth(rope["mscale_all_dim"])
    return {
        "rope_scaling": yarn_of(rope | {"attention_factor": 1, "mscale_all_dim": 0}),
        "rope_amplitude": rope.get("attention_factor") or amplitude,
    }
