"""A whole model into a new Hugging Face folder."""

import functools
import itertools
import json
import math
import pathlib
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from operator import attrgetter, itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from safetensors.numpy import save_file

from jaxdsa._src.checkpoints import writing
from jaxdsa._src.checkpoints.api import check_finite
from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.checkpoints.inventory import Joined, Tensor, table_names, tensors_of
from jaxdsa._src.checkpoints.model_loading import Path
from jaxdsa._src.checkpoints.reader import Reader, arrays_of
from jaxdsa._src.checkpoints.weights import Weight, scale_names
from jaxdsa._src.layers.common.projection import merged_kernel
from jaxdsa._src.models.families import family_and_fields
from jaxdsa._src.models.model import LanguageModel, check_is_model

_SHARD_BYTES = 4_000_000_000
VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json"
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json"),
)
_COMPANIONS = (
    *TOKENIZER_FILES,
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    "LICENSE",
)


def save_model(model: LanguageModel, folder: Path, *, dtype: Any = None) -> None:
    """Writes a new folder that transformers and `load_model` open. It appears whole or not at all.

    LoRA adapters are merged. The tokenizer's files, and tensors that the model does not hold, such
    as a vision tower, come from the model's source, which must still be there. With several
    processes, all must call this, and the first writes.

    Args:
      model: From `load_model` or `new_model`.
      folder: It must be empty, or not exist.
      dtype: Of the weights. By default each keeps its type in the source, and FP8 and FP4 become
        bfloat16. Those of `new_model` keep the parameters' type.
    """
    check_is_model(model)
    folder, source = pathlib.Path(folder).expanduser(), model.source
    writing.check_destination(folder, is_new=True, advice="Save to a new folder.")
    whole, tensors = json.loads(source.config_json), _tensors(model, dtype)
    if jax.process_count() > 1:  # No process may find the first one's files in the folder.
        multihost_utils.sync_global_devices("jaxdsa: checked the folder")
    with writing.new_folder(folder) if jax.process_index() == 0 else nullcontext() as staging:
        # Every process gathers each tensor from this one line: a program's identity includes its
        # call stack, and collectives of different programs never meet.
        main_type = _write_shards(tensors, staging)
        if staging:
            _copy_companions(source.checkpoint, staging)
            _write_json(staging / "config.json", _saved_config(whole, main_type))
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("jaxdsa: saved the model")


def _copy_companions(checkpoint: Checkpoint, folder: pathlib.Path) -> None:
    failures = {}
    for name in itertools.chain(_COMPANIONS, _tokenizer_code(folder)):
        try:
            if (file := checkpoint.file(name)).is_file():
                shutil.copyfile(file, folder / name)
        except ValueError as error:  # The hub's outage must not cost the weights.
            failures[name] = error
    if failures:
        first = next(iter(failures.values()))
        warnings.warn(
            f"{', '.join(failures)} were not copied, if they exist. {first}", stacklevel=3
        )


def _tokenizer_code(folder: pathlib.Path) -> Iterator[str]:
    """The modules that the copied tokenizer names. They are copied, and never run."""
    if (config := folder / "tokenizer_config.json").is_file():
        names = re.findall(rb'"AutoTokenizer":\s*\[([^]]*)', config.read_bytes())
        yield from (f"{x.decode()}.py" for x in re.findall(rb'"(\w+)\.\w+"', b"".join(names)))


def _tensors(model: LanguageModel, dtype: Any) -> Iterator[tuple[str, np.ndarray]]:
    source, whole = model.source, json.loads(model.source.config_json)
    plain = nnx.eval_shape(lambda: LanguageModel(model.config, model.options, rngs=nnx.Rngs(0)))
    family, ours = family_and_fields(whole)[0], arrays_of(plain)
    reader = Reader(source, plain) if source.has_weights else None

    def fresh_name(names: list[str]) -> str:
        return (
            names[0].replace("model.", "model.language_model.", 1)
            if "text_config" in whole
            else names[0]
        )

    found: list[Any] = [*reader.weights] if reader else []
    start = next((x.name.partition("layers.")[0] for _, x in found if "layers." in x.name), None)
    fresh = (x for x in tensors_of(family, plain, ours) if not source.holds(x.stored.parameters[0]))
    unfinished: dict[str, list[tuple[int, np.ndarray]]] = {}

    def name_among(names: list[str], weight: Weight | None) -> str:
        if weight is not None and weight.name in names:
            return weight.name
        if start is None:
            return fresh_name(names)
        return next(x for x in names if x.startswith(f"{start}layers."))

    for tensor, weight in found + [(x, None) for x in fresh]:
        parameter = tensor.stored.parameters[0]
        kind = dtype or ours[parameter].dtype
        if weight is not None:
            kind = dtype or (weight.values.dtype if weight.scales is None else jnp.bfloat16)
        values = tensor.stored.join({x: _fetch(model, x, tensor) for x in tensor.stored.parameters})
        check_finite(values, tensor.stored, kind)
        values = values.astype(kind).reshape(values.shape if weight is None else weight.shape)
        # Where transformers can join them itself, experts are written one by one, as it does.
        stood_alone = weight is not None and weight.name in tensor.stored.names
        if stood_alone or not family.joins(parameter) or not (joined := Joined.of(tensor, ours)):
            yield name_among(tensor.stored.names, weight), values
            continue
        parts = unfinished.setdefault(name := name_among(joined.names, weight), [])
        parts.append((joined.first_row, values))
        if len(parts) * values.size == math.prod(joined.shape):
            in_order = sorted(unfinished.pop(name), key=itemgetter(0))
            yield name, np.concatenate([part for _, part in in_order]).reshape(joined.shape)
    if model.route_tables is not None:
        names = (
            [x.name for x in reader.tables()]
            if reader
            else [*map(fresh_name, table_names(family, plain))]
        )
        yield from zip(names, model.route_tables.array.astype(np.int64), strict=True)
    if reader:
        yield from _carried_over(source.checkpoint, reader)


def _carried_over(checkpoint: Checkpoint, reader: Reader) -> Iterator[tuple[str, np.ndarray]]:
    scales = {x for name in checkpoint.shards if name.endswith("weight") for x in scale_names(name)}
    for name in sorted(checkpoint.shards.keys() - reader.used - scales):
        weight = Weight.find(checkpoint, [name], None, reader.block)
        yield name, weight.read() if weight.scales is None else weight.read().astype(jnp.bfloat16)


def _fetch(model: LanguageModel, name: str, tensor: Tensor) -> np.ndarray:
    """One layer's or one expert's parameter, with any adapter merged."""
    *path, last = name.split(".")
    owner: Any = model
    for step in path:
        owner = owner[int(step)] if step.isdigit() else getattr(owner, step)
    is_projection = last == "kernel" and not path[-1].endswith("conv1d")
    held = owner if is_projection else attrgetter(last)(owner)[...]
    return np.asarray(
        _entry(held, tensor.place, path[-1] if is_projection else None).addressable_data(0)
    )


@functools.partial(jax.jit, static_argnums=2)
def _entry(held: Any, index: tuple[int, ...], projection: str | None) -> jax.Array:
    def whole(x: jax.Array) -> jax.Array:
        sharding = jax.typeof(x).sharding
        if sharding.mesh.empty:
            return x[index]
        replicated = sharding.update(spec=jax.P())
        if sharding.mesh.explicit_axes:
            return jax.sharding.auto_axes(lambda x: x[index], out_sharding=replicated)(x)
        return jax.lax.with_sharding_constraint(x[index], replicated)

    held = jax.tree.map(whole, held)
    return held if projection is None else merged_kernel(projection, held)


def _write_shards(tensors: Iterator[tuple[str, np.ndarray]], folder: pathlib.Path | None) -> str:
    """Holds one shard at a time. Gives the name of the type that takes the most bytes."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    sizes: dict[str, int] = {}

    def flush(folder: pathlib.Path) -> None:
        save_file(held, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    filled = 0
    for name, values in tensors:
        if folder is None:
            continue
        if held and filled + values.nbytes > _SHARD_BYTES:
            flush(folder)
            filled = 0
        held[name], filled = np.ascontiguousarray(values), filled + values.nbytes
        sizes[values.dtype.name] = sizes.get(values.dtype.name, 0) + values.nbytes
    if folder is None:
        return ""
    flush(folder)
    where: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        where |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
    _write_json(folder / "model.safetensors.index.json", index)
    return max(sizes, key=sizes.__getitem__)


def _saved_config(fields: dict[str, Any], dtype: str) -> dict[str, Any]:
    stale = "quantization_config", "expert_dtype", "torch_dtype"
    fields = {name: value for name, value in fields.items() if name not in stale} | {"dtype": dtype}
    if "text_config" in fields:
        fields["text_config"] = _saved_config(fields["text_config"], dtype)
    return fields


def _write_json(file: pathlib.Path, content: Any) -> None:
    file.write_text(
        json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8"
    )
