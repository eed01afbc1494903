"""Attention with grouped heads, and with a latent that all heads share. Either may select."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.layers.attention.base import Tokens
from jaxdsa._src.layers.attention.dense_config import (
    GroupedQueryAttentionConfig,
    MultiHeadLatentAttentionConfig,
)
from jaxdsa._src.layers.attention.indexed import IndexedLayer
from jaxdsa._src.layers.attention.latent import LatentLayer
from jaxdsa._src.layers.common.cache import Appending, Slot
from jaxdsa._src.layers.common.head_norms import normalise_heads
from jaxdsa._src.layers.common.layer import AttentionAux, Parts
from jaxdsa._src.layers.common.projection import project
from jaxdsa._src.layers.indexer.selecting import Choice, index_slots
from jaxdsa._src.ops.causal_attention.core import (
    DenseOptions,
    attend_densely,
    attend_to_cache,
    dense_options,
)
from jaxdsa._src.ops.indexer_loss.core import Teacher
from jaxdsa._src.ops.sparse_attention.core import (
    SparseAttentionOptions,
    attend_to_blocks,
    sparse_attention_options,
)
from jaxdsa._src.parallel.exchange import Keys
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.rope import rope_angles, rope_frequencies


class GroupedQueryAttention(IndexedLayer):
    """The attention of Llama and Qwen3, and the full attention of Qwen3-Next and Qwen3.5.

    The input is the block's normalised one, and the residual connection is yours to add. Parameters
    are named as in the published checkpoints. It takes a `GroupedQueryAttentionConfig`, and the
    options of `DeepSeekSparseAttention`. `stage` and `indices` need a config with an `indexer`.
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
    def _widths(self) -> tuple[int, int]:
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

    def _dense_options(self, dtype: Any) -> DenseOptions:
        config, chosen = self.config, (self.implementation, self.repeatable)
        scale, window = config.softmax_scale, config.sliding_window
        return dense_options(dtype, *self._widths, scale, *chosen, window)

    def _sparse_options(self, dtype: Any) -> SparseAttentionOptions:
        config, chosen = self.config, (self.implementation, self.repeatable)
        group = config.num_attention_heads // config.num_key_value_heads
        return sparse_attention_options(dtype, *self._widths, group, config.softmax_scale, *chosen)

    def _attend(self, shards: Shards, tokens: Tokens, plan: Any) -> tuple[jax.Array, AttentionAux]:
        query, rows, gate = self._heads(shards, tokens.x, tokens.positions, plan.dense)
        choice: Any = self.config.indexer and Choice.of(self, shards, tokens, None, plan)

        def attend_sparsely(query: jax.Array, rows: Any) -> tuple[jax.Array, jax.Array]:
            keys = Keys(rows, choice.rows(shards))
            return attend_to_blocks(shards, query, keys, options=plan.attention)

        def selected_lse() -> jax.Array:
            return attend_sparsely(*lax.stop_gradient((query, rows)))[1]

        if plan.is_sparse:
            out, lse = attend_sparsely(query, rows)
        else:
            out, lse = attend_densely(shards, query, rows, tokens.segment_ids, options=plan.dense)
        teacher = Teacher(query, rows[0], lse)
        aux = choice.aux(shards, plan, teacher, selected_lse) if choice else AttentionAux()
        return project(self.o_proj, lax.collapse(gate(out), 2)), aux

    def _slots(self, capacity: int) -> dict[str, Slot]:
        shape = self.config.num_key_value_heads, self.config.head_dim
        slot = Slot.of_rows(capacity, *shape, pattern="B _ H")
        return {"keys": slot, "values": slot} | index_slots(self, capacity)

    def _append(
        self, shards: Shards, x: jax.Array, new: Appending, indices: Any, cached: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux, dict[str, jax.Array]]:
        query, (key, value), gate = self._heads(shards, x, new.positions, plan.dense)
        keys, values = new.written(cached["keys"], key), new.written(cached["values"], value)
        cached, aux = cached | {"keys": keys, "values": values}, AttentionAux()
        seen: Any = new.visible(keys.shape[1], window=plan.dense.window), plan.dense
        if self.config.indexer is not None:
            choice, cached = Choice.in_cache(self, shards, (x, None, indices), new, cached, plan)
            aux = AttentionAux(choice.indices if self._uses_indexer else None)
            seen = (choice.rows(shards), plan.attention) if plan.is_sparse else seen
        out, _ = attend_to_cache(query, keys, values, *seen)
        return project(self.o_proj, lax.collapse(gate(out), 2)), aux, cached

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


class MultiHeadLatentAttention(LatentLayer):
    """The attention of DeepSeek-V3, and the full attention of Kimi Linear.

    It takes a `MultiHeadLatentAttentionConfig`, and is used as `GroupedQueryAttention` is. Only the
    latent is kept for the backward pass, and under `cp` only the latent travels.
    """

    config: MultiHeadLatentAttentionConfig
    _CONFIG = MultiHeadLatentAttentionConfig
