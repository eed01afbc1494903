"""Fields of `config.json` that several families share."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.sequence.rope import Yarn


def rope_of(model: dict[str, Any]) -> dict[str, Any]:
    """Published files have `rope_scaling`, and transformers saves `rope_parameters`."""
    return model.get("rope_parameters") or model.get("rope_scaling") or {}


def rope_type(rope: dict[str, Any]) -> str:
    return rope.get("rope_type", rope.get("type", "default"))


def refuse(model: dict[str, Any], *switches: str) -> None:
    for name in switches:
        if model.get(name):
            raise ValueError(f"{name} = {model[name]} is not supported.")


def sizes_of(config: Any, model: dict[str, Any]) -> dict[str, Any]:
    return {
        field.name: model[field.name] for field in dataclasses.fields(config) if field.type is int
    }


def entry_of(name: str, per_layer: Sequence[Any], layer: int, choices: Collection[Any] = ()) -> Any:
    if layer >= len(per_layer):
        raise ValueError(f"{name} has {len(per_layer)} entries, so none for layer {layer}.")
    if choices:
        check_choice(f"An entry of {name}", per_layer[layer], choices)
    return per_layer[layer]


def yarn_of(rope: dict[str, Any]) -> Yarn | None:
    kind = rope_type(rope)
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
