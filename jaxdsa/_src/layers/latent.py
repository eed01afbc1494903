"""Multi-head latent attention's projections, which the dense and the sparse layer share."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.layers.base import Layer, Parts
from jaxdsa._src.layers.projections import merged_kernel, project
from jaxdsa._src.ops.attention.core import AttentionOptions, attend
from jaxdsa._src.ops.dense.core import DenseOptions, attend_to_ranges
from jaxdsa._src.ops.latent.maps import HeadMaps
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.rope import rope_angles, rope_frequencies, rotate_last
from jaxdsa._src.sequence.selection import Ranges, Selection

# To expand a cached row costs about as much as so many absorbed queries.
WORTH_EXPANDING = 128


class Latents(NamedTuple):
    """For one rank's tokens and heads. A row of `kv` is a latent, then a key's shared channels."""

    angles: Any  # None without rotation.
    query_latent: jax.Array
    query: jax.Array  # [B, T, H, key width]
    kv: jax.Array  # [B, T, row width]
    maps: HeadMaps

    @property
    def expand(self) -> Any:
        """As `attend_densely` takes it."""
        return jax.tree_util.Partial(HeadMaps.expand, self.maps)

    @property
    def absorbed_query(self) -> jax.Array:
        return self.maps.absorb(self.query)

    def attend_to(
        self, shards: Shards, selection: Selection, options: AttentionOptions
    ) -> jax.Array:
        out, _ = attend(shards, self.absorbed_query, self.kv, selection, options=options)
        return self.maps.values_of(out)

    def attend_to_all(
        self,
        shards: Shards,
        visible: Ranges,
        absorbed: AttentionOptions,
        dense: DenseOptions | None,
    ) -> jax.Array:
        """Where `kv` is a cache."""
        if dense is not None and self.query.shape[1] >= WORTH_EXPANDING:
            key, value = self.expand(self.kv)
            return attend_to_ranges(self.query, key, value, visible, dense)[0]
        everything = Selection(ranges=(visible,), longest_ranges=(self.kv.shape[1],))
        return self.attend_to(shards, everything, absorbed)


class LatentLayer(Layer):
    _SPLIT_BY_HEAD: ClassVar = {
        **dict.fromkeys(["q_proj", "q_b_proj", "kv_b_proj"], "_ H"),
        "o_proj": "H",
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
        self.kv_b_proj = parts.linear("kv_b_proj", latent, heads * (plain + value))
        self.o_proj = parts.linear("o_proj", heads * value, hidden)

    @property
    def _widths(self) -> tuple[int, int]:
        """Of a row of `kv`, and of its latent."""
        return self.config.kv_lora_rank + self.config.qk_rope_head_dim, self.config.kv_lora_rank

    @property
    def _head_widths(self) -> tuple[int, int]:
        """Of a head's own key and value."""
        return self.config.qk_nope_head_dim + self.config.qk_rope_head_dim, self.config.v_head_dim

    def _latents(self, shards: Shards, x: jax.Array, positions: jax.Array) -> Latents:
        config, angles = self.config, None
        if config.rope_theta is not None:
            frequencies = rope_frequencies(config.qk_rope_head_dim, config.rope_theta, config.yarn)
            angles = rope_angles(positions, frequencies)
        key_map, value_map = self._head_maps(shards, x.dtype)
        if config.q_lora_rank is None:
            query_latent, query = x, project(self.q_proj, x)
        else:
            query_latent = self.q_a_layernorm(project(self.q_a_proj, x))
            query = project(self.q_b_proj, query_latent)
        query = rotate_last(query.reshape(*x.shape[:2], *key_map.shape[1:]), angles)
        latent, shared = jnp.split(project(self.kv_a_proj_with_mqa, x), [len(value_map)], axis=-1)
        kv = jnp.concatenate([self.kv_a_layernorm(latent), rotate_last(shared, angles)], axis=-1)
        return Latents(angles, query_latent, query, kv, HeadMaps(key_map, value_map))

    def _head_maps(self, shards: Shards, dtype: Any) -> tuple[jax.Array, jax.Array]:
        config, maps = self.config, merged_kernel("kv_b_proj", self.kv_b_proj).astype(dtype)
        plain, rotary = config.qk_nope_head_dim, config.qk_rope_head_dim
        width = plain + config.v_head_dim
        heads = self._own_share(shards, "heads", config.num_attention_heads, width, maps.shape[1])
        key_map, value_map = jnp.split(maps.reshape(-1, heads, width), [plain], axis=-1)
        # The shared channels pass through an identity: joining them on would copy all heads.
        passing = jnp.pad(jnp.eye(rotary, dtype=dtype), ((len(maps), 0), (plain, 0)))
        return jnp.pad(key_map, ((0, rotary), (0, 0), (0, rotary))) + passing[:, None], value_map
