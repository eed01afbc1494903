"""The passes over residual streams with which a hyper-connection reads them."""

from typing import NamedTuple, Protocol

import jax
from jax.typing import DTypeLike


class GradientTerms(NamedTuple):
    """The streams' gradient is `d_later + shares * d_read + d_products @ matrix - along * streams`.

    All but `shares` and `along`, which are float32, have the streams' type.
    """

    streams: jax.Array  # [B, T, n, C]
    d_later: jax.Array | None  # As `streams`: from whatever else uses them.
    shares: jax.Array  # [B, T, n]
    d_read: jax.Array  # [B, T, C]
    d_products: jax.Array  # [B, T, K]
    matrix: jax.Array  # [K, n * C]
    along: jax.Array  # [B, T]


class StreamReadingBackend(Protocol):
    """Each sums in float32."""

    def declines(self, dtype: DTypeLike, /) -> str | None: ...

    def products_and_squares(
        self, flat: jax.Array, matrix: jax.Array, /
    ) -> tuple[jax.Array, jax.Array]:
        """`flat` [B, T, D] times each row of `matrix` [K, D], and each token's sum of squares."""

    def streams_gradient(self, terms: GradientTerms, /) -> jax.Array: ...
