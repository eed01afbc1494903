"""What a backend of `indexer_topk` provides."""

from typing import Any, Protocol, TypeVar

import jax

Best = TypeVar("Best")


class IndexerTopkBackend(Protocol[Best]):
    """`Best` is a pytree of the backend's own: each query's best keys so far."""

    def declines(self, dtype: Any, *, index_dim: int) -> str | None: ...

    def nothing_selected(self, query: jax.Array, topk: int, /) -> Best: ...

    def select(
        self,
        query: jax.Array,
        key: jax.Array,
        weights: jax.Array,
        key_scales: jax.Array | None,
        slots: tuple[jax.Array, jax.Array],
        key_rows: jax.Array,
        best: Best | None,
        /,
        *,
        topk: int,
        keeps_scores: bool = False,
    ) -> Best:
        """The best of `best` and of the keys in each query's range of `slots`.

        `key_rows` [B, S] ascends, and gives the rows that name the keys and break ties.
        `key_scales` [B, S] comes with FP8 keys. With one index head, `key` may be blocks
        [B, S, size, E]: a block scores its largest product, with neither ReLU nor weights.
        """

    def ascending_rows(self, best: Best, /, *, topk: int, merged: bool) -> jax.Array:
        """[B, T, topk], with -1 at the end. `merged` says that `select` was given a `best`."""

    def ascending_scores(self, best: Best, /) -> jax.Array:
        """Those of the rows, after one `select` that `keeps_scores`. Arbitrary for row -1."""
