"""Which tensors of a checkpoint hold each of a model's parameters."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxdsa._src.layers.base import parameters_by_name
from jaxdsa._src.layers.delta_config import GatedDeltaNetConfig
from jaxdsa._src.models.family import Family
from jaxdsa._src.models.model import LanguageModel
from jaxdsa._src.models.tensors import MODEL_PREFIXES, Stored, prefixes, stored_name

_RENAMED = {
    "embed_tokens.embedding": "embed_tokens.weight",
    "mlp.selection_bias": "mlp.gate.e_score_correction_bias",
    **{f"hc_head.{x}": f"hc_head.hc_{x}" for x in ("fn", "base", "scale")},
    **{f"{x}_hc.scale": f"{x}_hc.scale" for x in ("attn", "ffn")},
}


class Tensor(NamedTuple):
    """One entry of some stacked parameters. Its first name is one that transformers reads."""

    stored: Stored  # With whole names, of tensors and of parameters.
    place: tuple[int, ...]  # The layer within its stack, then the expert.

    def shapes(self, ours: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        found = ((name, ours[name]) for name in self.stored.parameters)
        return {
            name: jax.ShapeDtypeStruct(x.shape[len(self.place) :], x.dtype) for name, x in found
        }


def all_names(family: Family, name: str) -> list[str]:
    own = family.own_name(name)
    names = dict.fromkeys([own, name] if name.startswith("layers.") else [name, own])
    starts = ("", "model.") if name.startswith("lm_head") else MODEL_PREFIXES
    return [start + x for x in names for start in starts]


def table_names(family: Family, model: LanguageModel) -> list[list[str]]:
    """Of each layer's table from tokens to experts."""
    layers = (n for n, block in enumerate(model.config.blocks) if block.routes_by_token)
    return [all_names(family, f"layers.{n}.mlp.gate.tid2eid") for n in layers]


def tensors_of(family: Family, model: LanguageModel, ours: Mapping[str, Any]) -> Iterator[Tensor]:
    """For a model without adapters, whose arrays are `ours`."""

    def plain(parameter: str, start: str = "") -> list[str]:
        return all_names(family, start + _RENAMED.get(parameter, stored_name(parameter)))

    yield from (Tensor(Stored(plain(x), [x]), ()) for x in ours if not x.startswith("stacks."))
    for number, stack in enumerate(model.stacks):
        for place, block in enumerate(stack.blocks):
            owner = f"stacks.{number}.blocks.{place}."
            own = [x.removeprefix(owner) for x in ours if x.startswith(owner)]
            attention = family.attention_tensors(
                block.config.attention, parameters_by_name(block.self_attn)
            )
            module = (
                ".linear_attn."
                if isinstance(block.config.attention, GatedDeltaNetConfig)
                else ".self_attn."
            )
            for repeat, layer in enumerate(stack.run.layers(place)):
                starts = sorted(prefixes(layer, None), key=lambda x: not x.endswith(module))
                for stored in attention:
                    names = [start + x for start in starts for x in stored.names]
                    parameters = [f"{owner}self_attn.{x}" for x in stored.parameters]
                    yield Tensor(Stored(names, parameters, stored.groups), (repeat,))
                for name in own:
                    if name.startswith("mlp.experts."):
                        for expert in range(ours[owner + name].shape[1]):
                            names = plain(
                                name.replace("experts.", f"experts.{expert}."), f"layers.{layer}."
                            )
                            yield Tensor(Stored(names, [owner + name]), (repeat, expert))
                    elif not name.startswith("self_attn."):
                        yield Tensor(
                            Stored(plain(name, f"layers.{layer}."), [owner + name]), (repeat,)
                        )
