"""`jaxdsa preview`."""

import itertools
import json
import pathlib
from typing import Annotated, Final

from cyclopts import Parameter, validators

from jaxdsa._src.checkpoints.runs.formats import is_run
from jaxdsa._src.checkpoints.runs.reading import newest_step
from jaxdsa._src.checkpoints.runs.settings import Settings
from jaxdsa._src.checkpoints.runs.source import open_source
from jaxdsa._src.commands.config_file import ConfigFile
from jaxdsa._src.training.config import Config
from jaxdsa._src.training.inputs import Inputs, prepare_inputs
from jaxdsa._src.training.reports.documents import LEGEND, marked
from jaxdsa._src.training.settings import settings_for

_DEFAULTS = Config()
_SPLITS: Final = "training", "held_out"


def preview(
    config: Annotated[Config, Parameter(name="*")] = _DEFAULTS,
    *,
    config_file: ConfigFile = None,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    count: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 3,
) -> None:
    """It takes all the options of train, and reads no weights.

    Args:
      as_json: Write every document as a line of JSON, and nothing else.
      count: How many documents of each split to show as text.
    """
    settings = settings_for(config, _saved_settings(config))
    checkpoint = None if settings.source is None else open_source(settings)
    inputs = prepare_inputs(config, settings, checkpoint, shows_progress=True)
    if as_json:
        _print_json(inputs)
    else:
        _print_text(inputs, count)


def _saved_settings(config: Config) -> Settings | None:
    """A run that would be resumed keeps its rows' length and its chat template."""
    if config.out is None or not is_run(run := pathlib.Path(config.out)):
        return None
    with newest_step(run) as saved:
        return None if saved is None else saved.progress.settings


def _print_json(inputs: Inputs) -> None:
    for split in _SPLITS:
        for document in inputs.dataset.documents(split):
            tokens, trained = document.tokens.tolist(), document.trained.tolist()
            print(json.dumps({"split": split, "tokens": tokens, "trained": trained}))


def _print_text(inputs: Inputs, count: int) -> None:
    print(*inputs.dataset.describe(), LEGEND, sep="\n")
    for split in _SPLITS:
        documents = itertools.islice(inputs.dataset.documents(split), count)
        for number, document in enumerate(documents, start=1):
            size = f"{len(document.tokens):,} tokens, {document.trained.sum():,} trained on"
            print(f"\n--- {split.replace('_', '-')} document {number}: {size}")
            print(marked(document, inputs.tokenizer))
