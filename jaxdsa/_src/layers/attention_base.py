"""What the attention layers share: their call, their stages, and the way onto each rank."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.ops.attention.core import AttentionOptions, attend, attention_options
from jaxdsa._src.ops.attention.merge import share
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.loss.api import divergence
from jaxdsa._src.ops.loss.terms import Indexer, LossOptions, Teacher, loss_options
from jaxdsa._src.ops.topk.core import TopkOptions, select_rows, topk_options
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.checks import Shapes, as_indices, check_choice
from jaxdsa._src.sequence.selection import Selection
from jaxdsa._src.sequence.varying import varying_like

Stage = Literal["sparse", "warmup", "frozen", "dense"]
KernelMetadata = Mapping[str, Mapping[str, Any]]


class AttentionAux(NamedTuple):
    """What an attention layer returns beside its output. All are None without an indexer.

    Attributes:
      indices: int32 [B, T, topk]: the selected rows, to share or replay.
      indexer_loss: float32 [B, T]: each token's KL, with no coefficient. None if frozen.
      captured: float32 [B, T], in the warm-up only: of the weight that a head gives to the rows
        that could be selected, the share on `indices`; the mean over heads, and 0 with no rows.
    """

    indices: jax.Array | None = None
    indexer_loss: jax.Array | None = None
    captured: jax.Array | None = None


class Tokens(NamedTuple):
    """One rank's input. Padding holds zeros and lists no rows."""

    x: jax.Array
    segment_ids: jax.Array
    positions: jax.Array
    indices: jax.Array | None


class Plan(NamedTuple):
    """What a call does. Made outside the cached trace, since it depends on the device."""

    stage: Stage
    attention: AttentionOptions
    topk: TopkOptions | None
    loss: LossOptions | None

    def choose_keys(
        self,
        shards: Shards[Any],
        indexer: Indexer | None,
        visible: Selection,
        given: jax.Array | None,
    ) -> tuple[jax.Array | None, Selection]:
        """The indices, and what the attention reads in this stage."""
        indices = given
        if indexer is not None and self.topk is not None:
            indices = select_rows(shards, *indexer, visible.ranges[0], options=self.topk)
        return indices, visible if self.stage in ("warmup", "dense") else Selection(indices)

    def aux(
        self,
        shards: Shards[Any],
        indexer: Indexer,
        teacher: Teacher,
        indices: jax.Array | None,
        attended: Selection,
        *,
        has_other_keys: bool,
    ) -> AttentionAux:
        """`has_other_keys`: the teacher's LSE also covers keys that the indexer does not rank."""
        loss = captured = None
        if self.loss is not None:
            loss = divergence(shards, indexer, teacher, attended, self.loss)
        if self.stage == "warmup":
            query, kv, whole = lax.stop_gradient(teacher)
            if has_other_keys:
                _, whole = attend(shards, query, kv, attended, options=self.attention)
            _, part = attend(shards, query, kv, Selection(indices), options=self.attention)
            captured = lax.pmean(share(part, whole).mean(axis=-1), shards.head_axes)
        return AttentionAux(indices, loss, captured)


@dataclasses.dataclass
class Parts:
    """Makes a layer's submodules with its types, and hands each projection its metadata."""

    dtype: Any
    param_dtype: Any
    rngs: nnx.Rngs
    metadata: KernelMetadata
    epsilon: float
    names: list[str] = dataclasses.field(default_factory=list)

    def linear(self, name: str, inputs: int, outputs: int) -> nnx.Linear:
        self.names.append(name)
        own = self.metadata.get(name, {})
        return nnx.Linear(inputs, outputs, use_bias=False, kernel_metadata=own, **self._common())

    def rms_norm(self, width: int) -> nnx.RMSNorm:
        return nnx.RMSNorm(width, epsilon=self.epsilon, **self._common())

    def layer_norm(self, width: int) -> nnx.LayerNorm:
        return nnx.LayerNorm(width, epsilon=self.epsilon, use_fast_variance=False, **self._common())

    def zeros(self, *shape: int) -> nnx.Param:
        return nnx.Param(jnp.zeros(shape, self.param_dtype))

    def check_metadata_was_used(self) -> None:
        """One mapping may serve a whole model, so names within parts that a layer lacks pass."""
        lacking = {"indexer", "compressor"} - {name.split(".")[0] for name in self.names}
        for name in self.metadata:
            if name.split(".")[0] not in lacking:
                check_choice("A key of kernel_metadata", name, self.names)

    def _common(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "param_dtype": self.param_dtype, "rngs": self.rngs}


class AttentionLayer(nnx.Module):
    """A subclass has a `config` and an `indexer`, and does one rank's work in `_on_one_rank`."""

    config: Any
    indexer: Any
    _SPLIT_BY_HEAD: ClassVar[dict[str, str]]  # Patterns of `run_sharded`, by submodule.

    def __init__(
        self,
        dtype: Any,
        cp: ContextParallel | None,
        implementation: Implementation | None,
        stage: Stage,
    ) -> None:
        check_choice("stage", stage, get_args(Stage))
        self.dtype, self.cp, self.implementation, self.stage = dtype, cp, implementation, stage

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
          indices: [B, T, K]. Used as they are, in place of the layer's own selection. The two dense
            stages still attend to every key.
          document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
        """
        check_choice("stage", self.stage, get_args(Stage))
        shapes = Shapes()
        shapes.check("x", x, "B T hidden")
        if x.shape[2] != self.config.hidden_size:
            raise ValueError(f"x must be [B, T, {self.config.hidden_size}], got {x.shape}.")
        if positions is not None:
            shapes.check("positions", positions, "B T", "integer")
        if indices is not None:
            shapes.check("indices", indices, "B T K", "integer")
            indices = as_indices(indices)
        self._check_indices(given=indices is not None)
        named, structure = jax.tree.flatten_with_path(self)
        owners = [jax.tree_util.keystr(path[:1], simple=True) for path, _ in named]
        parameters = [
            lax.stop_gradient(value) if self.stage == "warmup" and owner != "indexer" else value
            for owner, (_, value) in zip(owners, named, strict=True)
        ]
        dtype = self.dtype or jnp.result_type(x, *parameters)
        return run_sharded(
            _run_layer,
            self.cp,
            (x.astype(dtype), checked_segment_ids(segment_ids, x), positions, indices, parameters),
            ("B T",) * 4 + ([self._SPLIT_BY_HEAD.get(owner, "") for owner in owners],),
            "B T",
            document_offsets,
            structure=structure,
            plan=self._plan(dtype, selects=indices is None),
        )

    @property
    def _uses_indexer(self) -> bool:
        return self.indexer is not None and self.stage != "dense"

    @property
    def _widths(self) -> tuple[int, int]:
        """Of a key and of its value."""
        raise NotImplementedError

    def _check_indices(self, *, given: bool) -> None:
        raise NotImplementedError

    def _on_one_rank(
        self, shards: Shards, tokens: Tokens, plan: Plan
    ) -> tuple[jax.Array, AttentionAux]:
        """The output of this rank's heads."""
        raise NotImplementedError

    def _plan(self, dtype: Any, *, selects: bool) -> Plan:
        config, wanted = self.config, self.implementation
        (dim, value_dim), scale = self._widths, config.softmax_scale
        topk = loss = None
        if self._uses_indexer and selects:
            sizes = config.index_head_dim, config.index_topk
            topk = topk_options(dtype, *sizes, config.index_fp8, wanted)
        if self._uses_indexer and self.stage != "frozen":
            loss = loss_options((dtype, dtype), dim, config.index_head_dim, scale, wanted)
        return Plan(self.stage, attention_options(dtype, dim, value_dim, scale, wanted), topk, loss)

    def _own_share(self, shards: Shards, what: str, count: int, width: int, held: int) -> int:
        """How many of `count` heads or groups, of `width` channels each, are this rank's."""
        parts = lax.psum(1, shards.head_axes)
        if count % parts or held * parts != count * width:
            raise ValueError(
                f"The {count} {what} must be split evenly over the {parts} devices of "
                f"{shards.head_axes}. Inside your own shard_map, split these parameters by head: "
                f"{', '.join(self._SPLIT_BY_HEAD)}."
            )
        return count // parts


def _run_layer(
    shards: Shards, *arguments: Any, structure: Any, plan: Plan
) -> tuple[jax.Array, AttentionAux]:
    x, segment_ids, positions, indices, parameters = arguments
    # Marked before any cast, so that ranks sum their gradients in the parameters' own type.
    parameters = [varying_like(parameter, x, shards.rank) for parameter in parameters]
    real = segment_ids[..., None] != 0
    tokens = Tokens(
        jnp.where(real, x, 0),
        segment_ids,
        shards.coordinates(segment_ids).position if positions is None else positions,
        None if indices is None else jnp.where(real, indices, -1),
    )
    y, aux = jax.tree.unflatten(structure, parameters)._on_one_rank(shards, tokens, plan)
    return lax.psum(y, shards.head_axes), aux
