"""One rank's attention of grouped heads to selected rows. Its gradient rule is the dense one."""

import dataclasses

import jax
from jax.typing import DTypeLike

from jaxdsa._src.contracts.sparse_attention import SparseAttentionBackend
from jaxdsa._src.ops.causal_attention.core import attend_to_keys
from jaxdsa._src.ops.implementation import Implementation, choose
from jaxdsa._src.ops.sparse_attention import xla
from jaxdsa._src.parallel.exchange import Exchange, Keys
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Selection

LARGEST_BLOCK = 128
_XLA: SparseAttentionBackend = xla


@dataclasses.dataclass(frozen=True)
class SparseAttentionOptions:
    scale: float
    backend: SparseAttentionBackend
    repeatable: bool

    def exchange(self, shards: Shards, keys: Keys) -> Exchange:
        return Exchange(shards, keys)

    def for_backend(self, selection: Selection) -> Selection:
        return selection


def sparse_attention_options(
    dtype: DTypeLike,
    dim: int,
    value_dim: int,
    group: int,
    scale: float,
    implementation: Implementation | None,
    repeatable: bool,
) -> SparseAttentionOptions:
    backend = choose(
        "sparse_attention",
        implementation,
        _XLA,
        lambda kernels: kernels.grouped,
        lambda backend: backend.declines(dtype, key_dim=dim, value_dim=value_dim, group=group),
    )
    return SparseAttentionOptions(scale, backend, bool(repeatable))


attend_to_blocks = jax.named_scope("sparse_attention")(attend_to_keys)
