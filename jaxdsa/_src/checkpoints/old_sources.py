"""A source as the saved runs of formats 1 and 2 read it. They go on with that same model."""

import hashlib
import os
from typing import Any

from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.checkpoints.folders import CONFIG, INDEX, SINGLE_SHARD
from jaxdsa._src.models.families import family_and_fields
from jaxdsa._src.models.rope_fields import CONTEXT, ORIGINAL_CONTEXT, rope_of
from jaxdsa._src.sequence.rope import Yarn

_SAMPLES, _SAMPLE_BYTES = 256, 4096


def sampled_hash(checkpoint: Checkpoint, *, has_weights: bool) -> str:
    """What those runs stored to know a folder again: its config, and pieces of each shard."""
    plain, folder = Checkpoint(checkpoint.base), checkpoint.base.path
    digest = hashlib.sha256(repr(sorted(plain.read_json(CONFIG).items())).encode())
    shards: set[str] = set()
    if has_weights and (folder / INDEX).exists() and not (folder / SINGLE_SHARD).exists():
        shards = {file for files in plain.shards.values() for file in files}
    elif has_weights:
        shards = {path.name for path in folder.glob("[!.]*.safetensors")}
    for shard in sorted(shards):
        with (folder / shard).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return "sample:" + digest.hexdigest()[:16]


def as_old_runs_read(checkpoint: Checkpoint) -> Checkpoint:
    """They ignored an adapter beside the weights, and `rope_scaling` beside `rope_parameters`."""
    return _OldReading(checkpoint.base)


def old_yarn(checkpoint: Checkpoint, factor: float) -> Yarn:
    """Their factor always counted from the original context, even if that shortened it."""
    whole = checkpoint.read_json(CONFIG)
    with checkpoint.blaming(CONFIG):
        fields = family_and_fields(whole)[1]
        rope = rope_of(fields)
        length = rope.get(ORIGINAL_CONTEXT) or fields[CONTEXT]
        mscale = rope.get("mscale_all_dim") or 0.0
    return Yarn(factor=factor, original_length=length, mscale_all_dim=mscale)


class _OldReading(Checkpoint):
    def read_json(self, name: str) -> dict[str, Any]:
        content = super().read_json(name)
        if name == CONFIG:
            fields = content.get("text_config") or content
            if fields.get("rope_parameters"):
                fields.pop("rope_scaling", None)
        return content
