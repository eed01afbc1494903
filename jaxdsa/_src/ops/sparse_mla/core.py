"""One rank's sparse attention, with its exchanges and its gradient."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import d_out_dot_out, wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.contracts.sparse_mla import SparseMlaBackend
from jaxdsa._src.ops import remat
from jaxdsa._src.ops.implementation import Implementation, choose
from jaxdsa._src.ops.sparse_mla import xla
from jaxdsa._src.ops.sparse_mla.merge import Partial, share
from jaxdsa._src.parallel.exchange import Exchange, Keys
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Selection

# Streaming adds to float32 sums that are as large as the queries. Two hops share a pass over them.
_HOPS_PER_PASS = 2
_NO_GRADIENT: Any = None
_XLA: SparseMlaBackend = xla


@dataclasses.dataclass(frozen=True)
class SparseMlaOptions:
    scale: float
    value_dim: int
    backend: SparseMlaBackend
    repeatable: bool


def sparse_mla_options(
    dtype: DTypeLike,
    dim: int,
    value_dim: int,
    scale: float,
    implementation: Implementation | None,
    repeatable: bool,
    *,
    rotates: bool = False,
) -> SparseMlaOptions:
    backend = choose(
        "sparse_mla",
        implementation,
        _XLA,
        lambda kernels: kernels.attention,
        lambda backend: backend.declines(dtype, key_dim=dim, value_dim=value_dim, rotates=rotates),
    )
    return SparseMlaOptions(scale, value_dim, backend, bool(repeatable))


class _Inputs(NamedTuple):
    query: jax.Array
    shared: Keys
    local: Keys | None
    sinks: jax.Array
    inverse_angles: jax.Array | None


def attend(
    shards: Shards,
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    sinks: jax.Array | None = None,
    inverse_angles: jax.Array | None = None,
    *,
    local: Keys | None = None,
    options: SparseMlaOptions,
) -> tuple[jax.Array, jax.Array]:
    """The output, turned back by `inverse_angles` [B, T, pairs], and the LSE with the sink.

    `selection` names rows of the original order. `local` keys are not exchanged.
    """
    batch, _, heads, _ = query.shape
    sinks = jnp.full(heads, -jnp.inf) if sinks is None else sinks
    sinks = jnp.broadcast_to(sinks.astype(wide_type(query.dtype)), (batch, heads))
    inputs = _Inputs(query, Keys(kv, selection), local, sinks, inverse_angles)
    with jax.named_scope("sparse_mla"):
        return _attend(options, shards, varying_like(inputs, shards.rank))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: SparseMlaOptions, *arguments: Any) -> tuple[jax.Array, jax.Array]:
    return _forward(options, *arguments)[0]


def _forward(
    options: SparseMlaOptions, shards: Shards, inputs: _Inputs
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    query, shared, local, sinks, angles = inputs

    def visit(keys: Keys) -> Partial:
        out, lse = options.backend.forward(
            query, *keys, sinks, angles, scale=options.scale, value_dim=options.value_dim
        )
        return Partial(out, lse)

    out, lse = Exchange(shards, shared, local, unroll=_HOPS_PER_PASS).reduce(
        visit,
        functools.partial(Partial.merge, sinks=sinks[:, None]),
        Partial.empty(query, options.value_dim),
    )
    out = checkpoint_name(out.astype(query.dtype), remat.OUTPUT)
    lse = checkpoint_name(lse, remat.LSE)
    # Only this rank's keys are kept, so that what a layer saves does not grow with the mesh.
    return (out, jnp.logaddexp(lse, sinks[:, None])), (shards, inputs, out, lse)


def _backward(options: SparseMlaOptions, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    shards, (query, shared, local, sinks, angles), out, lse_of_keys = residuals
    (d_out, d_lse), lse = cotangents, jnp.logaddexp(lse_of_keys, sinks[:, None])
    exchange, delta = Exchange(shards, shared, local, unroll=_HOPS_PER_PASS), -d_lse
    if exchange.in_parts:  # The product is taken once here, so that no hop reads the output.
        delta, out = delta + d_out_dot_out(d_out, out), None

    def visit(keys: Keys) -> tuple[Any, jax.Array]:
        d_query, d_kv, product = options.backend.backward(
            query,
            keys.rows,
            keys.selection,
            d_out,
            out,
            lse,
            delta,
            angles,
            scale=options.scale,
            repeatable=options.repeatable,
        )
        return (d_query, product), d_kv

    (d_query, product), d_kv, d_local = exchange.sum_gradients(visit, (query, delta), shared.rows)
    sink_weight = share(sinks[:, None], lse)
    d_sinks = -jnp.where(sink_weight == 0, 0, sink_weight * (delta + product)).sum(axis=1)
    return None, _Inputs(
        d_query.astype(query.dtype),
        Keys(d_kv.astype(query.dtype), _NO_GRADIENT),
        None if local is None else Keys(d_local.astype(query.dtype), _NO_GRADIENT),
        d_sinks,
        None,
    )


_attend.defvjp(_forward, _backward)
