"""What a backend of the experts' grouped products provides."""

from typing import Any, NamedTuple, Protocol

import jax

ROW_TILE = 128


class ExpertTiles(NamedTuple):
    """Rows are sorted by expert, and each expert's are padded with zeros to whole tiles."""

    expert: Any  # [B, tiles]: whose rows a tile holds, or -1.
    first_tile: Any  # [B, E]
    tiles: Any  # [B, E]


class ExpertsBackend(Protocol):
    """Tiles of no expert may hold anything, in arguments and in results."""

    def declines(self, dtype: Any) -> str | None: ...

    def product(
        self, rows: jax.Array, kernels: jax.Array, groups: ExpertTiles, /, *, transposed: bool
    ) -> jax.Array:
        """[B, M, K] times each row's matrix of [B, E, K, N], or of [B, E, N, K] `transposed`."""

    def kernel_gradients(
        self, rows: jax.Array, d_out: jax.Array, groups: ExpertTiles, /
    ) -> jax.Array:
        """[B, E, K, N], from [B, M, K] and [B, M, N]. It is summed in float32."""
