"""Checkpoint folders made from the layers in `tests/data`."""

import json

from safetensors.numpy import load_file, save_file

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
