"""`GatedDeltaRuleBackend` over any family's kernels: padding to whole chunks and 128 channels."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import fold_batch
from jaxdsa._src.contracts.elementwise import ElementwiseBackend
from jaxdsa._src.contracts.gated_delta_rule import CHUNK, DeltaInputs, DeltaOptions, StepInputs
from jaxdsa._src.kernels.common.delta.chunks import WIDTH, Operands, Padding, Prepared, Scanned
from jaxdsa._src.kernels.common.delta.step import update_states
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
from jaxdsa._src.sequence.documents import PADDING


class Scans(Protocol):
    """The kernels that go through a row chunk by chunk. Their states are [B, H, V, K]."""

    def scan_outputs(
        self, operands: Operands, padding: Padding, state: jax.Array
    ) -> list[jax.Array]:
        """The final state and the output."""

    def scan_summary(self, operands: Operands, padding: Padding, state: jax.Array) -> jax.Array:
        """The final state, from one that has K more rows, whose values are 0."""

    def scan_both_ways(
        self,
        operands: Operands,
        padding: Padding,
        state: jax.Array,
        d_out: jax.Array,
        d_final: jax.Array,
    ) -> tuple[jax.Array, Scanned]:
        """The gradient of the first state, and each chunk's state and its gradient."""

    def scan_gradient_summary(
        self, operands: Operands, padding: Padding, d_state: jax.Array
    ) -> jax.Array:
        """The gradient of the first state."""


class ChunkedDeltaRule:
    """The kernels get the batch folded into whole chunks, and each chunk's count of padding."""

    elementwise: ElementwiseBackend = elementwise_kernels

    def __init__(
        self,
        prepare_chunks: Callable[[DeltaInputs, jax.Array, DeltaOptions], Prepared],
        scans: Scans,
        input_gradients: Callable[
            [DeltaInputs, jax.Array, Prepared, Scanned, DeltaOptions], DeltaInputs
        ],
    ) -> None:
        self._prepare_chunks, self._scans = prepare_chunks, scans
        self._input_gradients = input_gradients
        self.prepare = launches_kernels(self._prepare)
        self.forward = launches_kernels(self._forward)
        self.backward = launches_kernels(self._backward)
        self.step = launches_kernels(self._step)
        self.summarize = launches_kernels(self._summarize)
        self.summarize_backward = launches_kernels(self._summarize_backward)

    def declines(self, dtype: Any, *, key_dim: int, value_dim: int) -> str | None:
        return beyond_limits(dtype, key=(key_dim, WIDTH), value=(value_dim, WIDTH))

    def _prepare(self, inputs: DeltaInputs, *, options: DeltaOptions) -> Prepared:
        folded, padding = _fold_inputs(inputs)
        prepared = self._prepare_chunks(folded, padding.count, options)
        return jax.tree.map(lambda x: x.reshape(len(inputs.roles), -1, *x.shape[1:]), prepared)

    def _forward(
        self, inputs: DeltaInputs, prepared: Prepared, state: jax.Array, *, options: DeltaOptions
    ) -> tuple[jax.Array, jax.Array]:
        final, out = self._scans.scan_outputs(*_operands(inputs, prepared), _to_kernel(state))
        return _unfold(out, inputs.value), _from_kernel(final, state)

    def _backward(
        self,
        inputs: DeltaInputs,
        prepared: Prepared,
        state: jax.Array,
        d_out: jax.Array,
        d_final: jax.Array,
        *,
        options: DeltaOptions,
    ) -> tuple[DeltaInputs, jax.Array]:
        operands, padding = _operands(inputs, prepared)
        d_state, scanned = self._scans.scan_both_ways(
            operands, padding, _to_kernel(state), _fold(d_out), _to_kernel(d_final)
        )
        folded = jax.tree.map(fold_batch, prepared)
        found = self._input_gradients(
            _fold_inputs(inputs)[0], padding.count, folded, scanned, options
        )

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

    def _step(self, inputs: StepInputs, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        def fold(x: jax.Array) -> jax.Array:
            return fold_and_pad(x, *(round_up(size, TILE) for size in x.shape[2:]))

        out, updated = update_states(jax.tree.map(fold, inputs), fold(state))
        return unfold(out, inputs.value.shape), unfold(updated, state.shape)

    def _summarize(
        self, inputs: DeltaInputs, prepared: Prepared, *, options: DeltaOptions
    ) -> jax.Array:
        (batch, _, heads, value_dim), key_dim = inputs.value.shape, inputs.key.shape[-1]
        start = jnp.broadcast_to(
            jnp.eye(2 * WIDTH, WIDTH, -WIDTH), (batch, heads, 2 * WIDTH, WIDTH)
        )
        both = self._scans.scan_summary(*_operands(inputs, prepared), start).mT[:, :, :key_dim]
        return jnp.concatenate([both[..., :value_dim], both[..., WIDTH : WIDTH + key_dim]], axis=-1)

    def _summarize_backward(
        self,
        inputs: DeltaInputs,
        prepared: Prepared,
        d_out: jax.Array,
        d_final: jax.Array,
        *,
        options: DeltaOptions,
    ) -> jax.Array:
        operands, padding = _operands(inputs._replace(value=d_out), prepared)
        return _from_kernel(
            self._scans.scan_gradient_summary(operands, padding, _to_kernel(d_final)), d_final
        )


def _fold(x: jax.Array) -> jax.Array:
    """[B, T, ...] to [N, ...], in whole chunks and with any channels at the kernels' width."""
    channels = (WIDTH,) if x.ndim == 4 else ()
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
