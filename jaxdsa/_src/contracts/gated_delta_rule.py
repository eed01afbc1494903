"""What a backend of `gated_delta_rule` is given, and what it provides."""

import dataclasses
import numbers
from typing import Any, NamedTuple, Protocol, TypeVar

import jax

from jaxdsa._src.contracts.elementwise import ElementwiseBackend

Prepared = TypeVar("Prepared")

CHUNK = 64
NORM_EPSILON = 1e-6
# Its exponential is exactly 0 in float32, so it restarts a state, and lower values change nothing.
LOWEST_LOG_DECAY = -110.0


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
    roles: Any  # [B, T], from `roles_of`.

    @property
    def per_channel(self) -> bool:
        return len(self.gate.shape) > len(self.beta.shape)


class StepInputs(NamedTuple):
    """One token for each value head, in the state's type. Padding has decay 1 and the rest 0."""

    query: Any  # [B, H, K], normalised and scaled.
    key: Any
    decay: Any  # [B, H, K]
    value: Any  # [B, H, V]
    beta: Any  # [B, H]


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


class GatedDeltaRuleBackend(Protocol[Prepared]):
    """The chunked delta rule on one rank. States are float32 [B, H, K, V]."""

    @property
    def elementwise(self) -> ElementwiseBackend:
        """For the work of a layer around this operation."""

    def declines(self, dtype: Any, *, key_dim: int, value_dim: int) -> str | None: ...

    def prepare(self, inputs: DeltaInputs, /, *, options: DeltaOptions) -> Prepared:
        """Whatever the other functions share that does not depend on the state."""

    def forward(
        self, inputs: DeltaInputs, prepared: Prepared, state: jax.Array, /, *, options: DeltaOptions
    ) -> tuple[jax.Array, jax.Array]:
        """The output and the final state."""

    def backward(
        self,
        inputs: DeltaInputs,
        prepared: Prepared,
        state: jax.Array,
        d_out: jax.Array,
        d_final: jax.Array,
        /,
        *,
        options: DeltaOptions,
    ) -> tuple[DeltaInputs, jax.Array]:
        """The gradients of the inputs and of the entering state."""

    def step(self, inputs: StepInputs, state: jax.Array, /) -> tuple[jax.Array, jax.Array]:
        """The output [B, H, V] and the next state, which can take the first one's memory."""

    def summarize(
        self, inputs: DeltaInputs, prepared: Prepared, /, *, options: DeltaOptions
    ) -> jax.Array:
        """[B, H, K, V + K]: the row takes a state S to `M @ S + h`, and this is `[h | M]`."""

    def summarize_backward(
        self,
        inputs: DeltaInputs,
        prepared: Prepared,
        d_out: jax.Array,
        d_final: jax.Array,
        /,
        *,
        options: DeltaOptions,
    ) -> jax.Array:
        """The gradient of the entering state, which does not depend on that state."""
