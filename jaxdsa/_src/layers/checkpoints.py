"""Loading one layer from a folder of `config.json` and safetensors."""

import json
import os
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from jaxdsa._src.layers.published_configs import layer_config
from jaxdsa._src.layers.sparse_attention import DeepSeekSparseAttention
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.sequence.checks import check_integer

_STORED_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
_STORED_TYPES = ("F64", "F32", "F16", "BF16")


def load_layer(
    folder: str | os.PathLike[str],
    layer: int = 0,
    *,
    dtype: Any = None,
    param_dtype: Any = jnp.float32,
    cp: ContextParallel | None = None,
    implementation: Implementation | None = None,
) -> DeepSeekSparseAttention:
    """Builds an attention layer of a DeepSeek-V3.2 or GLM-5 model, reading only its tensors.

    Args:
      folder: Holds `config.json` and one or more `*.safetensors`, with transformers' names.
      layer: Its number, from 0.
      dtype: Of the computation, as in the layer.
      param_dtype: The stored weights are cast to this.
      cp: As in the layer.
      implementation: As in the layer.
    """
    folder, layer = pathlib.Path(folder), check_integer("layer", layer, minimum=0)
    config = _read_config(folder / "config.json", layer)
    module = nnx.eval_shape(
        lambda: DeepSeekSparseAttention(
            config,
            dtype=dtype,
            param_dtype=param_dtype,
            cp=cp,
            implementation=implementation,
            rngs=nnx.Rngs(0),
        )
    )
    prefix = f"model.layers.{layer}.self_attn."
    tensors = _read_tensors(folder, prefix)

    def stored(path: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> jax.Array:
        *owners, leaf = (key.key for key in path)
        name = prefix + ".".join([*owners, _STORED_NAMES[leaf]])
        if name not in tensors:
            raise ValueError(f"No *.safetensors file in {folder} holds {name}.")
        if tensors[name].shape != wanted.shape[::-1]:
            raise ValueError(
                f"{name} has shape {tensors[name].shape}, but "
                f"config.json implies {wanted.shape[::-1]}."
            )
        return jnp.asarray(tensors[name].T, wanted.dtype)

    nnx.update(module, jax.tree.map_with_path(stored, nnx.to_pure_dict(nnx.state(module))))
    return module


def _read_config(path: pathlib.Path, layer: int) -> DeepSeekSparseAttentionConfig:
    try:
        model = json.loads(path.read_bytes())
        if not isinstance(model, dict):
            raise ValueError("It must hold a JSON object.")
        return layer_config(model, layer)
    except KeyError as missing:
        raise ValueError(f"{path}: The field {missing} is missing.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_tensors(folder: pathlib.Path, prefix: str) -> dict[str, np.ndarray]:
    tensors = {}
    for path in sorted(folder.glob("[!.]*.safetensors")):
        try:
            file = safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is not a whole safetensors file: {error}.") from None
        with file:
            for name in (name for name in file.keys() if name.startswith(prefix)):  # noqa: SIM118
                if (stored := file.get_slice(name).get_dtype()) not in _STORED_TYPES:
                    raise ValueError(f"{path}: {name} is stored as {stored}. Dequantise it first.")
                if name in tensors:
                    raise ValueError(
                        f"{name} is in two files in {folder}. Keep one checkpoint there."
                    )
                tensors[name] = file.get_tensor(name)
    return tensors
