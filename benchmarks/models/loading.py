"""Loading and saving a whole model, beside a plain read and write of its files.

    python -m benchmarks.models.loading MODEL [LAYERS]

The model has a published one's shapes, in bfloat16, and its files stay in the page cache. Beside
each time stands the processor's time over all threads, which other work on the machine moves less.
"""

import pathlib
import shutil
import sys
import tempfile
import time

import jax
import numpy as np
from flax import nnx

from benchmarks.common.measuring import announce, report
from benchmarks.common.published_models import fresh_model
from jaxdsa.nnx import load_model, save_model


def timed(name, function, afterwards=lambda: None):
    """The best of three."""
    times = []
    for _ in range(3):
        start = np.array([time.perf_counter(), time.process_time()])
        jax.block_until_ready(function())
        times.append([time.perf_counter(), time.process_time()] - start)
        afterwards()
    wall, processor = np.min(times, axis=0)
    report(name, f"{wall:8.2f} s, {processor:8.2f} s of the processor")


def write_model(name, changes, folder):
    shapes = nnx.eval_shape(lambda: fresh_model(name, changes, param_dtype="bfloat16"))
    values = np.random.default_rng(0).standard_normal(100_003)
    model = jax.tree.map(lambda x: np.resize(values.astype(x.dtype), x.shape), shapes)
    save_model(model, folder)
    for got, want in zip(*map(jax.tree.leaves, (load_model(folder), model)), strict=True):
        if not np.array_equal(got, want):
            raise SystemExit("The model did not come back as it was saved.")


def main(name, layers=None):
    with tempfile.TemporaryDirectory() as place:
        source, target = pathlib.Path(place, "source"), pathlib.Path(place, "target")
        write_model(name, {} if layers is None else {"num_hidden_layers": int(layers)}, source)
        files = sorted(source.glob("*.safetensors"))
        announce(f"{name}, in {sum(file.stat().st_size for file in files) / 1e9:.1f} GB")
        timed("a plain read", lambda: [np.fromfile(file, np.uint8) for file in files])
        for dtype in "bfloat16", "float32":
            timed(f"load_model as {dtype}", lambda x=dtype: load_model(source, param_dtype=x))
        timed(
            "a plain copy", lambda: shutil.copytree(source, target), lambda: shutil.rmtree(target)
        )
        for dtype in "bfloat16", "float32":
            model = load_model(source, param_dtype=dtype)
            timed(
                f"save_model from {dtype}",
                lambda model=model: save_model(model, target),
                lambda: shutil.rmtree(target),
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
