"""From a model's `config.json` to the config of one of its layers."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from jaxdsa._src.layers.compressed_config import PUBLISHED_RATIOS, CompressedSparseAttentionConfig
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig, owns_indexer
from jaxdsa._src.sequence.checks import check_choice, check_integer
from jaxdsa._src.sequence.rope import Yarn

Config = DeepSeekSparseAttentionConfig | CompressedSparseAttentionConfig

_INDEXER_PAIRS_NEIGHBOURS = {"deepseek_v32": False, "glm_moe_dsa": True}


def layer_config(model: dict[str, Any], layer: int) -> Config:
    """Refuses settings that the layer would not reproduce. A missing field raises `KeyError`."""
    check_choice("model_type", model.get("model_type"), [*_INDEXER_PAIRS_NEIGHBOURS, "deepseek_v4"])
    if layer >= model["num_hidden_layers"]:
        raise ValueError(f"The model has {model['num_hidden_layers']} layers, so no layer {layer}.")
    for name in "attention_bias", "attention_dropout":
        if model.get(name):
            raise ValueError(f"{name} = {model[name]} is not supported.")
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


def _compressed_config(model: dict[str, Any], layer: int, rope: dict[str, Any]) -> Config:
    if model.get("layer_types"):
        kind = _entry("layer_types", model["layer_types"], layer, PUBLISHED_RATIOS)
        ratio = (model.get("compress_rates") or {}).get(kind)
    else:
        kinds = {ratio: kind for kind, ratio in PUBLISHED_RATIOS.items()}
        kind, ratio = kinds[_entry("compress_ratios", model["compress_ratios"], layer, kinds)], None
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


def _sizes(config: Any, model: dict[str, Any]) -> dict[str, Any]:
    return {
        field.name: model[field.name] for field in dataclasses.fields(config) if field.type is int
    }


def _entry(name: str, per_layer: Sequence[Any], layer: int, choices: Collection[Any]) -> Any:
    if layer >= len(per_layer):
        raise ValueError(f"{name} has {len(per_layer)} entries, so none for layer {layer}.")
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
    if pattern := model.get("indexer_types") or model.get("index_topk_pattern"):
        choices = "full", "F", "shared", "S"
        return _entry("the indexer pattern", pattern, layer, choices) in choices[:2]
    frequency = check_integer("index_topk_freq", model.get("index_topk_freq") or 1)
    return owns_indexer(layer, frequency=frequency, offset=model.get("index_skip_topk_offset", 2))
