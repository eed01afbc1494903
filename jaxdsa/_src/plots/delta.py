"""The delta rule's state over time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.contracts.gated_delta_rule import DecayGate
from jaxdsa._src.ops.gated_delta_rule.api import gated_delta_rule
from jaxdsa._src.parallel.context import checked_segment_ids
from jaxdsa._src.plots import canvas
from jaxdsa._src.plots.canvas import Axes
from jaxdsa._src.reference import delta_rule as reference
from jaxdsa._src.sequence.documents import PADDING, RESTARTS, roles_of


def delta_state(
    key: Any,
    value: Any,
    *,
    log_decay: Any,
    beta: Any,
    normalize_qk: bool = False,
    segment_ids: Any = None,
    initial_state: Any = None,
    row: int = 0,
    head: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """How much one head's state holds in each key channel, after each token.

    The colour is the length of that channel's row of the state. Lines mark up to 100 boundaries of
    documents. All arguments but the last three are those of `gated_delta_rule`, in original order.

    Args:
      row: The batch row to draw.
      head: The value head to draw.
      ax: Where to draw.
    """
    inputs = {"log_decay": log_decay, "beta": beta, "initial_state": initial_state}
    checks = functools.partial(gated_delta_rule, key, key, value, implementation="xla", **inputs)
    jax.eval_shape(checks)
    (batch, tokens, heads, value_dim), key_dim = value.shape, key.shape[3]
    row, head = canvas.check_below("row", row, batch), canvas.check_below("head", head, heads)
    ids = np.asarray(checked_segment_ids(segment_ids, value))[row]
    gated = isinstance(log_decay, DecayGate)

    def step(state: jax.Array, token: Any) -> tuple[jax.Array, jax.Array]:
        role, key, value, gate, beta = token
        if gated:
            a_log, dt_bias = log_decay.a_log[head, None], log_decay.dt_bias[head, None]
            gate = DecayGate(gate, a_log, dt_bias, log_decay.lower_bound)
        _, after = reference.gated_delta_rule(
            *(key, key, value),
            log_decay=gate,
            beta=beta,
            normalize_qk=normalize_qk,
            initial_state=jnp.where(role == RESTARTS, 0, state),
            return_final_state=True,
        )
        state = jnp.where(role == PADDING, state, after)
        return state, jnp.linalg.norm(state[0, 0], axis=-1)

    def of_head(x: Any) -> np.ndarray:
        """Each token as a call of its own."""
        return np.asarray(x[row, :, head * x.shape[2] // heads], np.float32)[:, None, None, None]

    start = np.zeros((key_dim, value_dim)) if initial_state is None else initial_state[row, head]
    per_token = map(of_head, (key, value, log_decay.raw if gated else log_decay, beta))
    by_token = roles_of(jnp.asarray(ids[None]))[0], *per_token
    _, lengths = jax.lax.scan(step, jnp.asarray(start, jnp.float32)[None, None], by_token)

    ax = canvas.axes_or_new(ax, 9, 3.2)
    shown = np.asarray(lengths)[:: max(tokens // (4 * canvas.MOST_PIXELS), 1)].T
    extent = 0, tokens, key_dim - 0.5, -0.5
    image = ax.imshow(shown, vmin=0, extent=extent, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="length of the state's row")
    starts = canvas.boundaries(ids)
    ax.vlines(starts, -0.5, key_dim - 0.5, canvas.BOUNDARY_COLOUR, linewidths=1)
    ax.locator_params(integer=True)
    label = "token; lines are document boundaries" if len(starts) else "token"
    ax.set(title=f"The state of head {head}", xlabel=label, ylabel="key channel")
    return ax
