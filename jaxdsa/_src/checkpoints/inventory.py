"""Which tensors of a checkpoint hold each of a model's parameters."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxdsa._src.layers.common.layer import parameters_by_name
from jaxdsa._src.layers.delta.config import GatedDeltaNetConfig
from jaxdsa._src.models.blocks import Block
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


class Joined(NamedTuple):
    """Some files hold an MLP's gate above its up, and all of a layer's experts, as one tensor."""

    names: list[str]
    shape: tuple[int, ...]
    first_row: int  # Of a `Tensor` within it, with the experts' rows end to end.

    @classmethod
    def of(cls, tensor: Tensor, ours: Mapping[str, Any]) -> "Joined | None":
        parameter, is_expert = tensor.stored.parameters[0], len(tensor.place) == 2
        found = re.search(r"\.mlp\.(\w+\.)?(gate|up|down)_proj\.kernel$", parameter)
        if found is None or (found[2] == "down" and not is_expert):
            return None
        joined, halves = ("down_proj", 1) if found[2] == "down" else ("gate_up_proj", 2)
        own, joined = (r"\d+\.", joined) if is_expert else ("", f"{joined}.weight")
        names = dict.fromkeys(re.sub(rf"{own}\w+\.weight$", joined, x) for x in tensor.stored.names)
        *experts, columns, rows = ours[parameter].shape[1:]
        first = (halves * sum(tensor.place[1:]) + (found[2] == "up")) * rows
        return cls([*names], (*experts, halves * rows, columns), first)


def all_names(family: Family, name: str) -> list[str]:
    names = dict.fromkeys([family.own_name(name), name, *family.more_names(name)])
    starts = ("", "model.", "language_model.") if name.startswith("lm_head") else MODEL_PREFIXES
    return [start + x for x in names for start in starts]


def table_names(family: Family, model: LanguageModel) -> list[list[str]]:
    """Of each layer's table from tokens to experts."""
    layers = (n for n, block in enumerate(model.config.blocks) if block.routes_by_token)
    return [all_names(family, f"layers.{n}.mlp.gate.tid2eid") for n in layers]


def tensors_of(family: Family, model: LanguageModel, ours: Mapping[str, Any]) -> Iterator[Tensor]:
    """For a model without adapters, whose arrays are `ours`."""
    count = len(model.config.blocks)
    for name in ours:
        if name.startswith("mtp."):
            _, depth, rest = name.split(".", 2)
            rest = f"shared_head.{rest}" if rest == "norm.scale" else rest
            names = _names(family, rest, count + int(depth))
            yield Tensor(Stored(_at_depth(family, names, int(depth)), [name]), ())
        elif not name.startswith("stacks."):
            yield Tensor(Stored(_names(family, name), [name]), ())
    for number, stack in enumerate(model.stacks):
        for place, block in enumerate(stack.blocks):
            owner = f"stacks.{number}.blocks.{place}."
            shapes = {x.removeprefix(owner): ours[x].shape for x in ours if x.startswith(owner)}
            for repeat, layer in enumerate(stack.run.layers(place)):
                for stored, expert in _of_block(family, block, shapes, layer):
                    names = _at_depth(family, stored.names, layer - count)
                    parameters = [owner + x for x in stored.parameters]
                    yield Tensor(Stored(names, parameters, stored.groups), (repeat, *expert))


def _of_block(
    family: Family, block: Block, shapes: Mapping[str, Any], layer: int
) -> Iterator[tuple[Stored, tuple[int, ...]]]:
    config = block.config.attention
    module = ".linear_attn." if isinstance(config, GatedDeltaNetConfig) else ".self_attn."
    starts = sorted(prefixes(layer, None), key=lambda x: not x.endswith(module))
    for stored in family.attention_tensors(config, parameters_by_name(block.self_attn)):
        names = [start + x for start in starts for x in stored.names]
        yield Stored(names, [f"self_attn.{x}" for x in stored.parameters], stored.groups), ()
    for name, shape in shapes.items():
        if name.startswith("mlp.experts."):
            for expert in range(shape[1]):
                numbered = name.replace("experts.", f"experts.{expert}.")
                yield Stored(_names(family, numbered, layer), [name]), (expert,)
        elif not name.startswith("self_attn."):
            yield Stored(_names(family, name, layer), [name]), ()


def _names(family: Family, parameter: str, layer: int | None = None) -> list[str]:
    name = _RENAMED.get(parameter, stored_name(parameter))
    return all_names(family, name if layer is None else f"layers.{layer}.{name}")


def _at_depth(family: Family, names: list[str], depth: int) -> list[str]:
    """A layer of the model's own has a negative depth."""
    if depth < 0 or family.mtp_name is None:
        return names
    renamed = [family.mtp_name(depth, x.partition("layers.")[2].partition(".")[2]) for x in names]
    return [*dict.fromkeys(start + x for start in ("", "model.") for x in renamed)]
