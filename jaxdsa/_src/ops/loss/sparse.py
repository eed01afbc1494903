"""The indexer's loss over each token's selected keys."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxdsa._src.ops import remat
from jaxdsa._src.ops.loss.terms import (
    Indexer,
    LossOptions,
    Teacher,
    Totals,
    log_terms,
    rounded_like,
    score_cotangents,
)
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.parallel.streaming import SelectionByOwner
from jaxdsa._src.sequence.selection import Selection


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def sparse_loss(
    options: LossOptions, shards: Shards, indexer: Indexer, teacher: Teacher, selection: Selection
) -> jax.Array:
    return _forward(options, shards, indexer, teacher, selection)[0]


def _forward(
    options: LossOptions, shards: Shards, indexer: Indexer, teacher: Teacher, selection: Selection
) -> tuple[jax.Array, Any]:
    def terms(keys: Any, selection: Selection) -> tuple[jax.Array, jax.Array]:
        seen = indexer._replace(key=keys[0]), teacher._replace(kv=keys[1])
        return log_terms(*seen, selection, shards.head_axes, options)

    keys = indexer.key, teacher.kv
    if shards.streams:
        by_owner = SelectionByOwner(selection, shards)

        def visit(so_far: Any, keys: Any, owner: jax.Array) -> Any:
            # A slot is -inf on every rank but the one that holds its key.
            return jax.tree.map(jnp.maximum, so_far, terms(keys, by_owner.held_by(owner)))

        unknown = jnp.full_like(jnp.asarray(selection.indices), -jnp.inf, teacher.lse.dtype)
        target, guess = shards.circulate(visit, (unknown, unknown), keys)
    else:
        target, guess = terms(jax.tree.map(shards.collect, keys), selection)
    totals = Totals.of(target, guess)
    # As large as the indices, and it spares the backward pass the main attention's products.
    slopes = checkpoint_name(totals.slopes(target, guess), remat.LOSS_RESIDUAL)
    return totals.divergence(), (shards, indexer, selection, slopes)


def _backward(options: LossOptions, residuals: Any, d_loss: jax.Array) -> tuple[Any, ...]:
    shards, indexer, selection, slopes = residuals
    d_scores = score_cotangents(slopes, d_loss)

    def gradients(key: jax.Array, selection: Selection) -> tuple[jax.Array, ...]:
        return options.backend.index_gradients(
            indexer.query, key, selection, indexer.weights, d_scores, repeatable=options.repeatable
        )

    if shards.streams:
        by_owner = SelectionByOwner(selection, shards)

        def visit(sums: Any, key: jax.Array, owner: jax.Array) -> tuple[Any, jax.Array]:
            d_query, d_key, d_weights = gradients(key, by_owner.held_by(owner))
            return (sums[0] + d_query, sums[1] + d_weights), d_key

        zeros = Indexer(*(jnp.zeros_like(x, slopes.dtype) for x in indexer))
        (d_query, d_weights), d_key = shards.circulate_with_sums(
            visit, (zeros.query, zeros.weights), indexer.key, zeros.key
        )
    else:
        d_query, d_key, d_weights = gradients(shards.collect(indexer.key), selection)
        d_key = shards.return_sums(d_key)
    return None, rounded_like(indexer, (d_query, d_key, d_weights)), None, None


sparse_loss.defvjp(_forward, _backward)
