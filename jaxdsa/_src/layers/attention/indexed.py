"""What the layers share whose config may give them an indexer."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxdsa._src.layers.attention.base import AttentionLayer, Stage
from jaxdsa._src.layers.common.layer import KernelMetadata, Parts
from jaxdsa._src.layers.indexer.modules import new_indexer
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel


class IndexedLayer(AttentionLayer):
    """A subclass makes its parts in `_add_projections`."""

    o_proj: nnx.Linear

    def __init__(
        self,
        config: Any,
        *,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        cp: ContextParallel | None = None,
        implementation: Implementation | None = None,
        stage: Stage = "sparse",
        repeatable: bool = False,
        kernel_metadata: KernelMetadata | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(config, dtype, cp, implementation, stage, repeatable)
        parts = Parts(dtype, param_dtype, rngs, kernel_metadata or {}, self._norm_epsilon)
        self._add_projections(parts)
        self.indexer = new_indexer(config, parts)
        parts.check_metadata_was_used()

    @property
    def borrows_indices(self) -> bool:
        return self.indexer is None and self._stage in ("sparse", "frozen")

    @property
    def _stage(self) -> Stage:
        return "dense" if self.config.indexer is None else self.stage

    @property
    def _index_config(self) -> Any:
        return self.config.indexer

    @property
    def _norm_epsilon(self) -> float:
        raise NotImplementedError

    def _add_projections(self, parts: Parts) -> None:
        raise NotImplementedError

    def _check_indices(self, *, given: bool) -> None:
        if given and self.config.indexer is None:
            raise ValueError("This layer's config has no indexer: drop indices.")
        if not given and self.borrows_indices:
            raise ValueError(
                "This layer has no indexer. Pass indices=aux.indices from the nearest earlier "
                "layer that has one."
            )
