"""A byte-level language model of this library's layers, with multi-token prediction."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxdsa._src.layers.base import AttentionAux
from jaxdsa._src.layers.compressed_config import CompressedSparseAttentionConfig, ratio_of
from jaxdsa._src.layers.kinds import Config, new_layer
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.roll import mtp_roll
from jaxdsa._src.parallel.context import ContextParallel, token_coordinates
from jaxdsa._src.training.batches import VOCABULARY, Batch
from jaxdsa._src.training.presets import Preset

_MTP_WEIGHT = 0.3


class Mean(NamedTuple):
    """Kept as a sum and a count, so that batches with more padding weigh less."""

    total: jax.Array
    size: jax.Array

    @classmethod
    def of(cls, values: jax.Array, counted: jax.Array) -> "Mean":
        return cls(jnp.where(counted, values, 0).sum(), counted.sum())

    @property
    def value(self) -> jax.Array:
        return self.total / jnp.maximum(self.size, 1)


class Block(nnx.Module):
    def __init__(self, config: Config, *, dtype: Any, rngs: nnx.Rngs, **attention: Any) -> None:
        width, common = config.hidden_size, {"dtype": dtype, "rngs": rngs}
        self.attention_norm = nnx.RMSNorm(width, **common)
        self.attention = new_layer(config, **common, **attention)
        self.mlp_norm = nnx.RMSNorm(width, **common)
        self.up = nnx.Linear(width, 4 * width, use_bias=False, **common)
        self.down = nnx.Linear(4 * width, width, use_bias=False, **common)

    def __call__(self, x: jax.Array, **packing: Any) -> tuple[jax.Array, AttentionAux]:
        attended, aux = self.attention(self.attention_norm(x), **packing)
        x += attended
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x)))), aux


class FurtherToken(nnx.Module):
    """One more depth of prediction: joins a token's state to the next token's embedding."""

    def __init__(self, block: Block, width: int, *, dtype: Any, rngs: nnx.Rngs) -> None:
        self.state_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.token_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.join = nnx.Linear(2 * width, width, use_bias=False, dtype=dtype, rngs=rngs)
        self.block = block

    def __call__(
        self, x: jax.Array, token: jax.Array, **packing: Any
    ) -> tuple[jax.Array, AttentionAux]:
        both = jnp.concatenate([self.state_norm(x), self.token_norm(token)], axis=-1)
        return self.block(self.join(both), **packing)


class LanguageModel(nnx.Module):
    def __init__(
        self,
        preset: Preset,
        *,
        mtp_depth: int,
        dtype: Any,
        cp: ContextParallel,
        implementation: Implementation | None,
        rngs: nnx.Rngs,
    ) -> None:
        width, common = preset.layers[0].hidden_size, {"dtype": dtype, "rngs": rngs}
        block: Any = functools.partial(Block, cp=cp, implementation=implementation, **common)
        selecting: Any = next(x for x in preset.layers if getattr(x, "has_indexer", False))
        self.cp, self.topk = cp, selecting.index_topk
        self.ratio = (
            ratio_of(selecting) if isinstance(selecting, CompressedSparseAttentionConfig) else 1
        )
        self.embed = nnx.Embed(
            VOCABULARY, width, embedding_init=nnx.initializers.normal(1), rngs=rngs
        )
        self.blocks = nnx.List(block(config) for config in preset.layers)
        self.norm = nnx.RMSNorm(width, **common)
        self.head = nnx.Linear(width, VOCABULARY, kernel_init=nnx.initializers.zeros, **common)
        self.further = nnx.List(
            FurtherToken(block(preset.layers[0]), width, **common) for _ in range(mtp_depth)
        )

    def __call__(self, batch: Batch) -> tuple[jax.Array, dict[str, Mean]]:
        """The objective, and means to report. In the warm-up only the indexers' loss counts."""
        packing = {"segment_ids": batch.segment_ids, "document_offsets": batch.document_offsets}
        real = batch.segment_ids != 0
        x, auxes = self.embed(batch.tokens), []
        for block in self.blocks:
            x, aux = block(x, **packing)
            auxes.append(aux)

        targets, counted = mtp_roll((batch.tokens, real), cp=self.cp, **packing)
        means = {"loss": self._cross_entropy(x, targets, counted)}
        objective = means["loss"].value
        for depth, further in enumerate(self.further, start=1):
            x, aux = further(x, self.embed(targets), **packing)
            auxes.append(aux)
            targets, counted = mtp_roll((targets, counted), cp=self.cp, **packing)
            means[f"mtp{depth}"] = self._cross_entropy(x, targets, counted)
            objective += _MTP_WEIGHT / len(self.further) * means[f"mtp{depth}"].value

        if not (auxes := [aux for aux in auxes if aux.indexer_loss is not None]):
            return objective, means
        every_layer = jax.tree.map(lambda *layers: sum(layers) / len(layers), *auxes)
        means["indexer"] = Mean.of(every_layer.indexer_loss, real)
        indexer_objective = len(auxes) * means["indexer"].value
        if every_layer.captured is None:
            return objective + indexer_objective, means
        # Only tokens that must leave keys out say anything about the selection.
        seen = (token_coordinates(cp=self.cp, **packing).position + 1) // self.ratio
        means["captured"] = Mean.of(every_layer.captured, seen > self.topk)
        means["random"] = Mean.of(self.topk / seen, seen > self.topk)
        return indexer_objective, means

    def _cross_entropy(self, x: jax.Array, targets: jax.Array, counted: jax.Array) -> Mean:
        logits = self.head(self.norm(x)).astype(jnp.float32)
        return Mean.of(optax.softmax_cross_entropy_with_integer_labels(logits, targets), counted)
