"""A whole model from a Hugging Face checkpoint, or from its config alone."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdsa._src.base import device
from jaxdsa._src.base.checks import check_positive
from jaxdsa._src.checkpoints import fp8
from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.checkpoints.inventory import Tensor, all_names, table_names, tensors_of
from jaxdsa._src.checkpoints.weights import Weight, refuse_unknown
from jaxdsa._src.layers.base import names_along
from jaxdsa._src.models.config import ModelConfig
from jaxdsa._src.models.families import family_and_fields
from jaxdsa._src.models.fields import rope_changes
from jaxdsa._src.models.model import LanguageModel, ModelOptions, RouteTables
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.sequence.rope import Yarn

Path = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Source:
    """What `save_model` needs. It is static, and two sources of one config share their programs."""

    config_json: str = dataclasses.field(repr=False)
    checkpoint: Checkpoint = dataclasses.field(compare=False, repr=False)
    has_weights: bool = dataclasses.field(compare=False)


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
    """
    options = _options(dtype, param_dtype, cp, implementation, fsdp_axis)
    checkpoint = Checkpoint.in_folder_or_on_hub(source, revision)
    origin, config = _read_config(checkpoint, rope_theta, yarn, has_weights=True)
    model = nnx.eval_shape(lambda: LanguageModel(config, options, rngs=nnx.Rngs(0)))
    model.source, reader = origin, Reader(origin, model)
    if tables := reader.tables():
        model.route_tables = RouteTables.of(np.stack([table.read() for table in tables]))

    def read(keys: Any, like: Any, sharding: Any) -> jax.Array:
        part = functools.partial(reader.read, ".".join(names_along(keys)))
        if sharding is None:
            return jnp.asarray(part((slice(None),) * like.ndim))
        return jax.make_array_from_callback(like.shape, sharding, part)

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
) -> LanguageModel:
    """As `load_model`, with fresh weights. It reads only `config.json`."""
    options = _options(dtype, param_dtype, cp, implementation, fsdp_axis)
    checkpoint = Checkpoint.in_folder_or_on_hub(source, revision)
    origin, config = _read_config(checkpoint, rope_theta, yarn, has_weights=False)

    @jax.jit
    def build(key: jax.Array) -> LanguageModel:
        model = LanguageModel(config, options, rngs=nnx.Rngs(key))
        if not (mesh := jax.sharding.get_abstract_mesh()).empty:
            place = jax.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
            model = jax.tree.map(place, model, options.placement.specs(model))
        return model

    model = build(rngs.params())
    model.source = origin
    return model


def _options(
    dtype: Any, param_dtype: Any, cp: Any, implementation: Any, fsdp_axis: Any
) -> ModelOptions:
    if not isinstance(cp, ContextParallel | None):
        raise ValueError(f"cp must be a jaxdsa.ContextParallel or None, got {cp!r}.")
    if dtype is None:
        dtype = jnp.bfloat16 if device.target_device().has_bfloat16 else jnp.float32
    options = ModelOptions(
        dtype=jnp.dtype(dtype),
        param_dtype=jnp.dtype(param_dtype),
        cp=cp,
        implementation=implementation,
        fsdp_axes=(fsdp_axis,) if isinstance(fsdp_axis, str) else tuple(fsdp_axis or ()),
    )
    options.placement.check()
    return options


def _read_config(
    checkpoint: Checkpoint, theta: float | None, yarn: Yarn | None, *, has_weights: bool
) -> tuple[Source, ModelConfig]:
    if not isinstance(yarn, Yarn | None):
        raise ValueError(f"yarn must be a jaxdsa.nnx.Yarn or None, got {yarn!r}.")
    changes = rope_changes(None if theta is None else check_positive("rope_theta", theta), yarn)
    whole = checkpoint.read_json("config.json")
    with checkpoint.blaming("config.json"):
        family, fields = family_and_fields(whole)
        fp8.block_size((fields | whole).get("quantization_config"))
        if changes:
            fields = family.with_rope(fields, changes)
            whole = whole | {"text_config": fields} if "text_config" in whole else fields
        config = family.model_config(fields)
    if changes and not any(getattr(block.attention, "rope_theta", None) for block in config.blocks):
        raise ValueError(f"{checkpoint.name} rotates nothing, so it takes no rope_theta or yarn.")
    return Source(json.dumps(whole, sort_keys=True), checkpoint, has_weights), config


def _shardings(model: LanguageModel) -> Any:
    if (mesh := jax.sharding.get_mesh()).empty:
        return jax.tree.map(lambda _: None, model)
    return jax.tree.map(
        functools.partial(jax.NamedSharding, mesh), model.options.placement.specs(model)
    )


def arrays_of(model: LanguageModel) -> dict[str, Any]:
    return {".".join(names_along(keys)): x for keys, x in jax.tree.leaves_with_path(model)}


class Reader:
    """Finds and checks every weight of a model without adapters, before it reads any."""

    def __init__(self, source: Source, model: LanguageModel) -> None:
        whole, self._checkpoint = json.loads(source.config_json), source.checkpoint
        self.family, fields = family_and_fields(whole)
        self.block = fp8.block_size((fields | whole).get("quantization_config"))
        self._model, self._ours = model, arrays_of(model)
        self.weights = [(x, self._find(x)) for x in tensors_of(self.family, model, self._ours)]
        self._holding = {
            (name, x.place): (x, w) for x, w in self.weights for name in x.stored.parameters
        }
        self.used = {weight.name for _, weight in self.weights} | {x.name for x in self.tables()}
        self.used |= self._repeated_head()
        refuse_unknown(
            self._checkpoint,
            filter(self._belongs_to_a_block, self._checkpoint.shards.keys() - self.used),
            "model",
        )

    def tables(self) -> list[Weight]:
        names, tables = table_names(self.family, self._model), self._model.route_tables
        return [Weight.find(self._checkpoint, x, tables.shape[1:], None) for x in names]

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """A shard of a parameter. Only the tensors that it touches are read, one at a time."""
        like = self._ours[name]
        depth = next(n for n in range(3) if (name, (0,) * n) in self._holding)
        ranges = [range(size)[part] for size, part in zip(like.shape, index, strict=True)]
        shard = np.empty([*map(len, ranges)], like.dtype)
        for place in np.ndindex(shard.shape[:depth]):
            tensor, weight = self._holding[
                name, tuple(x[n] for x, n in zip(ranges, place, strict=False))
            ]
            shard[place] = tensor.stored.split(weight.read(), tensor.shapes(self._ours))[name][
                index[depth:]
            ]
        return shard

    def _find(self, tensor: Tensor) -> Weight:
        shape = tensor.stored.shape(tensor.shapes(self._ours))
        fused = len(tensor.place) == 2 and self._fused(tensor, shape)
        return fused or Weight.find(self._checkpoint, tensor.stored.names, shape, self.block)

    def _fused(self, tensor: Tensor, shape: tuple[int, ...]) -> Weight | None:
        """Some files hold a layer's experts as two tensors, with each gate above its up."""
        kind = tensor.stored.parameters[0].split(".")[-2]
        joined, halves = ("down_proj", 1) if kind == "down_proj" else ("gate_up_proj", 2)
        names = [re.sub(r"\d+\.\w+\.weight$", joined, x) for x in tensor.stored.names]
        if not any(name in self._checkpoint.shards for name in names):
            return None
        whole = self._ours[tensor.stored.parameters[0]].shape[1], halves * shape[0], shape[1]
        weight = Weight.find(self._checkpoint, list(dict.fromkeys(names)), whole, None)
        rows = weight.values._replace(shape=(whole[0] * whole[1], shape[1]))
        first = (halves * tensor.place[1] + (kind == "up_proj")) * shape[0]
        return weight._replace(values=rows.part(first, shape[0]))

    def _repeated_head(self) -> set[str]:
        found = self._model.lm_head is None and self._checkpoint.entry(
            *all_names(self.family, "lm_head.weight")
        )
        if found and not np.array_equal(
            found[1].read(), self._holding["embed_tokens.embedding", ()][1].read()
        ):
            raise ValueError(
                f"tie_word_embeddings is true, but {found[0]} differs from the embedding."
            )
        return {found[0]} if found else set()

    def _belongs_to_a_block(self, name: str) -> bool:
        """But not to an indexer that its layer never runs."""
        found = re.match(r"(model\.)?(language_model\.)?layers\.(\d+)\.", name)
        blocks = self._model.config.blocks
        if found is None or int(found[3]) >= len(blocks):
            return False
        return ".indexer." not in name or blocks[int(found[3])].selects
