"""One rank's indexer loss, sparse or dense, with its exchanges and its gradient."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.contracts.loss import LossBackend
from jaxdsa._src.ops import remat
from jaxdsa._src.ops.attention.merge import share
from jaxdsa._src.ops.implementation import Implementation, choose
from jaxdsa._src.ops.loss import xla
from jaxdsa._src.ops.loss.terms import Totals, score_cotangents
from jaxdsa._src.parallel.exchange import Exchange, Keys
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Selection

State = TypeVar("State")

_WINDOW = 2048  # The dense loss lists this many keys at a time, so that memory stays linear.
_XLA: LossBackend = xla


@dataclasses.dataclass(frozen=True)
class LossOptions:
    scale: float
    backend: LossBackend
    repeatable: bool


def loss_options(
    dtypes: tuple[Any, Any],
    dim: int,
    index_dim: int,
    scale: float,
    implementation: Implementation | None,
    repeatable: bool,
) -> LossOptions:
    widest = max(dtypes, key=lambda dtype: jnp.dtype(dtype).itemsize)
    backend = choose(
        "indexer_loss",
        implementation,
        _XLA,
        lambda kernels: kernels.loss,
        lambda backend: backend.declines(widest, key_dim=dim, index_dim=index_dim),
    )
    return LossOptions(scale, backend, bool(repeatable))


class Indexer(NamedTuple):
    """What learns."""

    query: jax.Array
    key: jax.Array
    weights: jax.Array


class Teacher(NamedTuple):
    """The main attention, which gets no gradient."""

    query: jax.Array
    kv: jax.Array
    lse: jax.Array


@jax.named_scope("indexer_loss")
def divergence(
    shards: Shards, indexer: Indexer, teacher: Teacher, selection: Selection, options: LossOptions
) -> jax.Array:
    """Sparse over a list, or dense over one range."""
    query, teacher = teacher.query, lax.stop_gradient(teacher)
    teacher = teacher._replace(lse=_from_lowest(shards, teacher.lse.astype(wide_type(query.dtype))))
    # The teacher alone differs along the head axis; what the indexer sees of it is summed there.
    indexer, selection = varying_like((indexer, selection), shards.rank)
    if selection.indices is None:
        # It gives the query no gradient either, and would keep a stopped one as a second array.
        return _dense(options, shards, indexer, teacher._replace(query=query), selection)
    return _sparse(options, shards, indexer, teacher, selection)


def _from_lowest(shards: Shards, lse: jax.Array) -> jax.Array:
    """Only the heads' differences count, and a dominant sink would round the logits away."""
    lowest = lse.min(axis=-1, keepdims=True)
    lowest = lax.pmin(lowest, shards.head_axes) if shards.head_axes else lowest
    return lse - jnp.where(jnp.isfinite(lowest), lowest, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sparse(options: LossOptions, *arguments: Any) -> jax.Array:
    return _sparse_forward(options, *arguments)[0]


def _sparse_forward(
    options: LossOptions, shards: Shards, indexer: Indexer, teacher: Teacher, selection: Selection
) -> tuple[jax.Array, Any]:
    unknown = jnp.full_like(jnp.asarray(selection.indices), -jnp.inf, teacher.lse.dtype)
    target, guess = Exchange(shards, Keys((indexer.key, teacher.kv), selection)).reduce(
        functools.partial(_log_terms, options, shards, indexer, teacher),
        # A slot is -inf in every part but the one that holds its key.
        functools.partial(jax.tree.map, jnp.maximum),
        (unknown, unknown),
    )
    totals = Totals.of(target, guess)
    # As large as the indices, and it spares the backward pass the main attention's products.
    slopes = checkpoint_name(totals.slopes(target, guess), remat.LOSS_RESIDUAL)
    return totals.divergence, (shards, indexer, selection, slopes)


def _sparse_backward(options: LossOptions, residuals: Any, d_loss: jax.Array) -> tuple[Any, ...]:
    shards, indexer, selection, slopes = residuals
    visit = functools.partial(_gradients, options, indexer, score_cotangents(slopes, d_loss))
    return _summed(Exchange(shards, Keys(indexer.key, selection)), visit, indexer)


_sparse.defvjp(_sparse_forward, _sparse_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dense(options: LossOptions, *arguments: Any) -> jax.Array:
    return _dense_forward(options, *arguments)[0]


def _dense_forward(
    options: LossOptions, shards: Shards, indexer: Indexer, teacher: Teacher, visible: Selection
) -> tuple[jax.Array, Any]:
    nothing = Totals.empty(visible.ranges[0][0], teacher.lse.dtype)

    def add(totals: Totals, window: Keys) -> Totals:
        return totals.merge(Totals.of(*_log_terms(options, shards, indexer, teacher, window)))

    totals = Exchange(shards, Keys((indexer.key, teacher.kv), visible)).reduce(
        functools.partial(_fold_windows, add, nothing), Totals.merge, nothing
    )
    totals = Totals(*(checkpoint_name(total, remat.LOSS_RESIDUAL) for total in totals))
    return totals.divergence, (shards, indexer, teacher, visible, totals)


def _dense_backward(options: LossOptions, residuals: Any, d_loss: jax.Array) -> tuple[Any, ...]:
    shards, indexer, teacher, visible, totals = residuals

    def add(sums: Any, window: Keys) -> Any:
        slopes = totals.slopes(*_log_terms(options, shards, indexer, teacher, window))
        index_keys = window._replace(rows=window.rows[0])
        terms = _gradients(options, indexer, score_cotangents(slopes, d_loss), index_keys)
        return jax.tree.map(jnp.add, sums, terms)

    def visit(keys: Keys) -> Any:
        like = (indexer.query, indexer.weights), keys.rows[0]
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x, teacher.lse.dtype), like)
        return _fold_windows(add, zeros, keys)

    return _summed(Exchange(shards, Keys((indexer.key, teacher.kv), visible)), visit, indexer)


_dense.defvjp(_dense_forward, _dense_backward)


def _log_terms(
    options: LossOptions, shards: Shards, indexer: Indexer, teacher: Teacher, keys: Keys
) -> tuple[jax.Array, jax.Array]:
    """Per slot, the unnormalised logs of the target and of the guess; -inf with no key."""
    backend, ((index_key, kv), selection) = options.backend, keys
    indices = jnp.asarray(selection.indices)
    valid = (indices >= 0) & (indices < keys.length)
    query, kv, listed, lse = varying_like((teacher.query, kv, selection, teacher.lse))
    target = backend.log_targets(query, kv, listed, lse, scale=options.scale)
    target = jnp.where(valid, target, -jnp.inf)
    if shards.head_axes:
        top = lax.pmax(target, shards.head_axes)
        target = top + jnp.log(lax.psum(share(target, top), shards.head_axes))
    scores = backend.index_scores(indexer.query, index_key, selection, indexer.weights)
    return target, jnp.where(valid, scores, -jnp.inf)


def _gradients(options: LossOptions, indexer: Indexer, d_scores: jax.Array, keys: Keys) -> Any:
    d_query, d_key, d_weights = options.backend.index_gradients(
        indexer.query, *keys, indexer.weights, d_scores, repeatable=options.repeatable
    )
    return (d_query, d_weights), d_key


def _summed(exchange: Exchange, visit: Callable[[Keys], Any], indexer: Indexer) -> tuple[Any, ...]:
    """The cotangents of either loss's arguments."""
    query, key, weights = indexer
    (d_query, d_weights), d_key, _ = exchange.sum_gradients(visit, (query, weights), key)
    gradients = Indexer(d_query, d_key, d_weights)
    return None, jax.tree.map(lambda d, x: d.astype(x.dtype), gradients, indexer), None, None


def _fold_windows(visit: Callable[[State, Keys], State], state: State, keys: Keys) -> State:
    """Lists each token's range a window at a time, as far as the longest range reaches."""
    ((start, stop),), width = keys.selection.ranges, min(_WINDOW, keys.length)

    def step(number: jax.Array, state: State) -> State:
        ids = start[..., None] + number * width + jnp.arange(width, dtype=jnp.int32)[None, None]
        window = jnp.where(ids < stop[..., None], ids, -1)
        return visit(state, Keys(keys.rows, Selection(window, usual_count=width // 2)))

    return lax.fori_loop(0, -(-(stop - start).max() // width), step, state)
