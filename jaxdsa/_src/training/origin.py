"""The checkpoint that a run starts from, and how it is known again."""

import dataclasses
import hashlib
import importlib.util
import os

from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.training.settings import Settings

_OF_A_FOLDER = "sample:"
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def check_installed(purpose: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ValueError(f"{purpose} needs {missing[0]}: pip install 'jaxdsa[{extra}]'")


def open_source(settings: Settings, saved: Settings | None) -> tuple[Checkpoint, Settings]:
    """The settings come back with a source that is found from anywhere, and its exact revision."""
    assert settings.source is not None
    wanted = settings.revision
    if saved and wanted == saved.revision and _is_sample(wanted) != os.path.isdir(settings.source):
        wanted = None  # The comparison below gives the better message.
    checkpoint = Checkpoint.in_folder_or_on_hub(
        settings.source, None if _is_sample(wanted) else wanted
    )
    source = checkpoint.name if checkpoint.commit else os.path.abspath(checkpoint.name)
    revision = checkpoint.commit or _sampled(checkpoint, has_weights=not settings.random_weights)
    if saved and revision != saved.revision:
        raise ValueError(
            f"The run began from {saved.source} at revision {saved.revision}, and {source} is at "
            f"{revision}. Give the same weights with --from."
        )
    return checkpoint, dataclasses.replace(settings, source=source, revision=revision)


def _is_sample(revision: str | None) -> bool:
    return (revision or "").startswith(_OF_A_FOLDER)


def _sampled(checkpoint: Checkpoint, *, has_weights: bool) -> str:
    """A hash of the config, and of pieces of each shard: all of them would take minutes."""
    digest = hashlib.sha256(repr(sorted(checkpoint.read_json("config.json").items())).encode())
    shards = {file for files in checkpoint.shards.values() for file in files} if has_weights else ()
    for shard in sorted(shards):
        with checkpoint.file(shard).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return _OF_A_FOLDER + digest.hexdigest()[:16]
