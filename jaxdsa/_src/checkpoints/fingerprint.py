"""Knowing a checkpoint again, wherever its files have moved."""

import concurrent.futures
import hashlib
import json
import os
from collections.abc import Sequence

from jaxdsa._src.checkpoints.files import ADAPTER_WEIGHTS, Checkpoint
from jaxdsa._src.checkpoints.folders import ADAPTER_CONFIG, CONFIG
from jaxdsa._src.checkpoints.tensors.entries import Listed

_BUDGET = 2**31  # Bytes that are read at most, which takes a few seconds.
_PIECE = 2**14
_MOST_PIECES = 64
_THREADS = 16  # They wait for the disk, and a network's disk needs many requests at once.


def fingerprint(checkpoint: Checkpoint, *, has_weights: bool = True) -> str:
    """A hash of the config, of every tensor, and of any adapter. On the hub, a commit stands in.

    Up to the budget, all bytes count. Beyond it, small tensors such as norms still count whole,
    and each large one counts by evenly spread pieces. How the tensors are sharded does not count.
    """
    described: dict[str, object] = {"commit": checkpoint.base.commit}
    tensors: list[Listed] = []
    if checkpoint.base.commit is None:
        described["config"] = checkpoint.read_json(CONFIG)
        if has_weights:
            for name, shards in sorted(checkpoint.shards.items()):
                tensors += [checkpoint.listed(name, shard) for shard in shards]
    if checkpoint.adapter is not None and has_weights:
        config = checkpoint.read_json(ADAPTER_CONFIG)
        config.pop("base_model_name_or_path", None)  # The base may move too.
        described["adapter"] = config
        if (file := checkpoint.adapter.file(ADAPTER_WEIGHTS)).is_file():
            tensors += sorted(checkpoint.header(file).values())

    allowance = _allowance([tensor.size for tensor in tensors])
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        for part in threads.map(lambda tensor: _hash_of(tensor, allowance), tensors):
            digest.update(part)
    return "content:" + digest.hexdigest()[:32]


def _allowance(sizes: Sequence[int]) -> int:
    """The bytes to read of any one tensor. What small tensors do not need goes to the large."""
    left = _BUDGET
    for done, size in enumerate(sorted(sizes)):
        share = left // (len(sizes) - done)
        if size > share:
            return max(share, 2 * _PIECE)
        left -= size
    return _BUDGET


def _hash_of(tensor: Listed, allowance: int) -> bytes:
    if tensor.size <= allowance or len(tensor.shape) < 2:
        length = 2**20
        starts = list(range(0, tensor.size, length))
    else:
        count = min(allowance // _PIECE, _MOST_PIECES)
        length = allowance // count
        starts = [(tensor.size - length) * n // (count - 1) for n in range(count)]
    digest = hashlib.sha256(json.dumps([tensor.name, tensor.type_name, tensor.shape]).encode())
    with tensor.file.open("rb") as file:
        for start in starts:
            size = min(length, tensor.size - start)
            digest.update(os.pread(file.fileno(), size, tensor.offset + start))
    return digest.digest()
