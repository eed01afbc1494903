"""The dense attention layers: with grouped heads, and with a latent that all heads share."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.layers.base import AttentionAux, KernelMetadata, Parts
from jaxdsa._src.layers.cache import Appending, CachingLayer, Slot
from jaxdsa._src.layers.dense_config import (
    GroupedQueryAttentionConfig,
    MultiHeadLatentAttentionConfig,
)
from jaxdsa._src.layers.head_norms import normalise_heads
from jaxdsa._src.layers.latent import LatentLayer
from jaxdsa._src.layers.projections import project
from jaxdsa._src.ops.attention.core import attention_options
from jaxdsa._src.ops.dense.core import DenseOptions, attend_densely, attend_to_ranges, dense_options
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.rope import rope_angles, rope_frequencies


class DenseLayer(CachingLayer):
    """A subclass makes its parts in `_add_projections`, and gives its heads in `_attend`."""

    o_proj: nnx.Linear

    def __init__(
        self,
        config: Any,
        *,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        cp: ContextParallel | None = None,
        implementation: Implementation | None = None,
        repeatable: bool = False,
        kernel_metadata: KernelMetadata | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(config, dtype, cp, implementation)
        self.repeatable = repeatable
        parts = Parts(dtype, param_dtype, rngs, kernel_metadata or {}, self._norm_epsilon)
        self._add_projections(parts)
        parts.check_metadata_was_used()

    def __call__(
        self,
        x: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        document_offsets: jax.Array | None = None,
    ) -> tuple[jax.Array, AttentionAux]:
        """Returns the output [B, T, hidden], which is 0 on padding, and an empty `AttentionAux`.

        Args:
          x: [B, T, hidden].
          segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
          positions: [B, T], for the rotation alone. By default they restart with each document.
          document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
        """
        self._check_input(x, positions)
        return self._on_all_ranks(x, segment_ids, positions, document_offsets, self._options)

    def _options(self, dtype: Any) -> DenseOptions:
        scale, window = self.config.softmax_scale, getattr(self.config, "sliding_window", None)
        chosen = self.implementation, self.repeatable
        return dense_options(dtype, *self._head_widths, scale, *chosen, window)

    def _on_one_rank(
        self, shards: Shards, x: jax.Array, segment_ids: jax.Array, per_token: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux]:
        positions = shards.coordinates(segment_ids).position if per_token is None else per_token
        out = self._attend(shards, x, segment_ids, positions, plan)
        return project(self.o_proj, lax.collapse(out, 2)), AttentionAux()

    @property
    def _norm_epsilon(self) -> float:
        raise NotImplementedError

    @property
    def _head_widths(self) -> tuple[int, int]:
        raise NotImplementedError

    def _add_projections(self, parts: Parts) -> None:
        raise NotImplementedError

    def _attend(
        self, shards: Shards, x: jax.Array, ids: jax.Array, positions: jax.Array, plan: DenseOptions
    ) -> jax.Array:
        """[B, T, H, Dv]."""
        raise NotImplementedError


class GroupedQueryAttention(DenseLayer):
    """The attention of Llama and Qwen3, and the full attention of Qwen3-Next and Qwen3.5.

    The input is the block's normalised one, and the residual connection is yours to add. Parameters
    are named as in the published checkpoints. It takes a `GroupedQueryAttentionConfig`, and the
    options of `DeepSeekSparseAttention` but for `stage`.
    """

    config: GroupedQueryAttentionConfig
    _CONFIG = GroupedQueryAttentionConfig
    _SPLIT_BY_HEAD: ClassVar = {
        **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "_ H"),
        "o_proj": "H",
    }

    @property
    def _norm_epsilon(self) -> float:
        return self.config.rms_norm_eps

    @property
    def _head_widths(self) -> tuple[int, int]:
        return self.config.head_dim, self.config.head_dim

    def _add_projections(self, parts: Parts) -> None:
        config, hidden, dim = self.config, self.config.hidden_size, self.config.head_dim
        queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
        self.q_proj = parts.linear("q_proj", hidden, queries * (1 + config.attn_output_gate))
        self.k_proj = parts.linear("k_proj", hidden, keys)
        self.v_proj = parts.linear("v_proj", hidden, keys)
        self.o_proj = parts.linear("o_proj", queries, hidden)
        if config.qk_norm is not None:
            norm = parts.rms_norm if config.qk_norm == "plain" else parts.zero_centered_norm
            self.q_norm, self.k_norm = norm(dim), norm(dim)

    def _attend(
        self, shards: Shards, x: jax.Array, ids: jax.Array, positions: jax.Array, plan: DenseOptions
    ) -> jax.Array:
        query, keys, gate = self._heads(shards, x, positions, plan)
        return gate(attend_densely(shards, query, keys, ids, options=plan)[0])

    def _slots(self, capacity: int) -> dict[str, Slot]:
        shape = self.config.num_key_value_heads, self.config.head_dim
        return dict.fromkeys(["keys", "values"], Slot.of_rows(capacity, *shape, pattern="B _ H"))

    def _plan_to_append(self, dtype: Any, *, selects: bool) -> DenseOptions:
        return self._options(dtype)

    def _append(
        self, shards: Shards, x: jax.Array, new: Appending, indices: Any, cached: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux, dict[str, jax.Array]]:
        query, (key, value), gate = self._heads(shards, x, new.positions, plan)
        keys, values = new.written(cached["keys"], key), new.written(cached["values"], value)
        visible = new.visible(keys.shape[1], window=plan.window)
        out = gate(attend_to_ranges(query, keys, values, visible, plan)[0])
        y = project(self.o_proj, lax.collapse(out, 2))
        return y, AttentionAux(), {"keys": keys, "values": values}

    def _heads(
        self, shards: Shards, x: jax.Array, positions: jax.Array, plan: DenseOptions
    ) -> tuple[Any, Any, Any]:
        """The queries, the keys and values, and what is done to the attention's output."""
        config, dim = self.config, self.config.head_dim
        query, key, value = (project(part, x) for part in (self.q_proj, self.k_proj, self.v_proj))
        self._own_share(shards, "key heads", config.num_key_value_heads, dim, key.shape[2])
        query = query.reshape(*x.shape[:2], -1, dim * (1 + config.attn_output_gate))
        query, gate = jnp.split(query, [dim], axis=-1)
        key, value = (part.reshape(*x.shape[:2], -1, dim) for part in (key, value))
        frequencies = rope_frequencies(config.rotary_dim, config.rope_theta, config.rope_scaling)
        angles = rope_angles(positions, frequencies)
        rotation = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=2) * config.rope_amplitude
        query, key = (
            normalise_heads(
                plan.backend.elementwise, getattr(self, name, None), part, rotation=rotation
            )
            for name, part in (("q_norm", query), ("k_norm", key))
        )

        def gated(out: jax.Array) -> jax.Array:
            return out * jax.nn.sigmoid(gate) if config.attn_output_gate else out

        return query, (key, value), gated


class MultiHeadLatentAttention(LatentLayer, DenseLayer):
    """The attention of DeepSeek-V3, and the full attention of Kimi Linear.

    It takes a `MultiHeadLatentAttentionConfig`, and is used as `GroupedQueryAttention` is. Only the
    latent is kept for the backward pass, and under `cp` only the latent travels.
    """

    config: MultiHeadLatentAttentionConfig
    _CONFIG = MultiHeadLatentAttentionConfig

    @property
    def _norm_epsilon(self) -> float:
        return self.config.latent_norm_eps

    def _attend(
        self, shards: Shards, x: jax.Array, ids: jax.Array, positions: jax.Array, plan: DenseOptions
    ) -> jax.Array:
        found = self._latents(shards, x, positions)
        return attend_densely(
            shards, found.query, found.kv, ids, expand=found.expand, options=plan
        )[0]

    def _slots(self, capacity: int) -> dict[str, Slot]:
        return {"latents": Slot.of_rows(capacity, self._widths[0])}

    def _plan_to_append(self, dtype: Any, *, selects: bool) -> Any:
        scale, wanted = self.config.softmax_scale, self.implementation
        return attention_options(dtype, *self._widths, scale, wanted, False), self._options(dtype)

    def _append(
        self, shards: Shards, x: jax.Array, new: Appending, indices: Any, cached: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux, dict[str, jax.Array]]:
        found = self._latents(shards, x, new.positions)
        found = found._replace(kv=new.written(cached["latents"], found.kv))
        out = found.attend_to_all(shards, new.visible(found.kv.shape[1]), *plan)
        return project(self.o_proj, lax.collapse(out, 2)), AttentionAux(), {"latents": found.kv}
