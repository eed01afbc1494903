"""From a model's `config.json` to the config of one of its layers."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from jaxdsa._src.base.checks import check_choice, check_integer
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
from jaxdsa._src.sequence.rope import Yarn

_INDEXER_PAIRS_NEIGHBOURS = {"deepseek_v32": False, "glm_moe_dsa": True}
_GDN_MODELS = "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"
_KDA_MODELS = "kimi_linear", "glm5_next_text"
_MODELS = *_INDEXER_PAIRS_NEIGHBOURS, "deepseek_v4", *_GDN_MODELS, *_KDA_MODELS


def text_config(whole: dict[str, Any]) -> dict[str, Any]:
    """A model that also reads images nests its language model's settings."""
    model = whole
    if nested := whole.get("text_config"):
        model = {"model_type": f"{whole.get('model_type')}_text"} | nested
    check_choice("model_type", model.get("model_type"), _MODELS)
    return model


def layer_config(model: dict[str, Any], layer: int) -> Config:
    """Refuses settings that the layer would not reproduce. A missing field raises `KeyError`."""
    count = model.get("num_hidden_layers", layer + 1) + (model.get("num_nextn_predict_layers") or 0)
    if layer >= count:
        raise ValueError(f"The model has {count} layers, so no layer {layer}.")
    if model["model_type"] in (*_GDN_MODELS, *_KDA_MODELS):
        return _delta_config(model, layer)
    _refuse(model, "attention_bias", "attention_dropout")
    if not model.get("rope_interleave", True):
        raise ValueError("rope_interleave = false is not supported.")
    # Published files have `rope_theta` and `rope_scaling`; transformers saves `rope_parameters`.
    rope = model.get("rope_parameters") or model.get("rope_scaling") or {}
    if model["model_type"] == "deepseek_v4":
        return _compressed_config(model, layer, rope)
    return DeepSeekSparseAttentionConfig(
        **_sizes(DeepSeekSparseAttentionConfig, model),
        rope_theta=rope.get("rope_theta") or model["rope_theta"],
        yarn=_yarn(rope),
        index_rope_interleaved=model.get(
            "indexer_rope_interleave", _INDEXER_PAIRS_NEIGHBOURS[model["model_type"]]
        ),
        has_indexer=_has_indexer(model, layer),
    )


def mtp_number(model: dict[str, Any], layer: int) -> int | None:
    """The layers that predict further tokens follow the model's own, and also count from 0."""
    number = layer - model.get("num_hidden_layers", layer + 1)
    return number if number >= 0 else None


def _delta_config(model: dict[str, Any], layer: int) -> Config:
    nested = model.get("linear_attn_config") or {}
    if model.get("layer_types"):
        linear = _entry("layer_types", model["layer_types"], layer) == "linear_attention"
    elif "kda_layers" in nested and model["model_type"] == "kimi_linear":
        linear = layer + 1 in nested["kda_layers"]
    else:
        linear = (layer + 1) % model.get("full_attention_interval", 4) != 0
    if not linear:
        raise ValueError(f"Layer {layer} is not linear attention, and only those layers are read.")
    _refuse(model | nested, "allow_neg_eigval", "linear_allow_neg_eigval", "conv_bias")
    check_choice("hidden_act", model.get("hidden_act", "silu"), ["silu", "swish"])
    if model["model_type"] in _GDN_MODELS:
        check_choice("output_gate_type", model.get("output_gate_type"), [None, "silu", "swish"])
        sizes = _sizes(GatedDeltaNetConfig, model)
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
        kind = _entry("layer_types", model["layer_types"], layer, PUBLISHED_RATIOS)
    else:
        kinds = {ratio: kind for kind, ratio in PUBLISHED_RATIOS.items()}
        kind = kinds[_entry("compress_ratios", model["compress_ratios"], layer, kinds)]
    older = {SPARSE: model.get("compress_rate_csa"), HEAVY: model.get("compress_rate_hca")}
    ratio = older.get(kind) or (model.get("compress_rates") or {}).get(kind)
    if share := model.get("partial_rotary_factor"):
        model = model | {"qk_rope_head_dim": int(model["head_dim"] * share)}
    main, compress = rope.get("main", {}), rope.get("compress", rope | {"rope_theta": None})
    check_choice("The window layers' rope_type", main.get("rope_type", "default"), ["default"])
    return CompressedSparseAttentionConfig(
        **_sizes(CompressedSparseAttentionConfig, model),
        layer_type=kind,
        compress_ratio=None if ratio == PUBLISHED_RATIOS[kind] else ratio,
        rope_theta=main.get("rope_theta") or model["rope_theta"],
        compress_rope_theta=compress.get("rope_theta") or model["compress_rope_theta"],
        yarn=_yarn({"attention_factor": 1} | compress | {"mscale_all_dim": 0}),
        rms_norm_eps=model["rms_norm_eps"],
    )


def _refuse(model: dict[str, Any], *switches: str) -> None:
    for name in switches:
        if model.get(name):
            raise ValueError(f"{name} = {model[name]} is not supported.")


def _sizes(config: Any, model: dict[str, Any]) -> dict[str, Any]:
    return {
        field.name: model[field.name] for field in dataclasses.fields(config) if field.type is int
    }


def _entry(name: str, per_layer: Sequence[Any], layer: int, choices: Collection[Any] = ()) -> Any:
    if layer >= len(per_layer):
        raise ValueError(f"{name} has {len(per_layer)} entries, so none for layer {layer}.")
    if choices:
        check_choice(f"An entry of {name}", per_layer[layer], choices)
    return per_layer[layer]


def _yarn(rope: dict[str, Any]) -> Yarn | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    check_choice("rope_type", kind, ("default", "yarn"))
    if kind == "default":
        return None
    mscale, amplitude = rope.get("mscale_all_dim") or 0.0, rope.get("attention_factor")
    if amplitude != 1 and not (amplitude is None and mscale and rope.get("mscale") == mscale):
        raise ValueError(
            "YaRN must leave the length of rotated vectors alone: mscale must equal "
            f"mscale_all_dim, or attention_factor be 1. Got {rope}."
        )
    if not rope.get("truncate", True):
        raise ValueError("YaRN with truncate = false is not supported.")
    return Yarn(
        factor=rope["factor"],
        original_length=rope["original_max_position_embeddings"],
        mscale_all_dim=mscale,
        **{name: rope[name] for name in ("beta_fast", "beta_slow") if rope.get(name)},
    )


def _has_indexer(model: dict[str, Any], layer: int) -> bool:
    pattern = model.get("indexer_types") or model.get("index_topk_pattern") or ()
    if mtp_number(model, layer) is not None and layer >= len(pattern):
        return True
    if pattern:
        choices = "full", "F", "shared", "S"
        return _entry("the indexer pattern", pattern, layer, choices) in choices[:2]
    frequency = check_integer("index_topk_freq", model.get("index_topk_freq") or 1)
    return owns_indexer(layer, frequency=frequency, offset=model.get("index_skip_topk_offset", 2))
