"""The attention layer of DeepSeek-V4."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.base.arrays import project_groups, wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.layers.attention.base import AttentionLayer, AttentionPlan, Stage, Tokens
from jaxdsa._src.layers.attention.compressed_cache import compressed, extended_window, slots_of
from jaxdsa._src.layers.attention.compressed_config import (
    WINDOW,
    CompressedSparseAttentionConfig,
    frequencies_of,
    ratio_of,
)
from jaxdsa._src.layers.attention.compressor import CompressedIndexer, Compressor, Pooling
from jaxdsa._src.layers.common.cache import Appending, Slot
from jaxdsa._src.layers.common.layer import AttentionAux, KernelMetadata, Parts
from jaxdsa._src.layers.common.projection import merged_kernel, project
from jaxdsa._src.layers.indexer.cached_keys import cached_keys
from jaxdsa._src.layers.indexer.config import IndexerConfig, LatentIndexerConfig
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.indexer_loss.core import Teacher, divergence
from jaxdsa._src.ops.sparse_mla.core import attend
from jaxdsa._src.ops.sparse_mla.merge import Partial
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.parallel.exchange import Keys
from jaxdsa._src.parallel.groups import Groups
from jaxdsa._src.parallel.halo import Halo
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.rope import rope_angles, rotate_last
from jaxdsa._src.sequence.selection import Selection


class CompressedSparseAttention(AttentionLayer):
    """Attention over a window of tokens, compressed rows and a sink, under one softmax.

    It is called as `DeepSeekSparseAttention` is, and takes the same arguments and one more. Its
    `indices` name compressed rows, numbered with the documents' rows end to end. A document
    shorter than the ratio has none. Under `cp`, only halos and compressed rows travel.

    Args:
      save_one_output: An attribute that you may change. The output is rotated back inside the
        attention, and the backward pass keeps it once. If False, the rotation is a step of its
        own, and both its input and its result are kept.
    """

    config: CompressedSparseAttentionConfig
    _CONFIG = CompressedSparseAttentionConfig
    _SPLIT_BY_HEAD: ClassVar = {"q_b_proj": "_ H", "sinks": "H", "o_a_proj": "_ H", "o_b_proj": "H"}

    def __init__(
        self,
        config: CompressedSparseAttentionConfig,
        *,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        cp: ContextParallel | None = None,
        implementation: Implementation | None = None,
        stage: Stage = "sparse",
        save_one_output: bool = True,
        repeatable: bool = False,
        kernel_metadata: KernelMetadata | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(config, dtype, cp, implementation, stage, repeatable)
        self.save_one_output = save_one_output
        parts = Parts(dtype, param_dtype, rngs, kernel_metadata or {}, config.rms_norm_eps)
        hidden, heads, dim = config.hidden_size, config.num_attention_heads, config.head_dim
        grouped = config.o_groups * config.o_lora_rank
        self.q_a_proj = parts.linear("q_a_proj", hidden, config.q_lora_rank)
        self.q_a_norm = parts.rms_norm(config.q_lora_rank)
        self.q_b_proj = parts.linear("q_b_proj", config.q_lora_rank, heads * dim)
        self.kv_proj = parts.linear("kv_proj", hidden, dim)
        self.kv_norm = parts.rms_norm(dim)
        self.sinks = parts.zeros(heads)
        self.o_a_proj = parts.linear("o_a_proj", heads * dim // config.o_groups, grouped, "matrix")
        self.o_b_proj = parts.linear("o_b_proj", grouped, hidden)
        compresses = config.layer_type != WINDOW
        self.compressor = Compressor(config, dim, parts, "compressor") if compresses else None
        self.indexer = CompressedIndexer(config, parts) if config.has_indexer else None
        parts.check_metadata_was_used()

    @property
    def _widths(self) -> tuple[int, int]:
        return self.config.head_dim, self.config.head_dim

    @property
    def _index_config(self) -> IndexerConfig:
        config = self.config  # Its keys are the compressed rows themselves.
        sizes: Any = {"num_heads": config.index_n_heads, "head_dim": config.index_head_dim}
        return LatentIndexerConfig(
            topk=config.index_topk,
            block_size=1,
            rotary=None,
            norm_eps=1,
            fp8=config.index_fp8,
            **sizes,
        )

    def _check_indices(self, *, given: bool) -> None:
        if given and self.indexer is None:
            raise ValueError(f"A {self.config.layer_type!r} layer selects nothing: drop indices.")

    def _attend(
        self, shards: Shards, tokens: Tokens, plan: AttentionPlan
    ) -> tuple[jax.Array, AttentionAux]:
        config, x, aux = self.config, tokens.x, AttentionAux()
        o_a = self._group_maps(shards, x.dtype)
        angles, query_latent, query = self._queries(x, tokens.positions)
        window = self._window(shards, tokens, angles)
        run = functools.partial(
            attend,
            sinks=self.sinks[...],
            inverse_angles=angles if self.save_one_output else None,
            options=plan.attention,
        )

        if self.compressor is None:
            out, _ = run(shards.alone(), query, *window)
        else:
            groups = Groups.of(shards, tokens.segment_ids, ratio_of(config))
            pooling = Pooling.of(shards, groups, tokens, config)
            rows, indexer, indices = self.compressor(x, pooling), None, None
            visible = shards.visible_rows(tokens.segment_ids, groups.ratio)
            attended = Selection(ranges=(visible,), longest_ranges=(groups.shards.layout.length,))
            if self._uses_indexer:
                indexer = self.indexer(x, query_latent, angles, pooling)
                indices, attended, scores = plan.choose_keys(
                    groups.shards, indexer, attended, tokens.indices
                )
            out, lse = run(groups.shards, query, rows, attended, local=window)
            if indexer is not None:
                teacher = Teacher(query, rows, lse, scores=scores)
                aux = _aux(groups.shards, plan, indexer, teacher, indices, attended)

        if not self.save_one_output:
            with jax.named_scope("inverse_rope"):
                out = rotate_last(out, -angles)
        return project(self.o_b_proj, _project_groups(out, o_a)), aux

    def _slots(self, capacity: int) -> dict[str, Slot]:
        return slots_of(self.config, capacity)

    def _append(
        self, shards: Shards, x: jax.Array, new: Appending, indices: Any, cached: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux, dict[str, jax.Array]]:
        config, o_a, indexer = self.config, self._group_maps(shards, x.dtype), None
        angles, query_latent, query = self._queries(x, new.positions)
        window, tail = extended_window(new, cached["window"], self._window_rows(x, angles))
        cached = cached | {"window": tail}
        # Apart from the window, since joining the two would copy the cache.
        run = functools.partial(attend, shards, query, options=plan.attention)
        found = Partial(*run(*window, self.sinks[...]))
        if self.indexer is not None:
            cached |= compressed(self.indexer.compressor, config, x, new, cached, "indexer")
            indexer = self.indexer.with_keys(
                x, query_latent, angles, cached_keys(cached, "indexer_rows")
            )
        if self.compressor is not None:
            cached |= compressed(self.compressor, config, x, new, cached, "compressor")
            rows = cached["compressor_rows"]
            visible = new.visible(rows.shape[1], ratio=ratio_of(config))
            attended = Selection(ranges=(visible,), longest_ranges=(rows.shape[1],))
            if self._uses_indexer:
                indices, attended, _ = plan.choose_keys(shards, indexer, attended, indices)
            found = found.merge(Partial(*run(rows, attended)))
        out = rotate_last(found.out, -angles).astype(x.dtype)
        aux = AttentionAux(indices if self._uses_indexer else None)
        return project(self.o_b_proj, _project_groups(out, o_a)), aux, cached

    def _group_maps(self, shards: Shards, dtype: Any) -> jax.Array:
        config, o_a = self.config, merged_kernel("o_a_proj", self.o_a_proj).astype(dtype)
        own = self._own_share(shards, "groups", config.o_groups, config.o_lora_rank, o_a.shape[1])
        return o_a.reshape(len(o_a), own, -1)

    @jax.named_scope("query")
    def _queries(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        """The angles, the queries' latents, and the queries."""
        config = self.config
        angles = varying_like(rope_angles(positions, frequencies_of(config)), x)
        latent = self.q_a_norm(project(self.q_a_proj, x))
        query = project(self.q_b_proj, latent).reshape(*x.shape[:2], -1, config.head_dim)
        return (
            angles,
            latent,
            _normalize_and_rotate(config.rms_norm_eps, *varying_like((query, angles))),
        )

    @jax.named_scope("window")
    def _window_rows(self, x: jax.Array, angles: jax.Array) -> jax.Array:
        return rotate_last(self.kv_norm(project(self.kv_proj, x)), angles)

    def _window(self, shards: Shards, tokens: Tokens, angles: jax.Array) -> Keys:
        size = min(self.config.sliding_window, shards.layout.length)
        halo = Halo(shards, size - 1)
        kv = halo.extend(self._window_rows(tokens.x, angles))
        first, last = shards.visible_rows(tokens.segment_ids)
        stop = jnp.broadcast_to(halo.places() + 1, last.shape)
        start = stop - jnp.minimum(last - first, size)
        return Keys(kv, Selection(ranges=((start, stop),), longest_ranges=(size,)))


def _aux(
    shards: Shards,
    plan: AttentionPlan,
    indexer: Any,
    teacher: Teacher,
    indices: Any,
    attended: Selection,
) -> AttentionAux:
    def lse_of(selection: Selection) -> jax.Array:
        """The teacher's also covers the window and the sink."""
        query, rows = lax.stop_gradient((teacher.query, teacher.kv))
        return attend(shards, query, rows, selection, options=plan.attention)[1]

    loss = None if plan.loss is None else divergence(shards, indexer, teacher, attended, plan.loss)
    whole = lse_of(attended) if plan.stage == "warmup" else None
    captured = plan.captured(shards, lambda: lse_of(Selection(indices)), whole)
    return AttentionAux(indices, loss, captured)


@jax.named_scope("o_a_proj")
@jax.checkpoint  # Else the reshaped output is kept beside the one that the attention keeps.
def _project_groups(out: jax.Array, kernel: jax.Array) -> jax.Array:
    by_group = out.reshape(*out.shape[:2], kernel.shape[1], -1)
    return lax.collapse(project_groups(by_group, kernel), 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize_and_rotate(epsilon: float, query: jax.Array, angles: jax.Array) -> jax.Array:
    """Its gradient needs only its result, which the attention keeps anyway."""
    return _query_forward(epsilon, query, angles)[0]


def _query_forward(epsilon: float, query: jax.Array, angles: jax.Array) -> tuple[jax.Array, Any]:
    wide = query.astype(wide_type(query.dtype))
    factor = lax.rsqrt(jnp.square(wide).mean(axis=-1, keepdims=True) + epsilon)
    result = rotate_last(wide * factor, angles).astype(query.dtype)
    return result, (result, factor, angles)


def _query_backward(epsilon: float, residuals: Any, cotangent: jax.Array) -> tuple[jax.Array, None]:
    result, factor, angles = residuals
    unit, d_unit = result.astype(factor.dtype), cotangent.astype(factor.dtype)
    across = d_unit - unit * (d_unit * unit).mean(axis=-1, keepdims=True)
    return rotate_last(across * factor, -angles).astype(result.dtype), None


_normalize_and_rotate.defvjp(_query_forward, _query_backward)
