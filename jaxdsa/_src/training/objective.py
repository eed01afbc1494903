"""What training minimises, and the means that it reports."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.models.model import LanguageModel
from jaxdsa._src.parallel.context import token_coordinates
from jaxdsa._src.training.batches import Batch

_MTP_WEIGHT = 0.3


class Mean(NamedTuple):
    """Kept as a sum and a count, so that batches with more padding weigh less."""

    total: jax.Array
    size: jax.Array

    @classmethod
    def of(cls, values: jax.Array, counted: jax.Array) -> "Mean":
        return cls(jnp.where(counted, values, 0).sum(), counted.sum())


def objective(model: LanguageModel, part: Batch, whole: Batch) -> tuple[jax.Array, dict[str, Mean]]:
    """One micro-batch's share of the whole batch's objective, so that the shares simply add.

    In the warm-up only the indexers' loss counts.
    """
    packing = {"segment_ids": part.segment_ids, "document_offsets": part.document_offsets}
    log_probs, aux = model.log_probs(part.tokens, **packing)
    depths, targets = model.config.mtp_depth, jnp.maximum(whole.counted.sum(axis=(0, 1, 2)), 1)
    means = {"loss": Mean.of(-log_probs, part.counted[..., 0])}
    value = means["loss"].total / targets[0]
    for depth, found in enumerate(() if aux.mtp_log_probs is None else aux.mtp_log_probs, start=1):
        means[f"mtp{depth}"] = mean = Mean.of(-found, part.counted[..., depth])
        value += _MTP_WEIGHT / depths * mean.total / targets[depth]
    if aux.indexer_loss is None:
        return value, means

    means["indexer"] = Mean.of(aux.indexer_loss.mean(axis=0), part.segment_ids != 0)
    tokens = jnp.maximum((whole.segment_ids != 0).sum(), 1)
    of_indexers = len(aux.indexer_loss) * means["indexer"].total / tokens
    if aux.captured is None:
        return value + of_indexers, means
    # Only tokens that must leave keys out say anything about the selection.
    block: Any = next(block for block in model.config.all_blocks if block.selects)
    topk, ratio = block.selected_keys, block.tokens_per_key
    seen = (token_coordinates(cp=model.options.cp, **packing).position + 1) // ratio
    means["captured"] = Mean.of(aux.captured.mean(axis=0), seen > topk)
    means["random"] = Mean.of(topk / seen, seen > topk)
    return of_indexers, means


def values_of(means: dict[str, Mean]) -> dict[str, float]:
    return {name: float(mean.total) / max(int(mean.size), 1) for name, mean in means.items()}
