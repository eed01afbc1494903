"""`jaxdsa generate`."""

import argparse
import pathlib

import jax
import numpy as np

from jaxdsa._src.base.device import default_dtype
from jaxdsa._src.checkpoints.model_loading import load_model
from jaxdsa._src.generation.api import complete
from jaxdsa._src.generation.sampling import Sampler
from jaxdsa._src.models.model import LanguageModel
from jaxdsa._src.training.devices import FSDP_AXIS, ONE_RANK, cached_programs, weights_mesh
from jaxdsa._src.training.export import model_of_run
from jaxdsa._src.training.folder import is_run
from jaxdsa._src.training.origin import check_installed
from jaxdsa._src.training.speech import Speech


def run_generation(options: argparse.Namespace) -> None:
    with cached_programs(options.cache), jax.set_mesh(weights_mesh(options.fsdp)):
        key = jax.random.key(options.seed)
        sampler = Sampler.of(options.temperature, options.top_k, options.top_p, key)
        model = _model(options)
        speech, shown = Speech(model, options.trust_remote_code), 0
        if not (prompt := speech.prompt(options.prompt, as_chat=not options.raw)):
            raise ValueError("--prompt is empty, and this model has no token to start with.")

        def show(tokens: np.ndarray, *, is_last: bool = False) -> None:
            nonlocal shown
            text = speech.text(tokens.tolist())
            text = text if is_last else text.rstrip("\ufffd")  # The next token may complete it.
            print(text[shown:], end="\n" * is_last, flush=True)
            shown = max(shown, len(text))

        (written,) = complete(
            model, [prompt], options.max_new_tokens, sampler, speech.stops, show=show
        )
        show(written.tokens, is_last=True)


def _model(options: argparse.Namespace) -> LanguageModel:
    dtype, path = options.dtype or default_dtype(), pathlib.Path(options.model).expanduser()
    if is_run(path):
        return model_of_run(path, options.source, dtype)[0]
    check_installed("A checkpoint's tokenizer", "tune", "transformers", "jinja2")
    placed = {"cp": ONE_RANK, "fsdp_axis": FSDP_AXIS, "revision": options.revision}
    return load_model(options.model, dtype=dtype, param_dtype=dtype, **placed)
