"""The model of a saved run, and `jaxdsa export`."""

import argparse
import dataclasses
import pathlib
from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.checkpoints import writing
from jaxdsa._src.checkpoints.model_saving import save_model
from jaxdsa._src.models.model import LanguageModel, ModelOptions
from jaxdsa._src.training.blueprint import Blueprint, model_config
from jaxdsa._src.training.devices import FSDP_AXIS, ONE_RANK, weights_mesh
from jaxdsa._src.training.folder import read_folder
from jaxdsa._src.training.origin import open_source
from jaxdsa._src.training.settings import Progress


def run_export(options: argparse.Namespace) -> None:
    writing.check_destination(options.folder, is_new=True, advice="Export to a new folder.")
    with jax.set_mesh(weights_mesh(None)):
        model, progress = model_of_run(options.run, options.source, "float32", needs_source=True)
        # In the source's types, most of a short run's updates would be rounded away.
        is_wide = progress.settings.param_dtype == "float32"
        save_model(model, options.folder, dtype=options.dtype or ("float32" if is_wide else None))
    print(f"{options.folder} holds the model after step {progress.step}.")


def model_of_run(
    path: pathlib.Path, source: str | None, dtype: Any, *, needs_source: bool = False
) -> tuple[LanguageModel, Progress]:
    """At its last checkpoint, split over the mesh. Depths that its source lacks are left out."""
    with read_folder(path) as folder:
        if (progress := folder.progress()) is None:
            raise ValueError(f"{path} holds no checkpoint yet.")
        settings, checkpoint = progress.settings, None
        if settings.source is not None:
            moved = dataclasses.replace(settings, source=source or settings.source)
            checkpoint, settings = open_source(moved, settings)
        elif needs_source:
            raise ValueError(f"{path} began without --from, so transformers has no such model.")
        origin, config = model_config(settings, checkpoint)
        options = ModelOptions(
            dtype=jnp.dtype(dtype),
            param_dtype=jnp.dtype(settings.param_dtype),
            cp=ONE_RANK,
            implementation=None,
            fsdp_axes=(FSDP_AXIS,),
        )
        whole = Blueprint(settings, origin, config, options, remat=False)
        own = dataclasses.replace(settings, mtp_depth=config.mtp_depth)
        kept = whole if own == settings else Blueprint(own, origin, config, options, remat=False)
        wanted = {"parameters": kept.learning()}
        arrays = folder.restore(progress.step, wanted, whole.config)["parameters"]
    # Random weights that never learnt were drawn among all the depths.
    arrays |= whole.first_arrays([name for name in kept.shapes if name not in arrays])
    is_dense = progress.step <= settings.dense_steps + settings.warmup_steps
    return kept.model(arrays, "dense" if is_dense else "frozen"), progress
