"""One rank's attention of grouped heads to selected rows. Its gradient rule is the dense one."""

import dataclasses
from typing import Any

import jax

from jaxdsa._src.contracts.grouped import GroupedBackend
from jaxdsa._src.ops.dense.core import attend_to_keys
from jaxdsa._src.ops.grouped import xla
from jaxdsa._src.ops.implementation import Implementation, choose
from jaxdsa._src.parallel.exchange import Exchange, Keys
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Selection

LARGEST_BLOCK = 128
_XLA: GroupedBackend = xla


@dataclasses.dataclass(frozen=True)
class GroupedOptions:
    scale: float
    backend: GroupedBackend
    repeatable: bool

    def exchange(self, shards: Shards[Any], keys: Keys) -> Exchange:
        return Exchange(shards, keys)

    def for_backend(self, selection: Selection) -> Selection:
        return selection


def grouped_options(
    dtype: Any,
    dim: int,
    value_dim: int,
    group: int,
    scale: float,
    implementation: Implementation | None,
    repeatable: bool,
) -> GroupedOptions:
    backend = choose(
        "sparse_attention",
        implementation,
        _XLA,
        lambda kernels: kernels.grouped,
        lambda backend: backend.declines(dtype, key_dim=dim, value_dim=value_dim, group=group),
    )
    return GroupedOptions(scale, backend, bool(repeatable))


attend_to_blocks = jax.named_scope("sparse_attention")(attend_to_keys)
