"""Loading one layer from a Hugging Face checkpoint, and saving it there."""

import dataclasses
import os
import pathlib
import warnings
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdsa._src.base.checks import check_integer
from jaxdsa._src.checkpoints import fp8, writing
from jaxdsa._src.checkpoints.files import Checkpoint, Entry
from jaxdsa._src.checkpoints.weights import Weight, refuse_unknown
from jaxdsa._src.layers.common.layer import parameters_by_name
from jaxdsa._src.layers.common.projection import merged_kernel
from jaxdsa._src.layers.kinds import AnyLayer, Config, new_layer
from jaxdsa._src.models.families import family_and_fields
from jaxdsa._src.models.family import Family
from jaxdsa._src.models.fields import mtp_number
from jaxdsa._src.models.tensors import Stored, prefixes
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel

_NOT_IN_CONFIG_JSON = "index_fp8", "latent_norm_eps"


def load_layer(
    folder: str | os.PathLike[str],
    layer: int = 0,
    *,
    dtype: Any = None,
    param_dtype: Any = jnp.float32,
    cp: ContextParallel | None = None,
    implementation: Implementation | None = None,
    revision: str | None = None,
) -> AnyLayer:
    """Builds one attention layer of a published model, reading only that layer's tensors.

    It reads the families that `load_model` does. What it would not reproduce raises `ValueError`.

    Args:
      folder: Holds `config.json` and safetensors, with floats or with FP8 and block scales. If
        `huggingface_hub` is installed, also a model's name; only the layer's shards are fetched.
      layer: Its number, from 0. Layers that predict further tokens follow the model's own.
      dtype: Of the computation, as in the layer.
      param_dtype: The stored weights are cast to this.
      cp: As in the layer.
      implementation: As in the layer.
      revision: For a model on the hub: a branch, a tag or a commit.
    """
    source = _StoredLayer.of(Checkpoint.in_folder_or_on_hub(folder, revision), layer)
    options = {"dtype": dtype, "param_dtype": param_dtype, "implementation": implementation}
    module = nnx.eval_shape(lambda: new_layer(source.config, rngs=nnx.Rngs(0), cp=cp, **options))
    variables = parameters_by_name(module)
    shapes = {name: variable.get_value() for name, variable in variables.items()}
    for stored, weight in source.tensors(shapes):
        for name, part in stored.split(weight.read(), shapes).items():
            variables[name].set_value(jnp.asarray(part, shapes[name].dtype))
    return module


def save_layer(
    module: AnyLayer,
    folder: str | os.PathLike[str],
    layer: int = 0,
    *,
    source: str | os.PathLike[str] | None = None,
) -> None:
    """Writes a layer's weights into a checkpoint, under the names and in the types found there.

    Args:
      module: A layer with the config that `load_layer` finds in the checkpoint. LoRA adapters
        are merged into the weights that are written.
      folder: The checkpoint to change, or with `source` a new folder.
      layer: Its number, from 0.
      source: A checkpoint's folder, which is copied to `folder` and stays as it is.
    """
    folder = pathlib.Path(folder).expanduser()
    writing.check_destination(folder, is_new=source is not None)
    if source is None:
        writing.finish_save(folder)
        writing.replace_tensors(folder, _new_tensors(module, folder, layer))
    else:
        source = pathlib.Path(source).expanduser()
        writing.copy_with_tensors(source, folder, _new_tensors(module, source, layer))


class _StoredLayer(NamedTuple):
    checkpoint: Checkpoint
    prefixes: tuple[str, ...]
    family: Family
    config: Config
    block: fp8.Block | None

    @classmethod
    def of(cls, checkpoint: Checkpoint, number: int) -> "_StoredLayer":
        number = check_integer("layer", number, minimum=0)
        whole = checkpoint.read_json("config.json")
        with checkpoint.blaming("config.json"):
            family, text = family_and_fields(whole)
            block = fp8.block_size((text | whole).get("quantization_config"))
            starts = tuple(prefixes(number, mtp_number(text, number)))
            return cls(checkpoint, starts, family, family.layer_config(text, number), block)

    def tensors(self, ours: Mapping[str, Any]) -> list[tuple[Stored, Weight]]:
        """Each tensor, where its values are, and where its scales are. All is checked first."""
        starts, shards = self.prefixes, self.checkpoint.shards
        present = {name for name in shards if name.startswith(starts)}
        tensors, used = [], set()
        for stored in self.family.attention_tensors(self.config, ours):
            start = next((a for a in starts for b in present if b.startswith(a)), starts[0])
            names = [a + b for a in dict.fromkeys([start, *starts]) for b in stored.names]
            weight = Weight.find(
                self.checkpoint, names, stored.shape(ours), self.block, len(stored.names)
            )
            tensors.append((stored, weight))
            used.add(weight.name)
        # A layer that reuses another's selection never runs an indexer of its own.
        idle = {
            x for x in present if ".indexer." in x and not getattr(self.config, "has_indexer", True)
        }
        refuse_unknown(self.checkpoint, present - used - idle, "layer")
        return tensors


def _new_tensors(module: AnyLayer, folder: pathlib.Path, layer: int) -> dict[Entry, np.ndarray]:
    if not isinstance(module, AnyLayer):
        raise ValueError(f"module must be a layer of jaxdsa.nnx, got {type(module).__name__}.")
    target = _StoredLayer.of(Checkpoint.in_folder(folder), layer)
    _check_same_config(module.config, target.config, f"layer {layer} of {folder}")
    ours = _weights_of(module)
    tensors = {}
    for stored, (_, values, scales, _) in target.tensors(ours):
        tensor = stored.join(ours)
        check_finite(tensor, stored, values.dtype if scales is None else np.float32)
        if scales is not None:
            tensor, tensors[scales] = fp8.quantize(tensor, scales.read(), target.block or ())
        tensors[values] = tensor.astype(values.dtype)
    if any(entry.dtype.itemsize == 1 for entry in tensors):
        message = f"{folder} stores FP8, whose rounding loses changes below about 6% of a weight."
        warnings.warn(message, stacklevel=3)
    return tensors


def _weights_of(module: AnyLayer) -> dict[str, Any]:
    """Under the names that a layer without adapters has."""
    plain = nnx.eval_shape(lambda: new_layer(module.config, rngs=nnx.Rngs(0)))
    weights = {}
    for name in parameters_by_name(plain):
        owner = name.rpartition(".")[0]
        if owner and isinstance(attrgetter(owner)(plain), nnx.Linear):
            weights[name] = merged_kernel(owner, attrgetter(owner)(module))
        else:
            weights[name] = attrgetter(name)(module)[...]
    return weights


def check_finite(tensor: np.ndarray, stored: Stored, dtype: Any) -> None:
    with np.errstate(over="ignore"):
        rounded = tensor.astype(dtype)
    no_sink = (rounded == -np.inf) & stored.parameters[0].endswith("sinks")
    if not (np.isfinite(rounded) | no_sink).all():
        names, kind = " or ".join(stored.parameters), np.dtype(dtype)
        raise ValueError(f"{names} holds NaN or is infinite in {kind}, so nothing was saved.")


def _check_same_config(ours: Config, theirs: Config, place: str) -> None:
    if type(ours) is not type(theirs):
        raise ValueError(f"The layer has a {type(ours).__name__}, but {place} has {theirs}.")
    for field in dataclasses.fields(ours):
        given, stored = (getattr(config, field.name) for config in (ours, theirs))
        if given != stored and field.name not in _NOT_IN_CONFIG_JSON:
            raise ValueError(f"The layer has {field.name} = {given}, but {place} has {stored}.")
