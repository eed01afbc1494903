"""Fields of `config.json` that several families share."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from jaxdsa._src.base.checks import check_choice
from jaxdsa._src.layers.feed_forward.config import MlpConfig
from jaxdsa._src.sequence.rope import Yarn

Fields = dict[str, Any]

_OF_A_STRETCH = (
    "type",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "low_freq_factor",
    "high_freq_factor",
)


def rope_of(fields: Fields) -> Fields:
    """Published files have `rope_scaling`, and transformers saves `rope_parameters`."""
    return fields.get("rope_parameters") or fields.get("rope_scaling") or {}


def rope_type(rope: Fields) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def refuse(fields: Fields, *switches: str) -> None:
    for name in switches:
        if fields.get(name):
            raise ValueError(f"{name} = {fields[name]} is not supported.")


def sizes_of(config: Any, fields: Fields) -> dict[str, Any]:
    return {
        field.name: fields[field.name] for field in dataclasses.fields(config) if field.type is int
    }


def entry_of(name: str, per_layer: Sequence[Any], layer: int, choices: Collection[Any] = ()) -> Any:
    if layer >= len(per_layer):
        raise ValueError(f"{name} has {len(per_layer)} entries, so none for layer {layer}.")
    if choices:
        check_choice(f"An entry of {name}", per_layer[layer], choices)
    return per_layer[layer]


def yarn_of(rope: Fields) -> Yarn | None:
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


def mtp_number(fields: Fields, layer: int) -> int | None:
    """The layers that predict further tokens follow the model's own, and also count from 0."""
    number = layer - fields.get("num_hidden_layers", layer + 1)
    return number if number >= 0 else None


def is_linear(fields: Fields, layer: int) -> bool:
    if mtp_number(fields, layer) is not None:
        return False
    if fields.get("layer_types"):
        return entry_of("layer_types", fields["layer_types"], layer) == "linear_attention"
    return (layer + 1) % fields.get("full_attention_interval", 4) != 0


def check_softmax_switches(fields: Fields) -> None:
    refuse(fields, "attention_bias", "attention_dropout")
    if not fields.get("rope_interleave", True):
        raise ValueError("rope_interleave = false is not supported.")


def check_delta_switches(fields: Fields) -> None:
    refuse(fields, "allow_neg_eigval", "linear_allow_neg_eigval", "conv_bias")
    check_choice("hidden_act", fields.get("hidden_act", "silu"), ["silu", "swish"])


def mlp_of(fields: Fields, size: str = "intermediate_size") -> MlpConfig:
    return MlpConfig(hidden_size=fields["hidden_size"], intermediate_size=fields[size])


def rope_changes(theta: float | None, yarn: Yarn | None) -> Fields:
    """As entries of `rope_parameters`."""
    changes: Fields = {} if theta is None else {"rope_theta": theta}
    if yarn is not None:
        changes |= {"rope_type": "yarn", "original_max_position_embeddings": yarn.original_length}
        changes |= {
            name: float(getattr(yarn, name)) for name in ("factor", "beta_fast", "beta_slow")
        }
        if yarn.mscale_all_dim:
            changes |= dict.fromkeys(["mscale", "mscale_all_dim"], float(yarn.mscale_all_dim))
    return changes


def with_rope(fields: Fields, changes: Fields) -> Fields:
    rope = {"rope_type": rope_type(rope_of(fields))} | rope_of(fields)
    fields = {name: value for name, value in fields.items() if name != "rope_scaling"}
    if "factor" in changes:  # It takes the place of any stretch that was there.
        rope = {name: value for name, value in rope.items() if name not in _OF_A_STRETCH}
        length = changes["factor"] * changes["original_max_position_embeddings"]
        fields["max_position_embeddings"] = round(length)
    if "rope_theta" in fields:
        fields["rope_theta"] = changes.get("rope_theta", fields["rope_theta"])
        rope = {"rope_theta": fields["rope_theta"]} | rope
    return fields | {"rope_parameters": rope | changes}


def with_unit_yarn(fields: Fields, changes: Fields) -> Fields:
    """For families whose YaRN leaves the length of rotated vectors alone."""
    return with_rope(fields, changes | ({"attention_factor": 1.0} if "factor" in changes else {}))
