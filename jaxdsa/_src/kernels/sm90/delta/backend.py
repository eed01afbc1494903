"""`GatedDeltaRuleBackend` on Hopper: padding to whole chunks and 128 channels, and launches."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.contracts.elementwise import ElementwiseBackend
from jaxdsa._src.contracts.gated_delta_rule import CHUNK, DeltaInputs, DeltaOptions, StepInputs
from jaxdsa._src.kernels.common.elementwise import backend as elementwise_kernels
from jaxdsa._src.kernels.common.family import beyond_limits
from jaxdsa._src.kernels.common.launch import (
    fold_and_pad,
    launches_kernels,
    pad_to,
    round_up,
    unfold,
)
from jaxdsa._src.kernels.common.tiles import TILE
from jaxdsa._src.kernels.sm90.delta import scan
from jaxdsa._src.kernels.sm90.delta.channel_gradients import channel_gradients
from jaxdsa._src.kernels.sm90.delta.chunks import WIDTH, Padding, Prepared
from jaxdsa._src.kernels.sm90.delta.head_gradients import head_gradients
from jaxdsa._src.kernels.sm90.delta.prepare import prepare_chunks
from jaxdsa._src.kernels.sm90.delta.step import update_states
from jaxdsa._src.kernels.sm90.delta.steps import Operands
from jaxdsa._src.sequence.documents import PADDING

elementwise: ElementwiseBackend = elementwise_kernels


def declines(dtype: Any, *, key_dim: int, value_dim: int) -> str | None:
    return beyond_limits(dtype, key=(key_dim, WIDTH), value=(value_dim, WIDTH))


@launches_kernels
def prepare(inputs: DeltaInputs, *, options: DeltaOptions) -> Prepared:
    folded, padding = _fold_inputs(inputs)
    prepared = prepare_chunks(folded, padding.count, options)
    return jax.tree.map(lambda x: x.reshape(len(inputs.roles), -1, *x.shape[1:]), prepared)


@launches_kernels
def forward(
    inputs: DeltaInputs, prepared: Prepared, state: jax.Array, *, options: DeltaOptions
) -> tuple[jax.Array, jax.Array]:
    final, out = scan.scan_outputs(*_operands(inputs, prepared), _to_kernel(state))
    return _unfold(out, inputs.value), _from_kernel(final, state)


@launches_kernels
def backward(
    inputs: DeltaInputs,
    prepared: Prepared,
    state: jax.Array,
    d_out: jax.Array,
    d_final: jax.Array,
    *,
    options: DeltaOptions,
) -> tuple[DeltaInputs, jax.Array]:
    operands, padding = _operands(inputs, prepared)
    d_state, scanned = scan.scan_both_ways(
        operands, padding, _to_kernel(state), _fold(d_out), _to_kernel(d_final)
    )
    to_inputs = channel_gradients if inputs.per_channel else head_gradients
    folded = jax.tree.map(fold_batch, prepared)
    found = to_inputs(_fold_inputs(inputs)[0], padding.count, folded, scanned, options)

    def summed(terms: Any, parameter: Any) -> Any:
        if parameter is None:
            return None
        total = terms.reshape(len(parameter), -1, *terms.shape[1:]).sum(axis=1)
        return total[tuple(map(slice, parameter.shape))]

    gradients = (
        *(_unfold(_sum_groups(d, x), x) for d, x in zip(found[:2], inputs, strict=False)),
        *map(_unfold, found[2:5], inputs[2:5]),
        *map(summed, found[5:7], inputs[5:7]),
        None,
    )
    return DeltaInputs._make(gradients), _from_kernel(d_state, state)


@launches_kernels
def step(inputs: StepInputs, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    def fold(x: jax.Array) -> jax.Array:
        return fold_and_pad(x, *(round_up(size, TILE) for size in x.shape[2:]))

    out, updated = update_states(jax.tree.map(fold, inputs), fold(state))
    return unfold(out, inputs.value.shape), unfold(updated, state.shape)


@launches_kernels
def summarize(inputs: DeltaInputs, prepared: Prepared, *, options: DeltaOptions) -> jax.Array:
    (batch, _, heads, value_dim), key_dim = inputs.value.shape, inputs.key.shape[-1]
    start = jnp.broadcast_to(jnp.eye(2 * WIDTH, WIDTH, -WIDTH), (batch, heads, 2 * WIDTH, WIDTH))
    both = scan.scan_summary(*_operands(inputs, prepared), start).mT[:, :, :key_dim]
    return jnp.concatenate([both[..., :value_dim], both[..., WIDTH : WIDTH + key_dim]], axis=-1)


@launches_kernels
def summarize_backward(
    inputs: DeltaInputs,
    prepared: Prepared,
    d_out: jax.Array,
    d_final: jax.Array,
    *,
    options: DeltaOptions,
) -> jax.Array:
    operands, padding = _operands(inputs._replace(value=d_out), prepared)
    return _from_kernel(scan.scan_gradient_summary(operands, padding, _to_kernel(d_final)), d_final)


def _fold(x: jax.Array) -> jax.Array:
    """[B, T, ...] to [N, ...], in whole chunks and with any channels at the kernels' width."""
    channels = (WIDTH,) * (x.ndim == 4)
    return fold_batch(pad_to(x, len(x), round_up(x.shape[1], CHUNK), *x.shape[2:3], *channels))


def _unfold(x: jax.Array, like: jax.Array) -> jax.Array:
    x = x.reshape(len(like), -1, *x.shape[1:])
    return x[tuple(map(slice, like.shape))].astype(like.dtype)


def _fold_inputs(inputs: DeltaInputs) -> tuple[DeltaInputs, Padding]:
    gate, dt_bias = inputs.gate, inputs.dt_bias
    if not inputs.per_channel or gate.dtype.itemsize not in (2, 4):
        gate = gate.astype(jnp.float32)
    if inputs.per_channel and dt_bias is not None:
        dt_bias = pad_to(dt_bias, *dt_bias.shape[:2], WIDTH)
    *tokens, roles = map(_fold, (*inputs[:3], gate, inputs.beta.astype(jnp.float32), inputs.roles))
    count = (roles == PADDING).reshape(-1, CHUNK).sum(axis=1, dtype=jnp.int32)
    return DeltaInputs._make((*tokens, inputs.a_log, dt_bias, roles)), Padding(roles, count)


def _operands(inputs: DeltaInputs, prepared: Prepared) -> tuple[Operands, Padding]:
    (inputs, padding), ready = _fold_inputs(inputs), jax.tree.map(fold_batch, prepared)
    query, key = (ready.query, ready.k_from_start) if inputs.per_channel else inputs[:2]
    tiles = ready.wy_inverse, inputs.value, key, ready.k_to_end, query, ready.a_qk
    return Operands(ready.scales, *tiles), padding


def _sum_groups(gradient: jax.Array, like: jax.Array) -> jax.Array:
    return gradient.reshape(len(gradient), like.shape[2], -1, WIDTH).sum(axis=2)


def _to_kernel(state: jax.Array) -> jax.Array:
    return pad_to(state, *state.shape[:2], WIDTH, WIDTH).mT


def _from_kernel(state: jax.Array, like: jax.Array) -> jax.Array:
    return state.mT[tuple(map(slice, like.shape))]
