"""The attention layer of DeepSeek-V3.2 and GLM-5."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.layers.attention_base import AttentionLayer, Plan, Stage, Tokens
from jaxdsa._src.layers.base import AttentionAux, KernelMetadata, Parts
from jaxdsa._src.layers.cache import Appending, Slot
from jaxdsa._src.layers.cached_keys import cached_keys, key_slots, written_keys
from jaxdsa._src.layers.indexer import LightningIndexer
from jaxdsa._src.layers.latent import WORTH_EXPANDING, LatentLayer
from jaxdsa._src.layers.projections import project
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.ops.attention.core import attend
from jaxdsa._src.ops.dense.core import DenseOptions, attend_densely, dense_options
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.latent.core import attend_to_selection
from jaxdsa._src.ops.latent.forms import LatentOptions
from jaxdsa._src.ops.loss.core import Teacher
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.parallel.exchange import Exchange, Keys
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Selection

# Heads are expanded up to this width. Wider ones save little over the absorbed form.
_WIDEST_EXPANDED = 256


class DeepSeekSparseAttention(LatentLayer, AttentionLayer):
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
      repeatable: An attribute that you may change. As in `sparse_mla`, and for the indexer's loss.
      kernel_metadata: For each projection that you name (`"q_b_proj"`, `"indexer.wk"`, ...), the
        `kernel_metadata` of its `nnx.Linear`, such as `{"out_sharding": (None, "model")}`.
      rngs: For the initial weights.
    """

    config: DeepSeekSparseAttentionConfig
    _CONFIG = DeepSeekSparseAttentionConfig

    def __init__(
        self,
        config: DeepSeekSparseAttentionConfig,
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
        parts = Parts(dtype, param_dtype, rngs, kernel_metadata or {}, config.latent_norm_eps)
        self._add_projections(parts)
        self.indexer = LightningIndexer(config, parts) if config.has_indexer else None
        parts.check_metadata_was_used()

    def _check_indices(self, *, given: bool) -> None:
        if not given and self.indexer is None and self.stage in ("sparse", "frozen"):
            raise ValueError(
                "This layer has no indexer. Pass indices=aux.indices from the nearest earlier "
                "layer that has one."
            )

    def _dense_options(self, dtype: Any) -> DenseOptions | None:
        if max(self._head_widths) > _WIDEST_EXPANDED:
            return None
        (dim, value_dim), scale = self._head_widths, self.config.softmax_scale
        return dense_options(dtype, dim, value_dim, scale, self.implementation, self.repeatable)

    def _latent_options(self, plan: Plan, indices: jax.Array) -> LatentOptions:
        # Dense attention visits whole tiles, which few queries or short lists would not fill.
        fills_tiles = min(indices.shape[0] * indices.shape[1], indices.shape[2]) >= WORTH_EXPANDING
        expands = fills_tiles and self.config.v_head_dim <= self.config.kv_lora_rank
        dense = plan.dense.backend if plan.dense and expands else None
        return LatentOptions(plan.attention, dense, plan.loss.backend if plan.loss else None)

    def _attend(self, shards: Shards, tokens: Tokens, plan: Plan) -> tuple[jax.Array, AttentionAux]:
        x, ids = tokens.x, tokens.segment_ids
        found = self._latents(shards, x, tokens.positions)
        indexer = self.indexer(x, found.query_latent, found.angles) if self._uses_indexer else None
        visible = Selection(
            ranges=(shards.visible_rows(ids),), longest_ranges=(shards.layout.length,)
        )
        indices, attended, scores = plan.choose_keys(shards, indexer, visible, tokens.indices)
        absorbed, kv = found.absorbed_query, found.kv
        if plan.stage in ("warmup", "dense") and plan.dense is not None:
            out, lse = attend_densely(
                shards, found.query, kv, ids, expand=found.expand, options=plan.dense
            )
            teacher = Teacher(found.query, kv, lse, found.expand)
        elif attended.indices is None or Exchange(shards, Keys(kv, attended)).in_parts:
            out, lse = attend(shards, absorbed, kv, attended, options=plan.attention)
            out, teacher = found.maps.values_of(out), Teacher(absorbed, kv, lse)
        else:
            keys = Keys(kv, dataclasses.replace(visible, indices=indices))
            options = self._latent_options(plan, attended.indices)
            out, lse, targets = attend_to_selection(shards, found.query, keys, found.maps, options)
            teacher = Teacher(found.query, kv, lse, log_targets=targets, scores=scores)
        y = project(self.o_proj, lax.collapse(out, 2))
        if indexer is None:
            return y, AttentionAux()
        return y, plan.aux(shards, indexer, teacher, absorbed, indices, attended)

    def _slots(self, capacity: int) -> dict[str, Slot]:
        slots = {"latents": Slot.of_rows(capacity, self._widths[0])}
        if self.indexer is not None:
            slots |= key_slots(
                "index_keys", capacity, self.config.index_head_dim, self.config.index_fp8
            )
        return slots

    def _append(
        self, shards: Shards, x: jax.Array, new: Appending, indices: Any, cached: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux, dict[str, jax.Array]]:
        found, indexer = self._latents(shards, x, new.positions), None
        cached = cached | {"latents": new.written(cached["latents"], found.kv)}
        found, rows = found._replace(kv=cached["latents"]), cached["latents"].shape[1]
        if self.indexer is not None:
            indexer = self.indexer(x, found.query_latent, found.angles)
            cached |= written_keys(cached, "index_keys", indexer.key, new.written)
            indexer = indexer._replace(key=cached_keys(cached, "index_keys"))
        visible = Selection(ranges=(new.visible(rows),), longest_ranges=(rows,))
        indices, attended, _ = plan.choose_keys(shards, indexer, visible, indices)
        if attended.indices is None:
            out = found.attend_to_all(shards, visible.ranges[0], plan.attention, plan.dense)
        else:
            out = found.attend_to(shards, attended, plan.attention)
        aux = AttentionAux(indices if self._uses_indexer else None)
        return project(self.o_proj, lax.collapse(out, 2)), aux, cached
