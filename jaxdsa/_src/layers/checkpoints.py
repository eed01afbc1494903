"""Loading one layer from a folder of `config.json` and safetensors."""

import collections
import json
import os
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from jaxdsa._src.layers.compressed_attention import CompressedSparseAttention
from jaxdsa._src.layers.compressed_config import CompressedSparseAttentionConfig
from jaxdsa._src.layers.published_configs import Config, layer_config
from jaxdsa._src.layers.sparse_attention import DeepSeekSparseAttention
from jaxdsa._src.layers.stored_names import stored_names
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.sequence.checks import check_integer

_STORED_TYPES = ("F64", "F32", "F16", "BF16")


def load_layer(
    folder: str | os.PathLike[str],
    layer: int = 0,
    *,
    dtype: Any = None,
    param_dtype: Any = jnp.float32,
    cp: ContextParallel | None = None,
    implementation: Implementation | None = None,
) -> DeepSeekSparseAttention | CompressedSparseAttention:
    """Builds an attention layer of DeepSeek-V3.2, GLM-5 or DeepSeek-V4, reading only its tensors.

    Args:
      folder: Holds `config.json` and one or more `*.safetensors`, with transformers' names or
        V4's published ones.
      layer: Its number, from 0.
      dtype: Of the computation, as in the layer.
      param_dtype: The stored weights are cast to this.
      cp: As in the layer.
      implementation: As in the layer.
    """
    folder, layer = pathlib.Path(folder), check_integer("layer", layer, minimum=0)
    config = _read_config(folder / "config.json", layer)
    v4 = isinstance(config, CompressedSparseAttentionConfig)
    kind: Any = CompressedSparseAttention if v4 else DeepSeekSparseAttention
    options = {
        "dtype": dtype,
        "param_dtype": param_dtype,
        "cp": cp,
        "implementation": implementation,
    }
    module = nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0), **options))
    files = _files_by_tensor(folder)

    def stored(keys: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> jax.Array:
        path = [key.key for key in keys]
        names = stored_names(path, layer, v4=v4)
        found = [(file, name) for name in names for file in files[name]]
        if len(found) != 1:
            count = "No" if not found else "More than one"
            raise ValueError(f"{count} *.safetensors file in {folder} holds {' or '.join(names)}.")
        tensor, is_matrix = _read_tensor(*found[0]), path[-1] == "kernel"
        shape = wanted.shape[::-1] if is_matrix else wanted.shape
        if tensor.shape != shape:
            raise ValueError(
                f"{found[0][1]} has shape {tensor.shape}; config.json implies {shape}."
            )
        return jnp.asarray(tensor.T if is_matrix else tensor, wanted.dtype)

    nnx.update(module, jax.tree.map_with_path(stored, nnx.to_pure_dict(nnx.state(module))))
    return module


def _read_config(path: pathlib.Path, layer: int) -> Config:
    try:
        model = json.loads(path.read_bytes())
        if not isinstance(model, dict):
            raise ValueError("It must hold a JSON object.")
        return layer_config(model, layer)
    except KeyError as missing:
        raise ValueError(f"{path}: The field {missing} is missing.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _files_by_tensor(folder: pathlib.Path) -> dict[str, list[pathlib.Path]]:
    """Reads only the headers."""
    files = collections.defaultdict(list)
    for path in sorted(folder.glob("[!.]*.safetensors")):
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                names = file.keys()
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is not a whole safetensors file: {error}.") from None
        for name in names:
            files[name].append(path)
    return files


def _read_tensor(path: pathlib.Path, name: str) -> np.ndarray:
    with safetensors.safe_open(path, framework="numpy") as file:
        if (stored := file.get_slice(name).get_dtype()) not in _STORED_TYPES:
            raise ValueError(f"{path}: {name} is stored as {stored}. Dequantise it first.")
        return file.get_tensor(name)
