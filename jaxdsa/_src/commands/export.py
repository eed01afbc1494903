"""`jaxdsa export`."""

from typing import Annotated

import jax
import jax.numpy as jnp
from cyclopts import Parameter

from jaxdsa._src.checkpoints import writing
from jaxdsa._src.checkpoints.adapter_saving import save_adapter
from jaxdsa._src.checkpoints.model_saving import save_model
from jaxdsa._src.checkpoints.runs.model import model_of_run
from jaxdsa._src.commands.storage_errors import storage_errors_reported_once
from jaxdsa._src.training.config import FloatName
from jaxdsa._src.training.devices import options_for_weights_mesh, weights_mesh
from jaxdsa._src.training.options import as_folder


def export(
    run: str,
    folder: str,
    /,
    *,
    adapter: bool = False,
    source: Annotated[str | None, Parameter(name="--from")] = None,
    dtype: FloatName | None = None,
) -> None:
    """The run may still be going.

    Args:
      run: The --out of jaxdsa train.
      folder: It must be new, or empty.
      adapter: Write only the adapters, as PEFT does, and do not merge them.
      source: The run's source, if it has moved.
      dtype: Of the merged weights. Default: float32 if the run's was, else the source's.
    """
    run_folder, destination = as_folder("RUN", run), as_folder("FOLDER", folder)
    if adapter and dtype is not None:
        raise ValueError("--dtype does not go with --adapter, whose factors stay in float32.")
    writing.check_destination(destination, is_new=True, advice="Export to a new folder.")
    with jax.set_mesh(weights_mesh(None)):
        with storage_errors_reported_once():
            model, progress = model_of_run(
                run_folder,
                options_for_weights_mesh(jnp.dtype("float32")),
                keeps_param_dtype=True,
                mtp="published",
                moved_source=source,
            )
        if model.source is None:
            raise ValueError(f"{run} began without --from, so transformers has no such model.")
        if adapter:
            save_adapter(model, destination)
        else:
            is_wide = progress.settings.param_dtype == "float32"
            save_model(model, destination, dtype=dtype or ("float32" if is_wide else None))
    print(
        f"{destination} holds the {'adapters' if adapter else 'model'} after step {progress.step}."
    )
