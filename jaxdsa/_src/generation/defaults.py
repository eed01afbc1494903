"""What a checkpoint says about sampling."""

import numpy as np

from jaxdsa._src.checkpoints.files import Checkpoint

_GENERATION_CONFIG = "generation_config.json"


def stop_tokens_of(checkpoint: Checkpoint) -> list[int]:
    """The `eos_token_id` of `generation_config.json`, or else of `config.json`."""
    config = checkpoint.read_json("config.json")
    for fields in _generation_config(checkpoint), config, config.get("text_config") or {}:
        if (found := fields.get("eos_token_id")) is not None:
            return [
                token for token in np.ravel(found).tolist() if type(token) is int and token >= 0
            ]
    return []


def _generation_config(checkpoint: Checkpoint) -> dict[str, object]:
    if not checkpoint.file(_GENERATION_CONFIG).is_file():
        return {}
    return checkpoint.read_json(_GENERATION_CONFIG)
