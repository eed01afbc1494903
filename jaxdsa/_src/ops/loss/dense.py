"""The indexer's loss over all visible keys, streamed in windows so that memory stays linear."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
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
from jaxdsa._src.sequence.selection import Selection

State = TypeVar("State")
Range = tuple[jax.Array, jax.Array]

_WINDOW = 2048


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def dense_loss(
    options: LossOptions, shards: Shards, indexer: Indexer, teacher: Teacher, visible: Range
) -> jax.Array:
    return _forward(options, shards, indexer, teacher, visible)[0]


def _forward(
    options: LossOptions, shards: Shards, indexer: Indexer, teacher: Teacher, visible: Range
) -> tuple[jax.Array, Any]:
    def add_keys(totals: Totals, keys: Any, slots: Any) -> Totals:
        seen = indexer._replace(key=keys[0]), teacher._replace(kv=keys[1])

        def add(totals: Totals, window: Selection) -> Totals:
            return totals.merge(Totals.of(*log_terms(*seen, window, shards.head_axes, options)))

        return _fold_windows(add, totals, slots, keys[0].shape[1])

    nothing = jnp.full_like(visible[0], -jnp.inf, teacher.lse.dtype)
    totals, keys = Totals(nothing, nothing, jnp.zeros_like(nothing)), (indexer.key, teacher.kv)
    if shards.streams:
        totals = shards.circulate(
            lambda totals, keys, owner: add_keys(totals, keys, shards.slots_of(visible, owner)),
            totals,
            keys,
        )
    else:
        totals = add_keys(totals, jax.tree.map(shards.collect, keys), visible)
    totals = Totals(*(checkpoint_name(total, remat.LOSS_RESIDUAL) for total in totals))
    return totals.divergence(), (shards, indexer, teacher, visible, totals)


def _backward(options: LossOptions, residuals: Any, d_loss: jax.Array) -> tuple[Any, ...]:
    shards, indexer, teacher, visible, totals = residuals
    zeros_like = functools.partial(jnp.zeros_like, dtype=totals.gap.dtype)

    def add_keys(own: Any, keys: Any, slots: Any) -> tuple[Any, jax.Array]:
        seen = indexer._replace(key=keys[0]), teacher._replace(kv=keys[1])

        def add(sums: Any, window: Selection) -> Any:
            slopes = totals.slopes(*log_terms(*seen, window, shards.head_axes, options))
            d_scores = score_cotangents(slopes, d_loss)
            terms = options.backend.index_gradients(
                indexer.query,
                keys[0],
                window,
                indexer.weights,
                d_scores,
                repeatable=options.repeatable,
            )
            return jax.tree.map(jnp.add, sums, terms)

        sums = own[0], zeros_like(keys[0]), own[1]
        d_query, d_key, d_weights = _fold_windows(add, sums, slots, keys[0].shape[1])
        return (d_query, d_weights), d_key

    own, keys = (zeros_like(indexer.query), zeros_like(indexer.weights)), (indexer.key, teacher.kv)
    if shards.streams:
        own, d_key = shards.circulate_with_sums(
            lambda own, keys, owner: add_keys(own, keys, shards.slots_of(visible, owner)),
            own,
            keys,
            zeros_like(indexer.key),
        )
    else:
        own, d_key = add_keys(own, jax.tree.map(shards.collect, keys), visible)
        d_key = shards.return_sums(d_key)
    return None, rounded_like(indexer, (own[0], d_key, own[1])), None, None


def _fold_windows(
    visit: Callable[[State, Selection], State], state: State, slots: Range, num_keys: int
) -> State:
    """Lists each token's range a window at a time, as far as the longest range reaches."""
    (start, stop), width = slots, min(_WINDOW, num_keys)

    def step(number: jax.Array, state: State) -> State:
        ids = start[..., None] + number * width + jnp.arange(width, dtype=jnp.int32)[None, None]
        window = jnp.where(ids < stop[..., None], ids, -1)
        return visit(state, Selection(window, usual_count=width // 2))

    return lax.fori_loop(0, -(-(stop - start).max() // width), step, state)


dense_loss.defvjp(_forward, _backward)
