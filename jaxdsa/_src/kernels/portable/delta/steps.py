"""One step of the scans: what a chunk does to the state S, or to its gradient.

    v_new = T (beta V - beta K S)      O = Q S + A_qk v_new      S = decay S + Kᵀ v_new

A block holds 64 value channels of one head's Sᵀ in registers, as the left operand of its products.
Everything here is therefore transposed, and tokens are columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.delta import chunks
from jaxdsa._src.kernels.common.delta.chunks import HALVES, Operands, by_column, read, write
from jaxdsa._src.kernels.common.tiles import TILE
from jaxdsa._src.kernels.portable.delta.tiles import store
from jaxdsa._src.kernels.portable.toolkit import mma_sum, transposed

# The operands that each phase of a step reads. The scales serve all three.
FORWARD_PHASES = ("scales", "value", "k_from_start"), ("wy_inverse", "query", "a_qk"), ("k_to_end",)
BACKWARD_PHASES = (
    ("scales", "value", "k_to_end", "a_qk"),
    ("wy_inverse", "query"),
    ("k_from_start",),
)


class Results(NamedTuple):
    """Arrays, or one step's part of them. A scan stores those that are not None."""

    out: Ref = None  # [N, H, V]
    per_token: Ref = None  # [chunk * H, V, 64]: v_new, or the gradient of what T turns into it.
    states: Ref = None  # [chunk * H, V, K]: the state, or its gradient, that enters the step.


class Step(NamedTuple):
    tiles: Operands
    begin_phase: Callable[[int], None]  # Waits for its tiles, and gives up those of the last one.
    results: Results
    has_values: jax.Array  # 0 in the blocks that carry a summary's M, which has V = 0. Else 1.

    @property
    def staging(self) -> Ref:
        """Results leave through T's tile, which is spent early in the middle phase."""
        return self.tiles.wy_inverse

    def scales(self, row: int) -> jax.Array:
        return by_column(self.tiles.scales, row)

    def decayed(self, state: jax.Array) -> jax.Array:
        return state * by_column(self.tiles.scales, chunks.DECAY, len(HALVES))

    def keep(self, per_token: jax.Array, state: jax.Array) -> None:
        """Stores what the last backward kernel needs, if this scan is for that."""
        if self.results.states is None:
            return
        store(self.results.per_token, per_token, self.staging)
        for half in HALVES:
            part = state[:, half.start : half.start + TILE]
            store(self.results.states.at[:, half], part, self.staging)


def forward_step(step: Step, state: jax.Array) -> jax.Array:
    tiles, dtype = step.tiles, step.tiles.value.dtype
    rounded = state.astype(dtype)

    step.begin_phase(0)
    ks = mma_sum([(rounded, transposed(tiles.k_from_start))])
    beta_v = read(tiles.value.transpose((1, 0))) * (step.scales(chunks.BETA) * step.has_values)
    residual = (beta_v - ks * step.scales(chunks.KS_SCALE)).astype(dtype)

    step.begin_phase(1)
    v_new = mma_sum([(residual, transposed(tiles.wy_inverse))])
    written = (v_new * step.scales(chunks.V_NEW_SCALE)).astype(dtype)
    step.keep(v_new, rounded)
    if step.results.out is not None:
        out = mma_sum([(rounded, transposed(tiles.query))]) * step.scales(chunks.QS_SCALE)
        out = mma_sum([(v_new.astype(dtype), transposed(tiles.a_qk))], plus=out)
        write(step.staging, out)  # Only since Hopper can a write transpose, so the read does.
        store(step.results.out, chunks.read_narrow(step.staging.transpose((1, 0))), step.staging)

    step.begin_phase(2)
    return mma_sum([(written, tiles.k_to_end)], plus=step.decayed(state))


def backward_step(step: Step, d_state: jax.Array) -> jax.Array:
    """The `value` tile holds dO."""
    tiles, dtype = step.tiles, step.tiles.value.dtype
    rounded = d_state.astype(dtype)

    step.begin_phase(0)
    d_out = chunks.read_narrow(tiles.value.transpose((1, 0)))
    d_v_new = mma_sum([(rounded, transposed(tiles.k_to_end))]) * step.scales(chunks.V_NEW_SCALE)
    d_v_new = mma_sum([(d_out, tiles.a_qk)], plus=d_v_new).astype(dtype)

    step.begin_phase(1)
    d_residual = mma_sum([(d_v_new, tiles.wy_inverse)])
    d_ks = (d_residual * -step.scales(chunks.KS_SCALE)).astype(dtype)
    step.keep(d_residual, rounded)
    d_qs = (chunks.widen(d_out) * step.scales(chunks.QS_SCALE)).astype(dtype)
    d_state = mma_sum([(d_qs, tiles.query)], plus=step.decayed(d_state))

    step.begin_phase(2)
    return mma_sum([(d_ks, tiles.k_from_start)], plus=d_state)
