"""One token of the delta rule, as the recurrence itself. A chunk would be all but empty."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.contracts.delta import DeltaInputs, DeltaOptions
from jaxdsa._src.ops.delta.xla import for_each_head, log_decay_of
from jaxdsa._src.sequence.documents import PADDING


def single_step(
    inputs: DeltaInputs, state: jax.Array, options: DeltaOptions
) -> tuple[jax.Array, jax.Array]:
    """As `DeltaBackend.forward` for T = 1. Padding leaves the state as it is."""
    batch, _, heads, _ = inputs.value.shape
    real = inputs.roles[..., None] != PADDING
    query, key, value, gate, beta = (
        jnp.where(real, x.reshape(batch, x.shape[2], -1), 0).astype(state.dtype) for x in inputs[:5]
    )
    query, key = for_each_head(query, key, heads, options, axis=1)
    log_decay = log_decay_of(gate[None, :, :, None], inputs, options.lower_bound)[0, :, :, 0]
    decay = jnp.exp(jnp.where(real, log_decay, 0))
    # One pass reads the state, and one updates it in place. XLA would fuse them into a copy.
    probes = lax.optimization_barrier((key * decay, query * decay))
    recalled, out = ((x[..., None] * state).sum(axis=2) for x in probes)
    v_new = beta * (value - recalled)
    out += (query * key).sum(axis=-1, keepdims=True) * v_new
    state, decay, key, v_new, out = lax.optimization_barrier((state, decay, key, v_new, out))
    state = state * decay[..., None] + key[..., None] * v_new[:, :, None]
    return out[:, None].astype(inputs.value.dtype), state
