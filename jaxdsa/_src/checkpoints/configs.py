"""From a model's `config.json` to the config of one of its layers."""

from typing import Any

from jaxdsa._src.base.checks import check_choice, check_integer
from jaxdsa._src.checkpoints.dense_configs import (
    GROUPED_MODELS,
    LATENT_MODELS,
    grouped_config,
    latent_config,
)
from jaxdsa._src.checkpoints.fields import entry_of, refuse, rope_of, sizes_of, yarn_of
from jaxdsa._src.layers.compressed_config import (
    HEAVY,
    PUBLISHED_RATIOS,
    SPARSE,
    WINDOW,
    CompressedSparseAttentionConfig,
)
from jaxdsa._src.layers.delta_config import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from jaxdsa._src.layers.kinds import Config
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig, owns_indexer

_INDEXER_PAIRS_NEIGHBOURS = {"deepseek_v32": False, "glm_moe_dsa": True}
_GDN_MODELS = "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"
_KDA_MODELS = "kimi_linear", "glm5_next_text"
_MODELS = sorted(
    {*_INDEXER_PAIRS_NEIGHBOURS, "deepseek_v4", *_KDA_MODELS, *GROUPED_MODELS, *LATENT_MODELS}
)


def text_config(whole: dict[str, Any]) -> dict[str, Any]:
    """A model that also reads images nests its language model's settings."""
    model = whole
    if nested := whole.get("text_config"):
        model = {"model_type": f"{whole.get('model_type')}_text"} | nested
    check_choice("model_type", model.get("model_type"), _MODELS)
    return model


def layer_config(model: dict[str, Any], layer: int) -> Config:
    """Refuses settings that the layer would not reproduce. A missing field raises `KeyError`."""
    further = model.get("num_nextn_predict_layers") or model.get("mtp_num_hidden_layers") or 0
    count = model.get("num_hidden_layers", layer + 1) + further
    if layer >= count:
        raise ValueError(f"The model has {count} layers, so no layer {layer}.")
    if model["model_type"] in (*_GDN_MODELS, *_KDA_MODELS) and _is_linear(model, layer):
        return _delta_config(model)
    if model["model_type"] == "glm5_next_text":
        raise ValueError(f"Layer {layer} is not linear attention, and only those layers are read.")
    refuse(model, "attention_bias", "attention_dropout")
    if not model.get("rope_interleave", True):
        raise ValueError("rope_interleave = false is not supported.")
    if model["model_type"] in GROUPED_MODELS:
        return grouped_config(model, layer)
    if model["model_type"] in LATENT_MODELS:
        return latent_config(model)
    rope = rope_of(model)
    if model["model_type"] == "deepseek_v4":
        return _compressed_config(model, layer, rope)
    return DeepSeekSparseAttentionConfig(
        **sizes_of(DeepSeekSparseAttentionConfig, model),
        rope_theta=rope.get("rope_theta") or model["rope_theta"],
        yarn=yarn_of(rope),
        index_rope_interleaved=model.get(
            "indexer_rope_interleave", _INDEXER_PAIRS_NEIGHBOURS[model["model_type"]]
        ),
        has_indexer=_has_indexer(model, layer),
    )


def mtp_number(model: dict[str, Any], layer: int) -> int | None:
    """The layers that predict further tokens follow the model's own, and also count from 0."""
    number = layer - model.get("num_hidden_layers", layer + 1)
    return number if number >= 0 else None


def _is_linear(model: dict[str, Any], layer: int) -> bool:
    nested = model.get("linear_attn_config") or {}
    if mtp_number(model, layer) is not None:
        return False
    if model.get("layer_types"):
        return entry_of("layer_types", model["layer_types"], layer) == "linear_attention"
    if "kda_layers" in nested and model["model_type"] == "kimi_linear":
        return layer + 1 in nested["kda_layers"]
    return (layer + 1) % model.get("full_attention_interval", 4) != 0


def _delta_config(model: dict[str, Any]) -> Config:
    nested = model.get("linear_attn_config") or {}
    refuse(model | nested, "allow_neg_eigval", "linear_allow_neg_eigval", "conv_bias")
    check_choice("hidden_act", model.get("hidden_act", "silu"), ["silu", "swish"])
    if model["model_type"] in _GDN_MODELS:
        check_choice("output_gate_type", model.get("output_gate_type"), [None, "silu", "swish"])
        sizes = sizes_of(GatedDeltaNetConfig, model)
        return GatedDeltaNetConfig(**sizes, rms_norm_eps=model["rms_norm_eps"])

    # Published files nest these fields; transformers saves them flat.
    bound = nested.get("gate_lower_bound")
    if model["model_type"] == "glm5_next_text":
        bound = nested.get("gate_lower_bound", model.get("linear_lower_bound", -5.0))
        if bound is None and nested and nested.get("safe_gate", True):
            bound = -5.0
    return KimiDeltaAttentionConfig(
        hidden_size=model["hidden_size"],
        num_heads=nested.get("num_heads") or model["linear_num_heads"],
        head_dim=nested.get("head_dim") or model["linear_head_dim"],
        short_conv_kernel_size=nested.get("short_conv_kernel_size")
        or model["linear_conv_kernel_dim"],
        gate_lower_bound=bound,
        rms_norm_eps=model["rms_norm_eps"],
    )


def _compressed_config(model: dict[str, Any], layer: int, rope: dict[str, Any]) -> Config:
    listed = model.get("layer_types") or model.get("compress_ratios") or ()
    if mtp_number(model, layer) is not None and layer >= len(listed):
        kind = WINDOW  # transformers saves no entry for these.
    elif model.get("layer_types"):
        kind = entry_of("layer_types", model["layer_types"], layer, PUBLISHED_RATIOS)
    else:
        kinds = {ratio: kind for kind, ratio in PUBLISHED_RATIOS.items()}
        kind = kinds[entry_of("compress_ratios", model["compress_ratios"], layer, kinds)]
    older = {SPARSE: model.get("compress_rate_csa"), HEAVY: model.get("compress_rate_hca")}
    ratio = older.get(kind) or (model.get("compress_rates") or {}).get(kind)
    if share := model.get("partial_rotary_factor"):
        model = model | {"qk_rope_head_dim": int(model["head_dim"] * share)}
    main, compress = rope.get("main", {}), rope.get("compress", rope | {"rope_theta": None})
    check_choice("The window layers' rope_type", main.get("rope_type", "default"), ["default"])
    return CompressedSparseAttentionConfig(
        **sizes_of(CompressedSparseAttentionConfig, model),
        layer_type=kind,
        compress_ratio=None if ratio == PUBLISHED_RATIOS[kind] else ratio,
        rope_theta=main.get("rope_theta") or model["rope_theta"],
        compress_rope_theta=compress.get("rope_theta") or model["compress_rope_theta"],
        yarn=yarn_of({"attention_factor": 1} | compress | {"mscale_all_dim": 0}),
        rms_norm_eps=model["rms_norm_eps"],
    )


def _has_indexer(model: dict[str, Any], layer: int) -> bool:
    pattern = model.get("indexer_types") or model.get("index_topk_pattern") or ()
    if mtp_number(model, layer) is not None and layer >= len(pattern):
        return True
    if pattern:
        choices = "full", "F", "shared", "S"
        return entry_of("the indexer pattern", pattern, layer, choices) in choices[:2]
    frequency = check_integer("index_topk_freq", model.get("index_topk_freq") or 1)
    return owns_indexer(layer, frequency=frequency, offset=model.get("index_skip_topk_offset", 2))
