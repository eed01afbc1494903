"""Published models, with random weights."""

import json
import pathlib
import tempfile

from flax import nnx

from benchmarks.common.published_configs import MODELS
from jaxdsa.nnx import new_model


def fresh_model(name, changes=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(MODELS[name] | (changes or {})))
        return new_model(folder, rngs=nnx.Rngs(0), dtype="bfloat16", **options)
