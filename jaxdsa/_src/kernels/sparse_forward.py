"""The forward kernel of sparse attention. `docs/kernels.md` explains the schedule."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels import ptx
from jaxdsa._src.kernels.compat import Ref, store_small
from jaxdsa._src.kernels.rotation import Rotation
from jaxdsa._src.kernels.selection import TiledSelection, TileWalk, mask_bias
from jaxdsa._src.kernels.tiles import (
    COMPILER_PARAMS,
    LOG2_E,
    LOWEST,
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    block_coordinates,
    down_rows,
    full,
    load_small,
    operand_buffer,
    transposed,
)

_STAGES = 3  # One tile is gathered, one scored and one summed at a time.


class _Shared(NamedTuple):
    values: Ref  # [stage, key, value channel]. The query enters and the output leaves here too.
    rest: Ref  # [2, 64, 64]: the keys' other channels, then the tile's weights.
    query_rest: Ref  # The query's channels that are not in registers.
    bias: Ref  # [stage, key]
    shrink: Ref  # [stage, head]: rescales the sum so far. An extra entry normalises it at the end.
    query_in: Ref
    values_in: Ref
    rest_in: Ref
    scored: Ref
    units_free: Ref
    summed: Ref
    normalized: Ref
    finished: Ref


def attend(
    query: jax.Array,
    kv: jax.Array,
    selection: TiledSelection,
    sinks: jax.Array,
    rotation: Rotation | None,
    *,
    scale: float,
    value_dim: int,
) -> tuple[jax.Array, jax.Array]:
    """[N, H, D], [S, D] and sinks [B, H] give the output [N, H, Dv] and the LSE without the sink.

    H is a multiple of 64, Dv one of 128, and D is Dv or Dv + 64.
    """
    tokens, heads, _ = query.shape

    def sparse_attention_forward(
        query: Ref,
        kv: Ref,
        selection: TiledSelection,
        sinks: Ref,
        rotation: Rotation | None,
        out: Ref,
        lse: Ref,
        *scratch: Ref,
    ) -> None:
        shared, warpgroup = _Shared(*scratch), lax.axis_index("warpgroup")
        # Blocks of one token are neighbours, so the second finds its keys in L2.
        token, group = block_coordinates(tokens, heads // TILE)
        group = pl.ds(group * TILE, TILE)
        walk = TileWalk.of(selection, token)

        @pl.when(warpgroup == 2)
        def _() -> None:
            plgpu.set_max_registers(184, action="increase")
            sink = sinks.at[lax.div(token, tokens // sinks.shape[0]), group]
            _score(query.at[token, group], sink, lse.at[token, group], walk, shared, scale)

        @pl.when(warpgroup < 2)
        def _() -> None:
            plgpu.set_max_registers(160, action="decrease")
            turn = rotation and rotation.of_token(token)
            _gather_and_sum(kv, out.at[token, group], turn, walk, shared, warpgroup)

    return plgpu.kernel(
        sparse_attention_forward,
        out_type=(
            jax.ShapeDtypeStruct((tokens, heads, value_dim), query.dtype),
            jax.ShapeDtypeStruct((tokens, heads), jnp.float32),
        ),
        scratch_types=_Shared(
            values=operand_buffer((_STAGES, TILE, value_dim), query.dtype),
            rest=operand_buffer((2, TILE, TILE), query.dtype),
            query_rest=operand_buffer((TILE, query.shape[2] - value_dim + TILE), query.dtype),
            bias=plgpu.SMEM((_STAGES, TILE), jnp.float32),
            shrink=plgpu.SMEM((_STAGES + 1, TILE), jnp.float32),
            normalized=plgpu.Barrier(),
            query_in=plgpu.Barrier(num_arrivals=2),
            values_in=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
            rest_in=plgpu.Barrier(num_arrivals=2, num_barriers=2),
            units_free=plgpu.Barrier(num_barriers=2),
            scored=plgpu.Barrier(num_barriers=_STAGES),
            summed=plgpu.Barrier(num_arrivals=2),
            finished=plgpu.Barrier(num_arrivals=2),
        ),
        grid=(tokens * heads // TILE,),
        grid_names=("block",),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, kv, selection, sinks, rotation)


def _score(query: Ref, sinks: Ref, lse: Ref, walk: TileWalk, shared: _Shared, scale: float) -> None:
    """One warpgroup keeps most of the query in registers and turns each tile into weights."""
    value_dim = shared.values.shape[2]
    has_rest = query.shape[1] > value_dim
    held_dim = value_dim - TILE  # 512 channels would need 192 registers, and 184 are left.
    entrance = shared.values.at[_STAGES - 1]  # First gathered into after step 0 is scored.
    plgpu.copy_gmem_to_smem(query.at[:, :value_dim], entrance, shared.query_in)
    plgpu.copy_gmem_to_smem(query.at[:, held_dim:], shared.query_rest, shared.query_in)
    plgpu.barrier_wait(shared.query_in)
    held = plgpu.load(entrance.at[:, :held_dim], layout=MATRIX)

    def step(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        top, total = carry
        stage, rest = lax.rem(index, _STAGES), shared.rest.at[lax.rem(index, 2)]
        plgpu.barrier_wait(shared.values_in.at[stage])
        values = shared.values.at[stage]

        def multiply(scores: Ref) -> None:
            plgpu.wgmma(scores, held, transposed(values.at[:, :held_dim]))
            plgpu.wgmma(scores, shared.query_rest.at[:, :TILE], transposed(values.at[:, held_dim:]))
            plgpu.barrier_wait(shared.rest_in.at[lax.rem(index, 2)])
            if has_rest:
                plgpu.wgmma(scores, shared.query_rest.at[:, TILE:], transposed(rest))
            # The previous tile is summed during this one's softmax, not during its products.
            plgpu.barrier_arrive(shared.units_free.at[lax.rem(index, 2)])

        bias = down_rows(load_small(shared.bias.at[stage], PER_COLUMN), TILE)
        scores = pl.run_state(multiply)(plgpu.ACC.init(bias))
        if has_rest:
            plgpu.commit_smem()  # Every warp has read `rest` before any overwrites it.
        new_top = jnp.maximum(top, scores.max(axis=1) * (scale * LOG2_E))
        shrink = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores * (scale * LOG2_E) - across_columns(new_top, TILE))
        rest[...] = weights.astype(query.dtype)
        store_small(shared.shrink.at[stage], shrink)
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.scored.at[stage])
        return new_top, total * shrink + weights.sum(axis=1)

    start = full((TILE,), LOWEST, PER_ROW), full((TILE,), 0, PER_ROW)
    top, total = lax.fori_loop(0, walk.steps, step, start)
    plgpu.barrier_arrive(shared.units_free.at[lax.rem(walk.steps, 2)])
    with_sink = total + jnp.exp2(load_small(sinks, PER_ROW) * LOG2_E - top)
    store_small(shared.shrink.at[_STAGES], jnp.where(total == 0, 0.0, 1 / with_sink))
    plgpu.barrier_arrive(shared.normalized)
    store_small(lse, top / LOG2_E + jnp.log(total))


def _gather_and_sum(
    kv: Ref, out: Ref, rotation: Rotation | None, walk: TileWalk, shared: _Shared, side: jax.Array
) -> None:
    """Each of two warpgroups gathers half of the keys, and sums half of the output's channels."""
    value_dim, half = out.shape[1], out.shape[1] // 2
    channels, keys = pl.ds(side * half, half), pl.ds(side * (TILE // 2), TILE // 2)
    load_ids = functools.partial(walk.load, layout=ptx.gather_layout(TILE // 2), slots=keys)

    def gather_values(index: Any, ids: jax.Array) -> None:
        stage = lax.rem(index, _STAGES)
        ptx.gather_rows(kv.at[:, :value_dim], ids, shared.values.at[stage, keys])
        store_small(shared.bias.at[stage, keys], mask_bias(ids))

    def gather_rest(index: Any, ids: jax.Array) -> None:
        if kv.shape[1] > value_dim:
            ptx.gather_rows(kv.at[:, value_dim:], ids, shared.rest.at[lax.rem(index, 2), keys])

    def hand_over(barriers: Ref, index: Any, pending: int) -> None:
        ptx.wait_for_gathers(pending)
        plgpu.commit_smem()
        pl.when(index < walk.steps)(
            lambda: plgpu.barrier_arrive(barriers.at[lax.rem(index, barriers.shape[0])])
        )

    def scaled(total: jax.Array, stage: Any) -> jax.Array:
        return total * across_columns(load_small(shared.shrink.at[stage], PER_ROW), half)

    def step(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total, ids = carry
        stage, weights = lax.rem(index, _STAGES), shared.rest.at[lax.rem(index, 2)]
        gather_values(index + 2, ids)
        next_ids = load_ids(index + 3)
        plgpu.barrier_wait(shared.scored.at[stage])
        total = scaled(total, stage)
        hand_over(shared.rest_in, index + 1, pending=1)
        plgpu.barrier_wait(shared.units_free.at[lax.rem(index + 1, 2)])

        def add_tile(accumulator: Ref) -> None:
            plgpu.wgmma(accumulator, weights, shared.values.at[stage, :, channels])
            hand_over(shared.values_in, index + 2, pending=0)

        total = pl.run_state(add_tile)(plgpu.ACC.init(total))
        plgpu.barrier_arrive(shared.summed)
        plgpu.barrier_wait(shared.summed)
        gather_rest(index + 2, ids)
        ptx.wait_for_gathers(pending=1)  # Only closes the group.
        return total, walk.only_real(index + 3, next_ids)

    first, second, third = (walk.only_real(index, load_ids(index)) for index in range(3))
    gather_values(0, first)
    gather_rest(0, first)
    ptx.wait_for_gathers(pending=1)
    gather_values(1, second)
    gather_rest(1, second)
    hand_over(shared.values_in, 0, pending=1)
    pl.when(walk.steps > 0)(lambda: plgpu.barrier_arrive(shared.rest_in.at[0]))
    hand_over(shared.values_in, 1, pending=0)
    plgpu.barrier_wait(shared.units_free.at[0])  # The query has left the last stage.
    total, _ = lax.fori_loop(0, walk.steps, step, (full((TILE, half), 0, MATRIX), third))
    ptx.wait_for_gathers()

    # The last gathers were of nothing, but did write zeros: leave through another stage.
    plgpu.barrier_wait(shared.normalized)
    exit_ = shared.values.at[lax.rem(walk.steps + 2, _STAGES)]
    _store_half(scaled(total, _STAGES), rotation, exit_, side)
    plgpu.commit_smem()
    plgpu.barrier_arrive(shared.finished)

    @pl.when(side == 0)
    def send() -> None:
        plgpu.barrier_wait(shared.finished)
        plgpu.copy_smem_to_gmem(exit_, out)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _store_half(result: jax.Array, rotation: Rotation | None, buffer: Ref, side: jax.Array) -> None:
    half = result.shape[1]
    buffer[:, pl.ds(side * half, half)] = result.astype(buffer.dtype)
    if rotation is None:
        return

    def store_turned(tile: int) -> None:
        first = tile * TILE % half
        turned = rotation.turn(result[:, first : first + TILE], tile)
        buffer[:, pl.ds(tile * TILE, TILE)] = turned.astype(buffer.dtype)

    for tile in rotation.tiles:
        pl.when(side == tile * TILE // half)(functools.partial(store_turned, tile))
