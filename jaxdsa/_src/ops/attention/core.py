"""One rank's sparse attention, with its exchanges and its gradient."""

import dataclasses
import functools
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxdsa._src.ops import remat
from jaxdsa._src.ops.attention import xla
from jaxdsa._src.ops.attention.keys import Keys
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
_NO_GRADIENT: Any = None


@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    scale: float
    value_dim: int
    implementation: Implementation
    repeatable: bool

    @property
    def backend(self) -> ModuleType:
        return load(self.implementation, xla, "sparse_attention")


def attention_options(
    dtype: Any,
    dim: int,
    value_dim: int,
    scale: float,
    implementation: Implementation | None,
    repeatable: bool,
    *,
    rotates: bool = False,
) -> AttentionOptions:
    limits = {"key_width": (dim, WIDEST_KEY), "value_width": (value_dim, WIDEST_VALUE)}
    # The kernels turn a pair of channels within one thread.
    odd = f"with inverse_rope the kernels need an even value_dim, not {value_dim}"
    obstacle = odd if rotates and value_dim % 2 else None
    chosen = choose("sparse_mla", implementation, dtype, obstacle, **limits)
    return AttentionOptions(scale, value_dim, chosen, bool(repeatable))


class _Inputs(NamedTuple):
    query: jax.Array
    shared: Keys
    local: Keys | None
    sinks: jax.Array
    inverse_angles: jax.Array | None


def attend(
    shards: Shards[Any],
    query: jax.Array,
    kv: jax.Array,
    selection: Selection,
    sinks: jax.Array | None = None,
    inverse_angles: jax.Array | None = None,
    *,
    local: Keys | None = None,
    options: AttentionOptions,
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
def _attend(options: AttentionOptions, *arguments: Any) -> tuple[jax.Array, jax.Array]:
    return _forward(options, *arguments)[0]


def _forward(
    options: AttentionOptions, shards: Shards[Any], inputs: _Inputs
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    query, (kv, selection), local, sinks, angles = inputs

    def run(keys: Keys, sinks: jax.Array) -> Partial:
        sizes = {"scale": options.scale, "value_dim": options.value_dim}
        return Partial(*options.backend.forward(query, *keys, sinks, angles, **sizes))

    if shards.streams:
        by_owner, no_sinks = SelectionByOwner(selection, shards), jnp.full_like(sinks, -jnp.inf)

        def visit(so_far: Partial, kv: jax.Array, owner: jax.Array) -> Partial:
            return so_far.merge(run(Keys(kv, by_owner.held_by(owner)), no_sinks))

        whole = shards.circulate(visit, Partial.empty(query, options.value_dim), kv, _HOPS_PER_PASS)
        if local is not None:
            whole = whole.merge(run(local, no_sinks))
        out, lse = whole.with_sinks(sinks[:, None]).astype(query.dtype), whole.lse
    else:
        out, lse = run(Keys(shards.collect(kv), selection).followed_by(local), sinks)
    out, lse = checkpoint_name(out, remat.OUTPUT), checkpoint_name(lse, remat.LSE)
    # Only this rank's keys are kept, so that what a layer saves does not grow with the mesh.
    return (out, jnp.logaddexp(lse, sinks[:, None])), (shards, inputs, out, lse)


def _backward(options: AttentionOptions, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    shards, (query, (kv, selection), local, sinks, angles), out, lse_of_keys = residuals
    (d_out, d_lse), wide = cotangents, lse_of_keys.dtype
    lse = jnp.logaddexp(lse_of_keys, sinks[:, None])

    def run(keys: Keys, out: jax.Array | None, delta: jax.Array) -> tuple[jax.Array, ...]:
        return options.backend.backward(
            query,
            *keys,
            d_out,
            out,
            lse,
            delta,
            angles,
            scale=options.scale,
            repeatable=options.repeatable,
        )

    if shards.streams:
        # Once, so that no hop reads the output.
        by_owner, delta = SelectionByOwner(selection, shards), xla.alignment(d_out, out) - d_lse

        def visit(
            so_far: jax.Array, kv: jax.Array, owner: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            d_query, d_kv, _ = run(Keys(kv, by_owner.held_by(owner)), None, delta)
            return so_far + d_query.astype(wide), d_kv

        d_query, d_kv = shards.circulate_with_sums(
            visit, jnp.zeros_like(query, wide), kv, jnp.zeros_like(kv, wide), _HOPS_PER_PASS
        )
        if local is not None:
            from_local, d_local, _ = run(local, None, delta)
            d_query += from_local
    else:
        whole = shards.collect(kv)
        d_query, d_both, delta = run(Keys(whole, selection).followed_by(local), out, -d_lse)
        d_whole, d_local = jnp.split(d_both, [whole.shape[1]], axis=1)
        d_kv = shards.return_sums(d_whole)
    sink_weight = share(sinks[:, None], lse)
    d_sinks = -jnp.where(sink_weight == 0, 0, sink_weight * delta).sum(axis=1)
    return None, _Inputs(
        d_query.astype(query.dtype),
        Keys(d_kv.astype(kv.dtype), _NO_GRADIENT),
        None if local is None else Keys(d_local.astype(kv.dtype), _NO_GRADIENT),
        d_sinks,
        None,
    )


_attend.defvjp(_forward, _backward)
