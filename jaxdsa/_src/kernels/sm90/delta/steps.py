"""One step of the scans: what a chunk does to the state S, or to dS.

    v_new = T (beta V - beta K S)  (that is, U - W S)
    O = Q S + A_qk v_new           S = decay S + Kᵀ v_new

A consumer holds 64 value channels of Sᵀ, so that it is the A operand of every WGMMA and never
leaves the registers. Everything here is therefore transposed, and tokens are columns. For TMA, a
step stages its result for each token in the tile of V, and the state that entered it in that of K.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.delta import chunks
from jaxdsa._src.kernels.common.delta.chunks import (
    HALVES,
    Operands,
    by_column,
    read,
    write,
)
from jaxdsa._src.kernels.common.tiles import TILE
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum


def output_step(tiles: Operands, state: jax.Array) -> jax.Array:
    dtype = tiles.value.dtype
    rounded = state.astype(dtype)

    def read_state(ks: Ref, qs: Ref) -> tuple[jax.Array, jax.Array]:
        plgpu.wgmma(ks, rounded, transposed(tiles.k_from_start))
        plgpu.wgmma(qs, rounded, transposed(tiles.query))
        beta_v = _beta_v(tiles)
        v_new = _v_new(tiles, beta_v, plgpu.wgmma_accumulator_load(ks, wait_n=1))
        return v_new, qs[...] * by_column(tiles.scales, chunks.QS_SCALE)

    def accumulate(accumulators: tuple[Ref, Ref]) -> None:
        plgpu.wgmma(accumulators[0], v_new.astype(dtype), transposed(tiles.a_qk))
        plgpu.wgmma(accumulators[1], scaled, tiles.update_key)

    v_new, out = pl.run_scoped(read_state, *[plgpu.ACC((TILE, TILE), jnp.float32)] * 2)
    scaled = _scaled_v_new(tiles, v_new)
    starts = plgpu.ACC.init(out), plgpu.ACC.init(_decayed(tiles, state))
    out, state = pl.run_state(accumulate)(starts)
    write(transposed(tiles.value), out)  # A warp overwrites only the channels that it read.
    plgpu.commit_smem()
    return state


def state_step(tiles: Operands, state: jax.Array) -> jax.Array:
    rounded = state.astype(tiles.value.dtype)
    state, v_new = _advance(tiles, state, rounded, lambda: _beta_v(tiles))
    _stage_for_tma(tiles, v_new, rounded)
    return state


def summary_step(tiles: Operands, state: jax.Array) -> jax.Array:
    """Warpgroup 0 carries h. Warpgroup 1 carries M, which is the same recurrence with V = 0."""
    has_values = (1 - lax.axis_index("warpgroup")).astype(jnp.float32)
    rounded = state.astype(tiles.value.dtype)
    return _advance(tiles, state, rounded, lambda: _beta_v(tiles) * has_values)[0]


def gradient_step(tiles: Operands, d_state: jax.Array, keeps: bool) -> jax.Array:
    dtype = tiles.value.dtype
    rounded = d_state.astype(dtype)

    def pull_back(via_state: Ref, via_out: Ref) -> tuple[jax.Array, jax.Array, jax.Array]:
        plgpu.wgmma(via_state, rounded, transposed(tiles.update_key))
        plgpu.wgmma(via_out, transposed(tiles.value), tiles.a_qk)
        d_out = (read(transposed(tiles.value)) * by_column(tiles.scales, chunks.QS_SCALE)).astype(
            dtype
        )
        decayed = _decayed(tiles, d_state)
        return (
            via_state[...] * by_column(tiles.scales, chunks.V_NEW_SCALE) + via_out[...],
            d_out,
            decayed,
        )

    d_v_new, d_out, d_state = pl.run_scoped(pull_back, *[plgpu.ACC((TILE, TILE), jnp.float32)] * 2)
    d_residual = wgmma_sum([(d_v_new.astype(dtype), tiles.wy_inverse)])
    d_ks = (d_residual * -by_column(tiles.scales, chunks.KS_SCALE)).astype(dtype)
    d_state = wgmma_sum([(d_out, tiles.query), (d_ks, tiles.k_from_start)], plus=d_state)
    if keeps:
        _stage_for_tma(tiles, d_residual, rounded)
    return d_state


def _advance(
    tiles: Operands, state: jax.Array, rounded: jax.Array, beta_v: Callable[[], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    def read_state(ks: Ref) -> tuple[jax.Array, jax.Array]:
        plgpu.wgmma(ks, rounded, transposed(tiles.k_from_start))
        values, decayed = beta_v(), _decayed(tiles, state)
        return _v_new(tiles, values, ks[...]), decayed

    v_new, decayed = pl.run_scoped(read_state, plgpu.ACC((TILE, TILE), jnp.float32))
    return wgmma_sum([(_scaled_v_new(tiles, v_new), tiles.update_key)], plus=decayed), v_new


def _beta_v(tiles: Operands) -> jax.Array:
    return read(transposed(tiles.value)) * by_column(tiles.scales, chunks.BETA)


def _v_new(tiles: Operands, beta_v: jax.Array, ks: jax.Array) -> jax.Array:
    residual = beta_v - ks * by_column(tiles.scales, chunks.KS_SCALE)
    return wgmma_sum([(residual.astype(tiles.value.dtype), transposed(tiles.wy_inverse))])


def _scaled_v_new(tiles: Operands, v_new: jax.Array) -> jax.Array:
    return (v_new * by_column(tiles.scales, chunks.V_NEW_SCALE)).astype(tiles.value.dtype)


def _decayed(tiles: Operands, state: jax.Array) -> jax.Array:
    return state * by_column(tiles.scales, chunks.DECAY, len(HALVES))


def _stage_for_tma(tiles: Operands, per_token: jax.Array, state: jax.Array) -> None:
    plgpu.commit_smem()  # Every warp is done with the keys.
    write(transposed(tiles.value), per_token)
    write(tiles.k_from_start, state)
    plgpu.commit_smem()
