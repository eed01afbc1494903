"""From a model's `config.json` to the config of one of its layers."""

import dataclasses
from typing import Any

from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig, owns_indexer
from jaxdsa._src.sequence.checks import check_choice, check_integer
from jaxdsa._src.sequence.rope import Yarn

_INDEXER_PAIRS_NEIGHBOURS = {"deepseek_v32": False, "glm_moe_dsa": True}


def layer_config(model: dict[str, Any], layer: int) -> DeepSeekSparseAttentionConfig:
    """Refuses settings that the layer would not reproduce. A missing field raises `KeyError`."""
    check_choice("model_type", model.get("model_type"), _INDEXER_PAIRS_NEIGHBOURS)
    if layer >= model["num_hidden_layers"]:
        raise ValueError(f"The model has {model['num_hidden_layers']} layers, so no layer {layer}.")
    for name in "attention_bias", "attention_dropout":
        if model.get(name):
            raise ValueError(f"{name} = {model[name]} is not supported.")
    if not model.get("rope_interleave", True):
        raise ValueError("rope_interleave = false is not supported.")
    fields = dataclasses.fields(DeepSeekSparseAttentionConfig)
    # Published files have `rope_theta` and `rope_scaling`; transformers saves `rope_parameters`.
    rope = model.get("rope_parameters") or model.get("rope_scaling") or {}
    return DeepSeekSparseAttentionConfig(
        **{field.name: model[field.name] for field in fields if field.type is int},
        rope_theta=rope.get("rope_theta") or model["rope_theta"],
        yarn=_yarn(rope),
        index_rope_interleaved=model.get(
            "indexer_rope_interleave", _INDEXER_PAIRS_NEIGHBOURS[model["model_type"]]
        ),
        has_indexer=_has_indexer(model, layer),
    )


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
        if layer >= len(pattern):
            raise ValueError(f"The indexer pattern has {len(pattern)} entries, none for {layer}.")
        check_choice("An indexer type", pattern[layer], ("full", "shared", "F", "S"))
        return pattern[layer] in ("full", "F")
    frequency = check_integer("index_topk_freq", model.get("index_topk_freq") or 1)
    return owns_indexer(layer, frequency=frequency, offset=model.get("index_skip_topk_offset", 2))
