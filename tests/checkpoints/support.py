"""Checkpoint folders made from the layers in `tests/data`."""

import json

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import load_file, save_file

from jaxdsa._src.models.arrays import arrays_of
from jaxdsa.nnx import add_lora, save_model
from tests.models.configs import tiny_model, write_config
from tests.support import DATA


def save(folder, case="v32", edit=lambda tensors: tensors, **changes):
    config = json.loads((DATA / case / "config.json").read_text()) | changes
    config = {name: value for name, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    tensors = list(edit(load_file(DATA / case / "weights.safetensors")).items())
    for part in range(2):
        save_file(dict(tensors[part::2]), folder / f"model-{part}.safetensors")
    return folder


def as_layer(number):
    return lambda tensors: {
        name.replace(".0.", f".{number}."): value for name, value in tensors.items()
    }


def write_index(folder, **more):
    shards = sorted(folder.glob("*.safetensors"))
    where = {name: file.name for file in shards for name in load_file(file)} | more
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return folder


def with_adapters(model, rank, size=0.15, **options):
    """As if they were trained. The factors are drawn on the host, which compiles nothing."""

    def adapted(model):
        model = jax.tree.map(lambda x: x, model)
        add_lora(model, rank, rngs=nnx.Rngs(0), **options)
        return model

    random, own = np.random.default_rng(1), arrays_of(model)
    shapes = jax.eval_shape(adapted, model)
    arrays = [
        size * random.standard_normal(like.shape, np.float32)
        if ".lora_" in name
        else own[name.replace(".base_module.", ".")]
        for name, like in arrays_of(shapes).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), arrays)


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: x for file in files for name, x in load_file(file).items()}


def stored_model(place, family, edit=lambda x: x, changes=None, **more):
    """Gives a model, and a folder with its tensors as `edit` leaves them."""
    save_model(model := tiny_model(place, family, changes), place / "plain")
    folder = write_config(place / "edited", family, **changes or {}, **more)
    save_file(edit(tensors_in(place / "plain")), folder / "model.safetensors")
    return model, folder
