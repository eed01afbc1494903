"""From a layer's attention to the loss of the indexer that chose for it."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jaxdsa._src.layers.common.layer import AttentionAux
from jaxdsa._src.layers.indexer.choice import Choice
from jaxdsa._src.ops.indexer_loss.core import (
    IndexVectors,
    LossOptions,
    Teacher,
    by_key_head,
    divergence,
)
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Selection


def aux_with_loss(
    choice: Choice, shards: Shards, teacher: Teacher, selected_lse: Callable[[], jax.Array]
) -> AttentionAux:
    """The selection, and in the stages that have them its loss and its captured share.

    `teacher.kv` has a row for each token. `selected_lse` attends to the selection alone, and is
    called only in the warm-up.
    """
    plan, captured = choice.plan, None
    if choice.vectors is None or plan.loss is None:
        return choice.aux
    if plan.stage == "warmup":
        captured = plan.captured(shards, selected_lse, teacher.lse)
    loss = _loss(choice, choice.vectors, shards, teacher, plan.loss)
    return AttentionAux(choice.indices, loss, captured)


def _loss(
    choice: Choice, vectors: IndexVectors, shards: Shards, teacher: Teacher, options: LossOptions
) -> jax.Array:
    blocks, list_count = choice.blocks, choice.plan.config.lists
    kv = blocks.gather(lax.stop_gradient(teacher.kv))
    teacher = teacher._replace(kv=kv, expand=Partial(_side_by_side, teacher.expand))

    def over(listed: jax.Array | None) -> Selection:
        if choice.plan.stage == "warmup":
            return Selection(ranges=(blocks.visible,), longest_ranges=(kv.shape[1],))
        return Selection(listed)

    if list_count == 1:
        teacher = teacher._replace(scores=choice.scores)
        return divergence(blocks.shards, vectors, teacher, over(choice.indices), options)

    # Each index head has a list of its own, and learns from the heads of one key head alone.
    @jax.vmap
    def of_key_head(
        index_query: jax.Array,
        weights: jax.Array,
        listed: jax.Array,
        query: jax.Array,
        kv: jax.Array,
        lse: jax.Array,
    ) -> jax.Array:
        return divergence(
            dataclasses.replace(blocks.shards, head_axes=()),
            IndexVectors(index_query, vectors.key, weights),
            teacher._replace(query=query, kv=kv, lse=lse),
            over(listed[:, :, 0]),
            options,
        )

    split = functools.partial(by_key_head, key_heads=kv.shape[3])
    attention = split(teacher.query), jnp.moveaxis(kv, 3, 0)[..., None, :], split(teacher.lse)
    index_query, weights, lists = (
        split(choice.of_own_heads(shards, x))
        for x in (vectors.query, vectors.weights, choice.lists)
    )
    losses = of_key_head(index_query, weights, lists, *attention)
    return lax.psum(losses.sum(axis=0), shards.head_axes) / list_count


def _side_by_side(expand: Partial | None, blocks: jax.Array) -> tuple[jax.Array]:
    """From [B, S, size, ...], each key head's keys [B, S, Hk, size * D], as the loss takes them."""
    keys = lax.collapse(blocks, 1, 3)
    if expand is not None:
        keys = expand(keys)[0]
    keys = keys.reshape(*blocks.shape[:3], -1, keys.shape[-1])
    return (lax.collapse(keys.swapaxes(2, 3), 3),)
