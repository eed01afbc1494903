"""Multi-head latent attention, dense or over an indexer's selection."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.layers.attention.base import AttentionPlan, Tokens
from jaxdsa._src.layers.attention.indexed import IndexedLayer
from jaxdsa._src.layers.common.cache import Appending, Slot
from jaxdsa._src.layers.common.layer import AttentionAux, Parts
from jaxdsa._src.layers.common.projection import merged_kernel, project
from jaxdsa._src.layers.indexer.selecting import Choice, index_slots
from jaxdsa._src.ops.causal_attention.core import (
    DenseOptions,
    attend_densely,
    attend_to_cache,
    dense_options,
)
from jaxdsa._src.ops.indexer_loss.core import Teacher
from jaxdsa._src.ops.latent.core import attend_to_selection
from jaxdsa._src.ops.latent.forms import LatentOptions
from jaxdsa._src.ops.latent.maps import HeadMaps
from jaxdsa._src.ops.remat import keeping_products
from jaxdsa._src.ops.sparse_mla.core import SparseMlaOptions, attend
from jaxdsa._src.parallel.exchange import Exchange, Keys
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.blocks import listed_rows
from jaxdsa._src.sequence.rope import rope_angles, rope_frequencies, rotate_last
from jaxdsa._src.sequence.selection import Selection

# To expand a cached row costs about as much as so many absorbed queries.
WORTH_EXPANDING = 128
# A layer that selects expands its heads up to this width. Wider ones save little.
_WIDEST_EXPANDED = 256


class Latents(NamedTuple):
    """For one rank's tokens and heads. A row of `kv` is a latent, then a key's shared channels."""

    query_latent: jax.Array
    query: jax.Array  # [B, T, H, key width]
    kv: jax.Array  # [B, T, row width]
    maps: HeadMaps

    @property
    def expand(self) -> Any:
        """As `attend_densely` takes it."""
        return jax.tree_util.Partial(HeadMaps.expand, self.maps)

    def attend_to(
        self, shards: Shards, selection: Selection, options: SparseMlaOptions
    ) -> tuple[jax.Array, jax.Array]:
        """The heads' values and the LSE, from absorbed queries."""
        out, lse = attend(shards, self.maps.absorb(self.query), self.kv, selection, options=options)
        return self.maps.values_of(out), lse


class LatentLayer(IndexedLayer):
    _SPLIT_BY_HEAD: ClassVar = {
        **dict.fromkeys(["q_proj", "q_b_proj", "kv_b_proj", "gate_proj"], "_ H"),
        **dict.fromkeys(["o_proj", "sinks"], "H"),
    }

    def _add_projections(self, parts: Parts) -> None:
        config = self.config
        hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        if config.q_lora_rank is None:
            self.q_proj = parts.linear("q_proj", hidden, heads * (plain + rotary))
        else:
            self.q_a_proj = parts.linear("q_a_proj", hidden, config.q_lora_rank)
            self.q_a_layernorm = parts.rms_norm(config.q_lora_rank)
            self.q_b_proj = parts.linear("q_b_proj", config.q_lora_rank, heads * (plain + rotary))
        self.kv_a_proj_with_mqa = parts.linear("kv_a_proj_with_mqa", hidden, latent + rotary)
        self.kv_a_layernorm = parts.rms_norm(latent)
        self.kv_b_proj = parts.linear("kv_b_proj", latent, heads * (plain + value), "matrix")
        self.o_proj = parts.linear("o_proj", heads * value, hidden)
        if config.attn_output_gate:
            self.gate_proj = parts.linear("gate_proj", hidden, heads * value)
        if config.attention_sinks:
            self.sinks = parts.zeros(heads)

    @property
    def _norm_epsilon(self) -> float:
        return self.config.latent_norm_eps

    @property
    def _widths(self) -> tuple[int, int]:
        """Of a row of `kv`, and of its latent."""
        return self.config.kv_lora_rank + self.config.qk_rope_head_dim, self.config.kv_lora_rank

    @property
    def _head_widths(self) -> tuple[int, int]:
        """Of a head's own key and value."""
        return self.config.qk_nope_head_dim + self.config.qk_rope_head_dim, self.config.v_head_dim

    def _dense_options(self, dtype: Any) -> DenseOptions | None:
        if self.config.indexer is not None and max(self._head_widths) > _WIDEST_EXPANDED:
            return None
        (dim, value_dim), scale = self._head_widths, self.config.softmax_scale
        return dense_options(dtype, dim, value_dim, scale, self.implementation, self.repeatable)

    def _latent_options(self, plan: AttentionPlan, rows: jax.Array) -> LatentOptions:
        # Dense attention visits whole tiles, which few queries or short lists would not fill.
        fills_tiles = min(rows.shape[0] * rows.shape[1], rows.shape[2]) >= WORTH_EXPANDING
        expands = fills_tiles and self.config.v_head_dim <= self.config.kv_lora_rank
        dense = plan.dense.backend if plan.dense and expands else None
        finds_targets = plan.loss and self.config.indexer.block_size == 1
        loss = plan.loss.backend if plan.loss and finds_targets else None
        return LatentOptions(plan.attention, dense, loss)

    def _attend(
        self, shards: Shards, tokens: Tokens, plan: AttentionPlan
    ) -> tuple[jax.Array, AttentionAux]:
        x, ids = tokens.x, tokens.segment_ids
        found = self._latents(shards, x, tokens.positions)
        choice = self.config.indexer and Choice.of(self, shards, tokens, found.query_latent, plan)
        absorbed, kv, rows = found.maps.absorb(found.query), found.kv, shards.visible_rows(ids)
        visible = Selection(ranges=(rows,), longest_ranges=(shards.layout.length,))
        attended = _listed(shards, choice) if plan.is_sparse else visible
        if not plan.is_sparse and plan.dense is not None:
            out, lse = attend_densely(
                shards, found.query, kv, ids, expand=found.expand, options=plan.dense
            )
            teacher = Teacher(found.query, kv, lse, found.expand)
        elif attended.indices is None or Exchange(shards, Keys(kv, attended)).in_parts:
            out, lse = found.attend_to(shards, attended, plan.attention)
            teacher = Teacher(absorbed, kv, lse)
        else:
            keys = Keys(kv, dataclasses.replace(visible, indices=attended.indices))
            options = self._latent_options(plan, attended.indices)
            out, lse, targets = attend_to_selection(shards, found.query, keys, found.maps, options)
            teacher = Teacher(absorbed, kv, lse, log_targets=targets)
            # Or XLA leaves this gradient for last, and holds `out` through the backward pass.
            self.o_proj, out = lax.optimization_barrier((self.o_proj, out))

        def selected_lse() -> jax.Array:
            return lax.stop_gradient(found).attend_to(
                shards, _listed(shards, choice), plan.attention
            )[1]

        aux = choice.aux(shards, plan, teacher, selected_lse) if choice else AttentionAux()
        return self._output(x, out, lse), aux

    def _slots(self, capacity: int) -> dict[str, Slot]:
        return {"latents": Slot.of_rows(capacity, self._widths[0])} | index_slots(self, capacity)

    def _plan_to_append(self, dtype: Any, *, selects: bool) -> AttentionPlan:
        plan = super()._plan_to_append(dtype, selects=selects)
        return plan._replace(attention=self._sparse_options(dtype))

    def _append(
        self, shards: Shards, x: jax.Array, new: Appending, indices: Any, cached: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux, dict[str, jax.Array]]:
        found, aux = self._latents(shards, x, new.positions), AttentionAux()
        found = found._replace(kv=new.written(cached["latents"], found.kv))
        cached, rows = cached | {"latents": found.kv}, found.kv.shape[1]
        attended = Selection(ranges=(new.visible(rows),), longest_ranges=(rows,))
        if self.config.indexer is not None:
            inputs = x, found.query_latent, indices
            choice, cached = Choice.in_cache(self, shards, inputs, new, cached, plan)
            aux = AttentionAux(choice.indices if self._uses_indexer else None)
            attended = _listed(shards, choice) if plan.is_sparse else attended
        if plan.is_sparse or plan.dense is None or x.shape[1] < WORTH_EXPANDING:
            out, lse = found.attend_to(shards, attended, plan.attention)
        else:
            key, value = found.expand(found.kv)
            out, lse = attend_to_cache(found.query, key, value, attended.ranges[0], plan.dense)
        return self._output(x, out, lse), aux, cached

    def _output(self, x: jax.Array, out: jax.Array, lse: jax.Array) -> jax.Array:
        if self.config.attention_sinks:
            out *= jax.nn.sigmoid(lse - self.sinks[...][None, None])[..., None]
        if self.config.attn_output_gate:
            out *= jax.nn.sigmoid(project(self.gate_proj, x)).reshape(out.shape)
        return project(self.o_proj, lax.collapse(out, 2).astype(x.dtype))

    def _latents(self, shards: Shards, x: jax.Array, positions: jax.Array) -> Latents:
        config, angles = self.config, None
        if config.rope_theta is not None:
            frequencies = rope_frequencies(config.qk_rope_head_dim, config.rope_theta, config.yarn)
            angles = rope_angles(positions, frequencies)
        key_map, value_map = self._head_maps(shards, x.dtype)
        if config.q_lora_rank is None:
            query_latent, query = x, project(self.q_proj, x)
        else:
            query_latent = _normalised(self.q_a_layernorm, project(self.q_a_proj, x))
            query = project(self.q_b_proj, query_latent)
        query = rotate_last(query.reshape(*x.shape[:2], *key_map.shape[1:]), angles)
        latent, shared = jnp.split(project(self.kv_a_proj_with_mqa, x), [len(value_map)], axis=-1)
        latent = _normalised(self.kv_a_layernorm, latent)
        kv = jnp.concatenate([latent, rotate_last(shared, angles)], axis=-1)
        return Latents(query_latent, query, kv, HeadMaps(key_map, value_map))

    def _head_maps(self, shards: Shards, dtype: Any) -> tuple[jax.Array, jax.Array]:
        config, maps = self.config, merged_kernel("kv_b_proj", self.kv_b_proj).astype(dtype)
        plain, rotary = config.qk_nope_head_dim, config.qk_rope_head_dim
        width = plain + config.v_head_dim
        heads = self._own_share(shards, "heads", config.num_attention_heads, width, maps.shape[1])
        key_map, value_map = jnp.split(maps.reshape(-1, heads, width), [plain], axis=-1)
        # The shared channels pass through an identity: joining them on would copy all heads.
        passing = jnp.pad(jnp.eye(rotary, dtype=dtype), ((len(maps), 0), (plain, 0)))
        return jnp.pad(key_map, ((0, rotary), (0, 0), (0, rotary))) + passing[:, None], value_map


def _normalised(norm: Any, x: jax.Array) -> jax.Array:
    return keeping_products(type(norm).__call__, norm, x)


def _listed(shards: Shards, choice: Choice) -> Selection:
    return Selection(listed_rows(choice.rows(shards))[:, :, 0])
