"""One token of the delta rule, as the recurrence itself. A chunk would be all but empty."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.contracts.gated_delta_rule import (
    DeltaInputs,
    DeltaOptions,
    GatedDeltaRuleBackend,
    StepInputs,
)
from jaxdsa._src.ops.gated_delta_rule.xla import for_each_head, log_decay_of
from jaxdsa._src.sequence.documents import PADDING


def single_step(
    backend: GatedDeltaRuleBackend[Any],
    inputs: DeltaInputs,
    state: jax.Array,
    options: DeltaOptions,
) -> tuple[jax.Array, jax.Array]:
    """As `GatedDeltaRuleBackend.forward` for T = 1. Padding leaves the state as it is."""
    batch, _, heads, _ = inputs.value.shape
    real = inputs.roles[..., None] != PADDING
    query, key, value, gate, beta = (
        jnp.where(real, x.reshape(batch, x.shape[2], -1), 0).astype(state.dtype) for x in inputs[:5]
    )
    query, key = for_each_head(query, key, heads, options, axis=1)
    log_decay = log_decay_of(gate[None, :, :, None], inputs, options.lower_bound)[0, :, :, 0]
    decay = jnp.broadcast_to(jnp.exp(jnp.where(real, log_decay, 0)), key.shape)
    out, state = backend.step(StepInputs(query, key, decay, value, beta[..., 0]), state)
    return out[:, None].astype(inputs.value.dtype), state
