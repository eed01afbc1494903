"""What checkpoints call a layer's parameters, and how they join several into one tensor."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdsa._src.layers.delta_config import GatedDeltaNetConfig
from jaxdsa._src.layers.kinds import Config

_V4_IN_TRANSFORMERS = {
    "indexer.compressor.": "compressor.indexer.",
    "indexer.q_b_proj.": "compressor.indexer.q_b_proj.",
    "indexer.weights_proj.": "compressor.indexer.scorer.weights_proj.",
}
_V4_PUBLISHED = {
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "gate_proj": "wgate",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
}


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
        for model in ("model.", "model.language_model.", "language_model.", "")
        for block in blocks
        for module in ("self_attn", "linear_attn", "attn")
    ]


def stored_tensors(model_type: str, config: Config, parameters: Iterable[str]) -> list[Stored]:
    if isinstance(config, GatedDeltaNetConfig):
        return _qwen_tensors(model_type, config)
    names = _v4_names if model_type == "deepseek_v4" else lambda name: [name]
    return [
        Stored(names(name.replace(".kernel", ".weight").replace(".scale", ".weight")), [name])
        for name in parameters
    ]


def _qwen_tensors(model_type: str, config: GatedDeltaNetConfig) -> list[Stored]:
    interleaved = model_type == "qwen3_next"
    projections = [
        Stored(
            [f"in_proj_{letters}.weight"],
            [f"{letter}_proj.kernel" for letter in letters],
            config.linear_num_key_heads if interleaved else 1,
        )
        for letters in (("qkvz", "ba") if interleaved else ("qkv", "z", "b", "a"))
    ]
    return [
        *projections,
        Stored(["conv1d.weight"], [f"{letter}_conv1d.kernel" for letter in "qkv"]),
        *(Stored([name], [name]) for name in ("A_log", "dt_bias")),
        Stored(["norm.weight"], ["o_norm.scale"]),
        Stored(["out_proj.weight"], ["o_proj.kernel"]),
    ]


def _v4_names(name: str) -> list[str]:
    """As transformers names its modules, as DeepSeek publishes, and as transformers saves."""
    published = ".".join(_V4_PUBLISHED.get(part, part) for part in name.split("."))
    for ours, theirs in _V4_IN_TRANSFORMERS.items():
        if name.startswith(ours):
            name = theirs + name.removeprefix(ours)
    return list(dict.fromkeys([name, published, published.replace("kv_norm", "norm")]))


def _as_stored(name: str, array: np.ndarray) -> np.ndarray:
    """Its own inverse. PyTorch orders a kernel's axes the other way round."""
    return array.T if name.endswith(".kernel") else array
