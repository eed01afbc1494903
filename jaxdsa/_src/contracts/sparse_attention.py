"""What a backend of `sparse_attention` provides."""

from typing import Any, Protocol

import jax

from jaxdsa._src.sequence.selection import Selection


class SparseAttentionBackend(Protocol):
    """As `CausalAttentionBackend`, for a selection from `rows_of_blocks`, all of whose rows exist.

    Ranges with one start belong to one block. The rows that a whole block would hold are finite.
    """

    def declines(self, dtype: Any, *, key_dim: int, value_dim: int, group: int) -> str | None: ...

    def forward(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        selection: Selection,
        sinks: jax.Array,
        /,
        *,
        scale: float,
    ) -> tuple[jax.Array, jax.Array]: ...

    def backward(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        selection: Selection,
        d_out: jax.Array,
        lse: jax.Array,
        delta: jax.Array,
        /,
        *,
        scale: float,
        repeatable: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array]: ...
