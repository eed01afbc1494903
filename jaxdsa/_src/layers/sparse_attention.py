"""The attention layer of DeepSeek-V3.2 and GLM-5."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.layers.indexer import LightningIndexer
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.ops.attention.core import AttentionOptions, attend, attention_options
from jaxdsa._src.ops.attention.merge import share
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.loss.api import divergence
from jaxdsa._src.ops.loss.terms import LossOptions, Teacher, loss_options
from jaxdsa._src.ops.topk.core import TopkOptions, select_rows, topk_options
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.checks import Shapes, as_indices, check_choice
from jaxdsa._src.sequence.rope import rope_angles, rope_frequencies, rotate
from jaxdsa._src.sequence.selection import Selection
from jaxdsa._src.sequence.varying import varying_like

Stage = Literal["sparse", "warmup", "frozen", "dense"]

_NORM_EPSILON = 1e-6  # In both models, whatever their `rms_norm_eps`.
_SPLIT_BY_HEAD = {"q_b_proj": "_ H", "kv_b_proj": "_ H", "o_proj": "H"}
_PROJECTIONS = (
    *("q_a_proj", "kv_a_proj_with_mqa", *_SPLIT_BY_HEAD),
    *("indexer.wq_b", "indexer.wk", "indexer.weights_proj"),
)


class AttentionAux(NamedTuple):
    """What an attention layer returns beside its output. All are None without an indexer.

    Attributes:
      indices: int32 [B, T, topk]: the selected rows, to share or replay.
      indexer_loss: float32 [B, T]: each token's KL, with no coefficient. None if frozen.
      captured: float32 [B, T], in the warm-up only: the share of the dense attention's weight that
        falls on `indices`, averaged over the heads. 0 on padding.
    """

    indices: jax.Array | None = None
    indexer_loss: jax.Array | None = None
    captured: jax.Array | None = None


class _Plan(NamedTuple):
    """Resolved outside the cached trace, since the choice depends on the device."""

    attention: AttentionOptions
    topk: TopkOptions | None
    loss: LossOptions | None


class DeepSeekSparseAttention(nnx.Module):
    """Multi-head latent attention, in absorbed form, over the keys that an indexer selects.

    The input is the block's normalised one, and the residual connection is yours to add. The
    output gives the indexer no gradient; it learns from `aux.indexer_loss`, which moves nothing
    else. Parameters are named as in the published checkpoints.

    Args:
      config: The sizes.
      dtype: Of the computation; by default that of the input and the parameters together.
        The kernels need bfloat16 or float16.
      param_dtype: Of the parameters.
      cp: With it, all token arrays are stored in its layout.
      implementation: As in `sparse_mla`.
      stage: An attribute that you may change. `"sparse"` attends to the selection, with the sparse
        loss. `"warmup"` attends to all visible keys, with the dense loss, and only the indexer's
        parameters get gradients. `"frozen"` attends to the selection and computes no loss.
        `"dense"` is plain causal attention, and leaves the indexer out.
      kernel_metadata: For each projection that you name (`"q_b_proj"`, `"indexer.wk"`, ...), the
        `kernel_metadata` of its `nnx.Linear`, such as `{"out_sharding": (None, "model")}`.
      rngs: For the initial weights.
    """

    def __init__(
        self,
        config: DeepSeekSparseAttentionConfig,
        *,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        cp: ContextParallel | None = None,
        implementation: Implementation | None = None,
        stage: Stage = "sparse",
        kernel_metadata: Mapping[str, Mapping[str, Any]] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, DeepSeekSparseAttentionConfig):
            raise ValueError(f"config must be a DeepSeekSparseAttentionConfig, got {config!r}.")
        check_choice("stage", stage, get_args(Stage))
        metadata = kernel_metadata or {}
        for name in metadata:
            check_choice("A key of kernel_metadata", name, _PROJECTIONS)
        self.config, self.dtype, self.cp = config, dtype, cp
        self.implementation, self.stage = implementation, stage
        common = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        norm = {"epsilon": _NORM_EPSILON, **common}

        def linear(name: str, inputs: int, outputs: int) -> nnx.Linear:
            own = metadata.get(name, {})
            return nnx.Linear(inputs, outputs, use_bias=False, kernel_metadata=own, **common)

        hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.q_a_proj = linear("q_a_proj", hidden, config.q_lora_rank)
        self.q_a_layernorm = nnx.RMSNorm(config.q_lora_rank, **norm)
        self.q_b_proj = linear("q_b_proj", config.q_lora_rank, heads * (plain + rotary))
        self.kv_a_proj_with_mqa = linear("kv_a_proj_with_mqa", hidden, latent + rotary)
        self.kv_a_layernorm = nnx.RMSNorm(latent, **norm)
        self.kv_b_proj = linear("kv_b_proj", latent, heads * (plain + value))
        self.o_proj = linear("o_proj", heads * value, hidden)
        self.indexer = LightningIndexer(config, linear, **norm) if config.has_indexer else None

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
        elif self.indexer is None and self.stage in ("sparse", "frozen"):
            raise ValueError(
                "This layer has no indexer. Pass indices=aux.indices from the nearest earlier "
                "layer that has one."
            )
        named, structure = jax.tree.flatten_with_path(self)
        owners = tuple(jax.tree_util.keystr(path[:1], simple=True) for path, _ in named)
        parameters = [parameter for _, parameter in named]
        if self.stage == "warmup":
            parameters = [
                parameter if owner == "indexer" else lax.stop_gradient(parameter)
                for owner, parameter in zip(owners, parameters, strict=True)
            ]
        dtype = self.dtype or jnp.result_type(x, *parameters)
        return run_sharded(
            _run_layer,
            self.cp,
            (x.astype(dtype), checked_segment_ids(segment_ids, x), positions, indices, parameters),
            ("B T",) * 4 + ([_SPLIT_BY_HEAD.get(owner, "") for owner in owners],),
            "B T",
            document_offsets,
            structure=structure,
            plan=self._plan(dtype, selects=indices is None),
        )

    @property
    def _uses_indexer(self) -> bool:
        return self.indexer is not None and self.stage != "dense"

    def _plan(self, dtype: Any, *, selects: bool) -> _Plan:
        config, wanted = self.config, self.implementation
        dim, scale = config.kv_lora_rank + config.qk_rope_head_dim, config.softmax_scale
        topk = loss = None
        if self._uses_indexer and selects:
            sizes = config.index_head_dim, config.index_topk
            topk = topk_options(dtype, *sizes, config.index_fp8, wanted)
        if self._uses_indexer and self.stage != "frozen":
            loss = loss_options((dtype, dtype), dim, config.index_head_dim, scale, wanted)
        return _Plan(attention_options(dtype, dim, config.kv_lora_rank, scale, wanted), topk, loss)

    def _on_one_rank(
        self,
        shards: Shards,
        x: jax.Array,
        segment_ids: jax.Array,
        positions: jax.Array | None,
        indices: jax.Array | None,
        plan: _Plan,
    ) -> tuple[jax.Array, AttentionAux]:
        config, real = self.config, segment_ids[..., None] != 0
        x = jnp.where(real, x, 0)  # Padding may hold anything.
        if positions is None:
            positions = shards.coordinates(segment_ids).position
        frequencies = rope_frequencies(config.qk_rope_head_dim, config.rope_theta, config.yarn)
        angles, visible = rope_angles(positions, frequencies), shards.visible_rows(segment_ids)
        key_map, value_map = self._head_maps(shards, x.dtype)
        query_latent = self.q_a_layernorm(self.q_a_proj(x))
        query, kv = self._absorbed_query(query_latent, key_map, angles), self._keys(x, angles)

        indexer = (
            self.indexer(x, query_latent, angles) if self.indexer and self._uses_indexer else None
        )
        if indexer is not None and plan.topk is not None:
            indices = select_rows(shards, *indexer, visible, options=plan.topk)
        elif indices is not None:
            indices = jnp.where(real, indices, -1)
        dense = Selection(ranges=(visible,), longest_ranges=(shards.layout.length,))
        attended = dense if self.stage in ("warmup", "dense") else Selection(indices)
        out, lse = attend(shards, query, kv, attended, options=plan.attention)
        values = jnp.einsum("bthc,chv->bthv", out, value_map)
        y = lax.psum(self.o_proj(lax.collapse(values, 2)), shards.head_axes)
        if indexer is None:
            return y, AttentionAux()

        teacher, loss, captured = lax.stop_gradient(Teacher(query, kv, lse)), None, None
        if plan.loss is not None:
            loss = divergence(shards, indexer, teacher, attended, plan.loss)
        if self.stage == "warmup":
            _, part = attend(shards, *teacher[:2], Selection(indices), options=plan.attention)
            captured = lax.pmean(share(part, teacher.lse).mean(axis=-1), shards.head_axes)
        return y, AttentionAux(indices, loss, captured)

    def _head_maps(self, shards: Shards, dtype: Any) -> list[jax.Array]:
        """From the latent to this rank's keys, and to its values: [latent, head, width]."""
        config = self.config
        width = config.qk_nope_head_dim + config.v_head_dim
        maps = self.kv_b_proj.kernel[...].astype(dtype)
        parts = lax.psum(1, shards.head_axes)
        if (
            config.num_attention_heads % parts
            or maps.shape[1] * parts != config.num_attention_heads * width
        ):
            raise ValueError(
                f"The {config.num_attention_heads} heads must be split evenly over the {parts} "
                f"devices of {shards.head_axes}. Inside your own shard_map, split the outputs of "
                "q_b_proj and kv_b_proj and the inputs of o_proj."
            )
        return jnp.split(maps.reshape(len(maps), -1, width), [config.qk_nope_head_dim], axis=-1)

    def _absorbed_query(
        self, latent: jax.Array, key_map: jax.Array, angles: jax.Array
    ) -> jax.Array:
        _, heads, plain_width = key_map.shape
        query = self.q_b_proj(latent).reshape(*latent.shape[:2], heads, -1)
        plain, rotary = jnp.split(query, [plain_width], axis=-1)
        absorbed = jnp.einsum("bthn,chn->bthc", plain, key_map)
        return jnp.concatenate([absorbed, rotate(rotary, angles)], axis=-1)

    def _keys(self, x: jax.Array, angles: jax.Array) -> jax.Array:
        latent, rotary = jnp.split(self.kv_a_proj_with_mqa(x), [self.config.kv_lora_rank], axis=-1)
        return jnp.concatenate([self.kv_a_layernorm(latent), rotate(rotary, angles)], axis=-1)


def _run_layer(
    shards: Shards, *arguments: Any, structure: Any, plan: _Plan
) -> tuple[jax.Array, AttentionAux]:
    x, segment_ids, positions, indices, parameters = arguments
    # Marked before any cast, so that ranks sum their gradients in the parameters' own type.
    parameters = [varying_like(parameter, x, shards.rank) for parameter in parameters]
    layer = jax.tree.unflatten(structure, parameters)
    return layer._on_one_rank(shards, x, segment_ids, positions, indices, plan)
