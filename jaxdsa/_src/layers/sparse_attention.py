"""The attention layer of DeepSeek-V3.2 and GLM-5."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.layers.attention_base import AttentionLayer, Plan, Stage, Tokens
from jaxdsa._src.layers.base import AttentionAux, KernelMetadata, Parts
from jaxdsa._src.layers.indexer import LightningIndexer
from jaxdsa._src.layers.projections import merged_kernel, project, project_groups
from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.ops.attention.core import attend
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.loss.core import Teacher
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.rope import rope_angles, rope_frequencies, rotate, rotate_last
from jaxdsa._src.sequence.selection import Selection


class DeepSeekSparseAttention(AttentionLayer):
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
    _SPLIT_BY_HEAD: ClassVar = {"q_b_proj": "_ H", "kv_b_proj": "_ H", "o_proj": "H"}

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
        hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.q_a_proj = parts.linear("q_a_proj", hidden, config.q_lora_rank)
        self.q_a_layernorm = parts.rms_norm(config.q_lora_rank)
        self.q_b_proj = parts.linear("q_b_proj", config.q_lora_rank, heads * (plain + rotary))
        self.kv_a_proj_with_mqa = parts.linear("kv_a_proj_with_mqa", hidden, latent + rotary)
        self.kv_a_layernorm = parts.rms_norm(latent)
        self.kv_b_proj = parts.linear("kv_b_proj", latent, heads * (plain + value))
        self.o_proj = parts.linear("o_proj", heads * value, hidden)
        self.indexer = LightningIndexer(config, parts) if config.has_indexer else None
        parts.check_metadata_was_used()

    @property
    def _widths(self) -> tuple[int, int]:
        return self.config.kv_lora_rank + self.config.qk_rope_head_dim, self.config.kv_lora_rank

    def _check_indices(self, *, given: bool) -> None:
        if not given and self.indexer is None and self.stage in ("sparse", "frozen"):
            raise ValueError(
                "This layer has no indexer. Pass indices=aux.indices from the nearest earlier "
                "layer that has one."
            )

    def _attend(self, shards: Shards, tokens: Tokens, plan: Plan) -> tuple[jax.Array, AttentionAux]:
        config, x = self.config, tokens.x
        frequencies = rope_frequencies(config.qk_rope_head_dim, config.rope_theta, config.yarn)
        angles = rope_angles(tokens.positions, frequencies)
        key_map, value_map = self._head_maps(shards, x.dtype)
        query_latent = self.q_a_layernorm(project(self.q_a_proj, x))
        query, kv = self._absorbed_query(query_latent, key_map, angles), self._keys(x, angles)

        indexer = self.indexer(x, query_latent, angles) if self._uses_indexer else None
        visible = Selection(
            ranges=(shards.visible_rows(tokens.segment_ids),),
            longest_ranges=(shards.layout.length,),
        )
        indices, attended = plan.choose_keys(shards, indexer, visible, tokens.indices)
        out, lse = attend(shards, query, kv, attended, options=plan.attention)
        y = project(self.o_proj, lax.collapse(project_groups(out, value_map), 2))
        if indexer is None:
            return y, AttentionAux()
        teacher = Teacher(query, kv, lse)
        return y, plan.aux(shards, indexer, teacher, indices, attended, has_other_keys=False)

    def _head_maps(self, shards: Shards, dtype: Any) -> list[jax.Array]:
        """From the latent to this rank's keys, and to its values: [latent, head, width]."""
        config, maps = self.config, merged_kernel("kv_b_proj", self.kv_b_proj).astype(dtype)
        width = config.qk_nope_head_dim + config.v_head_dim
        heads = self._own_share(shards, "heads", config.num_attention_heads, width, maps.shape[1])
        return jnp.split(maps.reshape(-1, heads, width), [config.qk_nope_head_dim], axis=-1)

    def _absorbed_query(
        self, latent: jax.Array, key_map: jax.Array, angles: jax.Array
    ) -> jax.Array:
        (width, heads, plain), rotary = key_map.shape, self.config.qk_rope_head_dim
        query = project(self.q_b_proj, latent).reshape(*latent.shape[:2], heads, -1)
        # The rotary channels pass through an identity: joining them on would copy the whole query.
        passing = jnp.pad(jnp.eye(rotary, dtype=key_map.dtype), ((width, 0), (plain, 0)))
        maps = jnp.pad(key_map, ((0, rotary), (0, 0), (0, rotary))) + passing[:, None]
        return project_groups(rotate_last(query, angles), maps.transpose(2, 1, 0))

    def _keys(self, x: jax.Array, angles: jax.Array) -> jax.Array:
        latent, rotary = jnp.split(
            project(self.kv_a_proj_with_mqa, x), [self.config.kv_lora_rank], axis=-1
        )
        return jnp.concatenate([self.kv_a_layernorm(latent), rotate(rotary, angles)], axis=-1)
