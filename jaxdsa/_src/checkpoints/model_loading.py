"""A whole model from a Hugging Face checkpoint, or from its config alone."""

import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdsa._src.base import device
from jaxdsa._src.base.checks import check_positive
from jaxdsa._src.checkpoints import fp8
from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.checkpoints.reader import Reader, Source, arrays_of
from jaxdsa._src.layers.common.layer import names_along
from jaxdsa._src.layers.indexer.config import IndexerConfig
from jaxdsa._src.models import retrofit
from jaxdsa._src.models.config import ModelConfig
from jaxdsa._src.models.families import family_and_fields
from jaxdsa._src.models.fields import rope_changes
from jaxdsa._src.models.model import LanguageModel, ModelOptions
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.sequence.rope import Yarn

Path = str | os.PathLike[str]


def load_model(
    source: Path,
    *,
    dtype: Any = None,
    param_dtype: Any = jnp.float32,
    cp: ContextParallel | None = None,
    fsdp_axis: str | Sequence[str] | None = None,
    implementation: Implementation | None = None,
    revision: str | None = None,
    rope_theta: float | None = None,
    yarn: Yarn | None = None,
    mtp: bool = False,
    indexer: IndexerConfig | None = None,
) -> LanguageModel:
    """Builds a published model. What it would not reproduce raises `ValueError`.

    Under `jax.set_mesh`, each device's shard of a parameter is read and put there on its own.

    Args:
      source: A folder with `config.json` and safetensors, or a model's name on the hub.
      dtype: Of the computation: by default bfloat16 on a GPU that has it, and else float32.
      param_dtype: The stored weights are cast to this.
      cp: How tokens, heads and experts are split. With it, token arrays are stored in its layout.
      fsdp_axis: The mesh axis, or axes, that split each matrix. It is gathered as it is used.
      implementation: As in `sparse_mla`.
      revision: For a model on the hub: a branch, a tag or a commit.
      rope_theta: Another rotary base, for a longer context.
      yarn: A stretch for a longer context, in place of any that the checkpoint has.
      mtp: Also build the blocks that predict further tokens. See `ModelAux.mtp_log_probs`.
      indexer: Gives each dense layer that has no window this indexer. Unless the source was saved
        with one, its weights are fresh: warm it up before you rely on it.
    """
    options = _options(dtype, param_dtype, cp, implementation, fsdp_axis)
    checkpoint = Checkpoint.in_folder_or_on_hub(source, revision)
    origin, config = read_config(checkpoint, rope_theta, yarn, mtp, indexer, has_weights=True)
    model = nnx.eval_shape(lambda: LanguageModel(config, options, rngs=nnx.Rngs(0)))
    model.source, reader = origin, Reader(origin, model)
    model.route_tables = reader.route_tables()

    @jax.jit
    def draw() -> dict[str, jax.Array]:
        arrays = arrays_of(_placed(config, options, jax.random.key(0)))
        return {name: x for name, x in arrays.items() if origin.adds(name)}

    fresh = draw() if origin.adds_indexers else {}

    def read(keys: Any, _: Any, sharding: Any) -> jax.Array:
        name = ".".join(names_along(keys))
        return fresh[name] if name in fresh else reader.array(name, sharding)

    return jax.tree.map_with_path(read, model, _shardings(model))


def new_model(
    source: Path,
    *,
    rngs: nnx.Rngs,
    dtype: Any = None,
    param_dtype: Any = jnp.float32,
    cp: ContextParallel | None = None,
    fsdp_axis: str | Sequence[str] | None = None,
    implementation: Implementation | None = None,
    revision: str | None = None,
    rope_theta: float | None = None,
    yarn: Yarn | None = None,
    mtp: bool = False,
    indexer: IndexerConfig | None = None,
) -> LanguageModel:
    """As `load_model`, with fresh weights. It reads only `config.json`."""
    options = _options(dtype, param_dtype, cp, implementation, fsdp_axis)
    checkpoint = Checkpoint.in_folder_or_on_hub(source, revision)
    origin, config = read_config(checkpoint, rope_theta, yarn, mtp, indexer, has_weights=False)
    model = jax.jit(functools.partial(_placed, config, options))(rngs.params())
    model.source = origin
    return model


def _placed(config: ModelConfig, options: ModelOptions, key: jax.Array) -> LanguageModel:
    model = LanguageModel(config, options, rngs=nnx.Rngs(key))
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        place = jax.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        model = jax.tree.map(place, model, options.placement.specs(model))
    return model


def _options(
    dtype: Any, param_dtype: Any, cp: Any, implementation: Any, fsdp_axis: Any
) -> ModelOptions:
    if not isinstance(cp, ContextParallel | None):
        raise ValueError(f"cp must be a jaxdsa.ContextParallel or None, got {cp!r}.")
    if dtype is None:
        dtype = device.default_dtype()
    options = ModelOptions(
        dtype=jnp.dtype(dtype),
        param_dtype=jnp.dtype(param_dtype),
        cp=cp,
        implementation=implementation,
        fsdp_axes=(fsdp_axis,) if isinstance(fsdp_axis, str) else tuple(fsdp_axis or ()),
    )
    options.placement.check()
    return options


def read_config(
    checkpoint: Checkpoint,
    theta: float | None,
    yarn: Yarn | None,
    mtp: bool,
    indexer: IndexerConfig | None = None,
    *,
    has_weights: bool,
) -> tuple[Source, ModelConfig]:
    if not isinstance(yarn, Yarn | None):
        raise ValueError(f"yarn must be a jaxdsa.nnx.Yarn or None, got {yarn!r}.")
    if indexer is not None and type(indexer) is not IndexerConfig:
        raise ValueError(f"indexer must be a jaxdsa.nnx.IndexerConfig or None, got {indexer!r}.")
    changes = rope_changes(None if theta is None else check_positive("rope_theta", theta), yarn)
    whole = checkpoint.read_json("config.json")
    with checkpoint.blaming("config.json"):
        family, fields = family_and_fields(whole)
        fp8.block_size((fields | whole).get("quantization_config"))
        adds = indexer is not None and retrofit.FIELD not in fields
        selects = adds and any(x.selects for x in family.model_config(fields, False).blocks)
        if changes:
            fields = family.with_rope(fields, changes)
        if indexer is not None:
            fields = fields | {retrofit.FIELD: dataclasses.asdict(indexer)}
        if changes or indexer:
            whole = whole | {"text_config": fields} if "text_config" in whole else fields
        config = family.model_config(fields, bool(mtp))
    if changes and not any(getattr(block.attention, "rope_theta", None) for block in config.blocks):
        raise ValueError(f"{checkpoint.name} rotates nothing, so it takes no rope_theta or yarn.")
    if selects or (adds and not any(block.selects for block in config.blocks)):
        fault = "has indexers of its own" if selects else "has no dense layer without a window"
        raise ValueError(f"{checkpoint.name} {fault}, so it takes no indexer.")
    folder = checkpoint.file("config.json").parent
    return Source(json.dumps(whole, sort_keys=True), folder, has_weights, checkpoint, adds), config


def _shardings(model: LanguageModel) -> Any:
    if (mesh := jax.sharding.get_mesh()).empty:
        return jax.tree.map(lambda _: None, model)
    return jax.tree.map(
        functools.partial(jax.NamedSharding, mesh), model.options.placement.specs(model)
    )
