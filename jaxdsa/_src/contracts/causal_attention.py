"""What a backend of `causal_attention` provides."""

from typing import Any, Protocol

import jax

from jaxdsa._src.contracts.elementwise import ElementwiseBackend
from jaxdsa._src.sequence.selection import Ranges


class CausalAttentionBackend(Protocol):
    """For `query` [B, T, H, D], `key` [B, S, Hk, D] and `value` [B, S, Hk, Dv].

    Each query sees the rows `[start, stop)` of `ranges`, both [B, T], and neither falls from one
    query to the next. Rows that no query sees are finite, and so is all that `backward` is given
    for a query with no rows, apart from its LSE. A `mask` [B, T, S], packed as in
    `sequence/bits.py`, keeps some of those rows.
    """

    @property
    def elementwise(self) -> ElementwiseBackend:
        """For the work of a layer around this operation."""

    def declines(self, dtype: Any, *, key_dim: int, value_dim: int) -> str | None: ...

    def forward(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        ranges: Ranges,
        sinks: jax.Array,
        mask: jax.Array | None = None,
        /,
        *,
        scale: float,
    ) -> tuple[jax.Array, jax.Array]:
        """The output [B, T, H, Dv], and the LSE without the sink. `sinks` is [B, H]."""

    def backward(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        ranges: Ranges,
        d_out: jax.Array,
        lse: jax.Array,
        delta: jax.Array,
        mask: jax.Array | None = None,
        /,
        *,
        scale: float,
        repeatable: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """dQ, dK and dV, summed in float32 and then perhaps rounded. `dS = P * (dP - delta)`."""
