"""What the delta rule's paths are given: its inputs, its gate, and each token's role."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.sequence.documents import coordinates_of

CHUNK = 64
NORM_EPSILON = 1e-6
# Its exponential is exactly 0 in float32, so it restarts a state, and lower values change nothing.
LOWEST_LOG_DECAY = -110.0

PADDING, CONTINUES, RESTARTS = 0, 1, 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DecayGate:
    """A log decay that `gated_delta_rule` computes as it reads it, so that it is never stored.

    With `z = raw + dt_bias` it is `-exp(a_log) * softplus(z)`, or, given a `lower_bound`,
    `lower_bound * sigmoid(exp(a_log) * z)`. The second is another function, not a clamp.

    Attributes:
      raw: [B, T, H] for a decay per head, or [B, T, H, K] for one per channel.
      a_log: [H].
      dt_bias: [H] or [H, K], to match `raw`.
      lower_bound: None, or a Python number from -5 up to, but not including, 0.
    """

    raw: Any
    a_log: Any
    dt_bias: Any
    lower_bound: float | None = dataclasses.field(default=None, metadata={"static": True})


class DeltaInputs(NamedTuple):
    """Every array has a batch axis, so that `vmap` and a rank's pieces just make it longer."""

    query: jax.Array  # [B, T, Hk, K]
    key: jax.Array
    value: Any  # [B, T, H, V]
    gate: jax.Array  # [B, T, H] or [B, T, H, K]: the log decay, or with `a_log` its raw input.
    beta: Any  # [B, T, H]
    a_log: Any  # [B, H] or None.
    dt_bias: Any  # [B, H], [B, H, K] or None.
    roles: Any  # [B, T]

    @property
    def per_channel(self) -> bool:
        return len(self.gate.shape) > len(self.beta.shape)


class DeltaOptions(NamedTuple):
    scale: float
    normalize: bool
    lower_bound: float | None


def check_lower_bound(name: str, bound: Any) -> float | None:
    if bound is not None and not (isinstance(bound, numbers.Real) and -5 <= float(bound) < 0):
        raise ValueError(
            f"{name} must be None, or a Python number of at least -5 and below 0; got {bound!r}."
        )
    return None if bound is None else float(bound)


def roles_of(segment_ids: jax.Array) -> jax.Array:
    """The first document does not restart: the entering state is its own."""
    document, position = coordinates_of(segment_ids)
    roles = jnp.where((document > 0) & (position == 0), RESTARTS, CONTINUES)
    return jnp.where(document < 0, PADDING, roles).astype(jnp.int32)
