"""One rank's sparse attention, with its exchanges and its gradient."""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxdsa._src.ops import remat
from jaxdsa._src.ops.attention import xla
from jaxdsa._src.ops.attention.merge import Partial, share
from jaxdsa._src.ops.blocks import wide_type
from jaxdsa._src.ops.implementation import Implementation, choose, load
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.parallel.streaming import SelectionByOwner
from jaxdsa._src.sequence.selection import Selection
from jaxdsa._src.sequence.varying import varying_like

WIDEST_KEY, WIDEST_VALUE = 576, 512  # What fits in a Hopper block's shared memory and registers.
# Streaming's float32 sums are as large as the queries. Unrolled hops add to them in one pass.
_HOPS_PER_PASS = 2


@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    scale: float
    value_dim: int
    implementation: Implementation

    @property
    def backend(self) -> ModuleType:
        return load(self.implementation, xla, "sparse_attention")


def attention_options(
    dtype: Any, dim: int, value_dim: int, scale: float, implementation: Implementation | None
) -> AttentionOptions:
    limits = {"key_width": (dim, WIDEST_KEY), "value_width": (value_dim, WIDEST_VALUE)}
    return AttentionOptions(scale, value_dim, choose("sparse_mla", implementation, dtype, **limits))


def attend(
    shards: Shards,
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    sinks: jax.Array | None = None,
    *,
    options: AttentionOptions,
) -> tuple[jax.Array, jax.Array]:
    """The output, and the LSE with the sink. `selection` names rows of the original order."""
    batch, _, heads, _ = query.shape
    sinks = jnp.full(heads, -jnp.inf) if sinks is None else sinks
    sinks = jnp.broadcast_to(sinks.astype(wide_type(query.dtype)), (batch, heads))
    with jax.named_scope("sparse_mla"):
        return _attend(options, shards, *varying_like((query, kv, selection, sinks), shards.rank))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: AttentionOptions, *arguments: Any) -> tuple[jax.Array, jax.Array]:
    return _forward(options, *arguments)[0]


def _forward(
    options: AttentionOptions,
    shards: Shards,
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    sinks: jax.Array,
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    run = functools.partial(
        options.backend.forward, query, scale=options.scale, value_dim=options.value_dim
    )
    if shards.streams:
        by_owner, no_sinks = SelectionByOwner(selection, shards), jnp.full_like(sinks, -jnp.inf)

        def visit(so_far: Partial, kv: jax.Array, owner: jax.Array) -> Partial:
            return so_far.merge(Partial(*run(kv, by_owner.held_by(owner), no_sinks)))

        whole = shards.circulate(visit, Partial.empty(query, options.value_dim), kv, _HOPS_PER_PASS)
        out, lse = whole.with_sinks(sinks[:, None]).astype(query.dtype), whole.lse
    else:
        out, lse = run(shards.collect(kv), selection, sinks)
    out, lse = checkpoint_name(out, remat.OUTPUT), checkpoint_name(lse, remat.LSE)
    # Only this rank's keys are kept, so that what a layer saves does not grow with the mesh.
    residuals = shards, query, kv, selection, sinks, out, lse
    return (out, jnp.logaddexp(lse, sinks[:, None])), residuals


def _backward(options: AttentionOptions, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    shards, query, kv, selection, sinks, out, lse_of_keys = residuals
    (d_out, d_lse), wide = cotangents, lse_of_keys.dtype
    lse = jnp.logaddexp(lse_of_keys, sinks[:, None])
    # The cotangent of a query with no keys may be NaN, as it often is on padding.
    alignment = jnp.sum(d_out.astype(wide) * out.astype(wide), axis=-1)
    delta = jnp.where(lse_of_keys == -jnp.inf, 0, alignment) - d_lse
    sink_weight = share(sinks[:, None], lse)
    d_sinks = -jnp.where(sink_weight == 0, 0, sink_weight * delta).sum(axis=1)

    def run(kv: jax.Array, selection: Selection) -> tuple[jax.Array, jax.Array]:
        return options.backend.backward(
            query, kv, selection, d_out, lse, delta, scale=options.scale
        )

    if shards.streams:
        by_owner = SelectionByOwner(selection, shards)

        def visit(
            so_far: jax.Array, kv: jax.Array, owner: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            d_query, d_kv = run(kv, by_owner.held_by(owner))
            return so_far + d_query.astype(wide), d_kv

        d_query, d_kv = shards.circulate_with_sums(
            visit, jnp.zeros_like(query, wide), kv, jnp.zeros_like(kv, wide), _HOPS_PER_PASS
        )
    else:
        d_query, d_kv = run(shards.collect(kv), selection)
        d_kv = shards.return_sums(d_kv)
    return None, d_query.astype(query.dtype), d_kv.astype(kv.dtype), None, d_sinks


_attend.defvjp(_forward, _backward)
