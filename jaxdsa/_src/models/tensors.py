"""What checkpoints call a layer's parameters, and how they join several into one tensor."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

MODEL_PREFIXES = "model.", "model.language_model.", "language_model.", "language_model.model.", ""


class Stored(NamedTuple):
    """One tensor. Its rows are `groups` runs, each with a share of every parameter in turn."""

    names: list[str]  # Any one of them, after the layer's prefix.
    parameters: list[str]
    groups: int = 1

    def shape(self, ours: Mapping[str, Any]) -> tuple[int, ...]:
        shapes = [
            _as_stored(name, np.broadcast_to(0, ours[name].shape)).shape for name in self.parameters
        ]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    def join(self, ours: Mapping[str, Any]) -> np.ndarray:
        parts = [_as_stored(name, np.asarray(ours[name])) for name in self.parameters]
        runs = np.concatenate([part.reshape(self.groups, -1) for part in parts], axis=1)
        return runs.reshape(self.shape(ours))

    def split(self, tensor: np.ndarray, ours: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """`ours` gives the shapes."""
        ends = np.cumsum([ours[name].size // self.groups for name in self.parameters])
        parts = np.split(tensor.reshape(self.groups, -1), ends[:-1], axis=1)
        return {
            name: _as_stored(name, part.reshape(-1, *self.shape(ours)[1:]))
            for name, part in zip(self.parameters, parts, strict=True)
        }


def prefixes(layer: int, mtp_number: int | None) -> list[str]:
    blocks = [f"layers.{layer}"] + (
        [] if mtp_number is None else [f"mtp.{mtp_number}", f"mtp.layers.{mtp_number}"]
    )
    return [
        f"{model}{block}.{module}."
        for model in MODEL_PREFIXES
        for block in blocks
        for module in ("self_attn", "linear_attn", "attn")
    ]


def one_for_each(config: Any, parameters: Iterable[str]) -> list[Stored]:
    return [Stored([stored_name(name)], [name]) for name in parameters]


def renamed(
    parameters: Iterable[str], changes: dict[str, str], or_same: bool = False
) -> list[Stored]:
    """As `one_for_each`, with those `changes` to the names. Files may lack them if `or_same`."""
    names = ((stored_name(name), name) for name in parameters)
    return [
        Stored([*dict.fromkeys([x] * or_same + [replacing(changes)(x)])], [name])
        for x, name in names
    ]


def replacing(changes: dict[str, str]) -> Callable[[str], str]:
    """In their order."""
    return lambda name: functools.reduce(lambda x, pair: x.replace(*pair), changes.items(), name)


def stored_name(parameter: str) -> str:
    return parameter.replace(".kernel", ".weight").replace(".scale", ".weight")


def _as_stored(name: str, array: np.ndarray) -> np.ndarray:
    """Its own inverse. PyTorch orders a kernel's axes the other way round."""
    return array.T if name.endswith(".kernel") else array
