"""What the attention layers share: their call and their stages."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.base.checks import as_indices, check_choice
from jaxdsa._src.layers.common.cache import Cache, CachingLayer
from jaxdsa._src.layers.common.layer import AttentionAux
from jaxdsa._src.layers.indexer.config import MaxIndexerConfig
from jaxdsa._src.ops.causal_attention.core import DenseOptions
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.indexer_loss.core import IndexVectors, LossOptions, loss_options
from jaxdsa._src.ops.indexer_topk.core import TopkOptions, select_rows, topk_options
from jaxdsa._src.ops.sparse_mla.core import sparse_mla_options
from jaxdsa._src.ops.sparse_mla.merge import share
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Selection, only_visible

Stage = Literal["sparse", "warmup", "frozen", "dense"]
# A filter, for `wrt` and `nnx.DiffState`: what learns in the warm-up.
indexer_parameters = nnx.All(nnx.Param, nnx.PathContains("indexer"))


class Tokens(NamedTuple):
    """One rank's input. Padding holds zeros and lists no rows."""

    x: jax.Array
    segment_ids: jax.Array
    positions: jax.Array
    indices: jax.Array | None


class AttentionPlan(NamedTuple):
    """What a call does."""

    stage: Stage
    attention: Any  # The options for a selection, if the layer can attend to one.
    dense: DenseOptions | None  # If the heads can be expanded.
    topk: TopkOptions | None
    loss: LossOptions | None

    @property
    def is_sparse(self) -> bool:
        return self.stage in ("sparse", "frozen")

    def choose_keys(
        self,
        shards: Shards[Any],
        indexer: IndexVectors | None,
        visible: Selection,
        given: jax.Array | None,
    ) -> tuple[jax.Array | None, Selection, jax.Array | None]:
        """The indices, what the attention reads in this stage, and any scores for the loss."""
        scores, wanted = None, self.stage == "sparse" and self.loss is not None
        indices = None if given is None else only_visible(given, *visible.ranges[0])
        if indexer is not None and self.topk is not None:
            indices, scores = select_rows(
                shards, *indexer, visible.ranges[0], options=self.topk, with_scores=wanted
            )
        attended = Selection(indices) if self.is_sparse else visible
        return indices, attended, scores

    def captured(self, shards: Shards[Any], selected_lse: Callable[[], Any], whole: Any) -> Any:
        """In the warm-up, the selection's share of a softmax whose LSE is `whole`."""
        if self.stage != "warmup":
            return None
        shares = share(selected_lse(), lax.stop_gradient(whole))
        # Expanded heads round differently.
        return lax.pmean(jnp.minimum(shares, 1).mean(axis=-1), shards.head_axes)


class AttentionLayer(CachingLayer):
    """A subclass has an `indexer`, which may be None, and does one rank's work in `_attend`."""

    indexer: Any

    def __init__(
        self,
        config: Any,
        dtype: Any,
        cp: ContextParallel | None,
        implementation: Implementation | None,
        stage: Stage,
        repeatable: bool,
    ) -> None:
        check_choice("stage", stage, get_args(Stage))
        super().__init__(config, dtype, cp, implementation)
        self.stage, self.repeatable = stage, repeatable

    def __call__(
        self,
        x: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        indices: jax.Array | None = None,
        document_offsets: jax.Array | None = None,
    ) -> tuple[jax.Array, AttentionAux]:
        """Returns the output [B, T, hidden], which is 0 on padding, and an `AttentionAux`.

        Args:
          x: [B, T, hidden].
          segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
          positions: [B, T], for the rotation alone. By default they restart with each document.
          indices: [B, T, K]. As in `AttentionAux`, in place of the layer's own selection. A row
            outside the query's document or after the query is ignored, and `checking_mode` reports
            it. The two dense stages still attend to every key.
          document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
        """
        indices = self._checked_indices(x, positions, indices)
        plan_for = functools.partial(self._plan, selects=indices is None)
        return self._on_all_ranks(x, segment_ids, (positions, indices), document_offsets, plan_for)

    def extend(
        self, x: jax.Array, cache: Cache, lengths: Any = None, *, indices: jax.Array | None = None
    ) -> tuple[jax.Array, AttentionAux, Cache]:
        """As in every layer. `indices`, given or returned, count from the cache's first row."""
        return self._extend(x, cache, lengths, self._checked_indices(x, None, indices))

    def _checked_indices(self, x: jax.Array, positions: Any, indices: Any) -> jax.Array | None:
        check_choice("stage", self.stage, get_args(Stage))
        shapes = self._check_input(x, positions)
        if indices is not None:
            shapes.check("indices", indices, "B T K", "integer")
        self._check_indices(given=indices is not None)
        return None if indices is None else as_indices(indices)

    def _plan_to_append(self, dtype: Any, *, selects: bool) -> AttentionPlan:
        return self._plan(dtype, selects=selects)._replace(loss=None)

    @property
    def _stage(self) -> Stage:
        return self.stage

    @property
    def _index_config(self) -> Any:
        """An `IndexerConfig`, or None if the layer is dense in every stage."""
        raise NotImplementedError

    @property
    def _uses_indexer(self) -> bool:
        return self.indexer is not None and self.stage != "dense"

    @property
    def _widths(self) -> tuple[int, int]:
        """Of a key and of its value."""
        raise NotImplementedError

    def _check_indices(self, *, given: bool) -> None:
        raise NotImplementedError

    def _learns(self, submodule: str) -> bool:
        return self._stage != "warmup" or submodule == "indexer"

    def _on_one_rank(
        self,
        shards: Shards,
        x: jax.Array,
        segment_ids: jax.Array,
        per_token: Any,
        plan: AttentionPlan,
    ) -> tuple[jax.Array, AttentionAux]:
        positions, indices = per_token
        if positions is None:
            positions = shards.coordinates(segment_ids).position
        if indices is not None:
            indices = jnp.where(segment_ids[..., None] != 0, indices, -1)
        return self._attend(shards, Tokens(x, segment_ids, positions, indices), plan)

    def _attend(
        self, shards: Shards, tokens: Tokens, plan: AttentionPlan
    ) -> tuple[jax.Array, AttentionAux]:
        raise NotImplementedError

    def _plan(self, dtype: Any, *, selects: bool) -> AttentionPlan:
        index, wanted, topk, loss = self._index_config, self.implementation, None, None
        if self._uses_indexer and selects:
            topk = topk_options(dtype, index.head_dim, index.slots, index.fp8, wanted)
        if self._uses_indexer and self.stage != "frozen":
            sizes = self._widths[0], index.head_dim, self.config.softmax_scale
            loss = loss_options((dtype, dtype), *sizes, wanted, self.repeatable)
            if index.block_size > 1 or isinstance(index, MaxIndexerConfig):
                loss = loss.over_blocks(index.block_size)
        attention = index and self._sparse_options(dtype)
        return AttentionPlan(self._stage, attention, self._dense_options(dtype), topk, loss)

    def _sparse_options(self, dtype: Any) -> Any:
        scale = self.config.softmax_scale
        return sparse_mla_options(dtype, *self._widths, scale, self.implementation, self.repeatable)

    def _dense_options(self, dtype: Any) -> DenseOptions | None:
        return None
