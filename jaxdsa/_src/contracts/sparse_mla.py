"""What a backend of `sparse_mla` provides."""

from typing import Any, Protocol

import jax

from jaxdsa._src.sequence.selection import Selection


class SparseMlaBackend(Protocol):
    """For `query` [B, T, H, D], `kv` [B, S, D] and the output's `inverse_angles` [B, T, pairs]."""

    def declines(
        self, dtype: Any, *, key_dim: int, value_dim: int, rotates: bool
    ) -> str | None: ...

    def forward(
        self,
        query: jax.Array,
        kv: jax.Array,
        selection: Selection,
        sinks: jax.Array,
        inverse_angles: jax.Array | None,
        /,
        *,
        scale: float,
        value_dim: int,
    ) -> tuple[jax.Array, jax.Array]:
        """The output [B, T, H, Dv], and the LSE without the sink. `sinks` is [B, H]."""

    def forward_with_targets(
        self,
        query: jax.Array,
        kv: jax.Array,
        indices: jax.Array,
        /,
        *,
        scale: float,
        value_dim: int,
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """For a list and no sinks. It also gives the loss's `log_targets`, if that saves work."""

    def backward(
        self,
        query: jax.Array,
        kv: jax.Array,
        selection: Selection,
        d_out: jax.Array,
        out: jax.Array | None,
        lse: jax.Array,
        delta: jax.Array,
        inverse_angles: jax.Array | None,
        /,
        *,
        scale: float,
        repeatable: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """dQ, dKV in float32, and `d_out . out`, which is 0 without `out`.

        `dS = P * (dP - delta - d_out . out)`, where `lse` normalises P.
        """
