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
from jaxdsa._src.kernels.selection import TiledSelection, TileWalk
from jaxdsa._src.kernels.stages import STAGES, Stages, Turn, blocks_for, stage_of, take_turns
from jaxdsa._src.kernels.tiles import (
    COMPILER_PARAMS,
    LOG2_E,
    LOWEST,
    MATRIX,
    PER_ROW,
    TILE,
    across_columns,
    full,
    load_small,
    operand_buffer,
    transposed,
)

_SUMMERS, _SCORER, _FEEDER = 2, 2, 3  # The first two warpgroups sum.
_HELD = 384  # The query's channels that fit in the scorer's registers.


class _Shared(NamedTuple):
    # A token's query passes through before its keys. A tile's weights replace its `rest`, and the
    # factors that shrink the sum so far its `bias`. The output leaves through the last `values`.
    stages: Stages
    query_part: Ref
    query_rest: Ref
    scored: Ref
    units_free: Ref
    normalized: Ref

    @property
    def normalizer(self) -> Ref:
        return self.stages.bias.at[STAGES]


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
    tokens, heads, dim = query.shape
    blocks = blocks_for(tokens, heads)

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
        stages = shared.stages
        ptx.start_landings(stages.landed)

        def for_each_turn(serve: Any) -> None:
            def step(turn: Turn, place: jax.Array) -> jax.Array:
                walk = TileWalk.of(selection, turn.token)
                serve(turn, walk, place)
                return place + 1 + walk.with_a_step().steps

            take_turns(0, tokens, heads, blocks, step, jnp.int32(0))

        @pl.when(warpgroup == _FEEDER)
        def _() -> None:
            plgpu.set_max_registers(24, action="decrease")

            @for_each_turn
            def _(turn: Turn, walk: TileWalk, place: jax.Array) -> None:
                stages.feed_heads(place, turn.of(query), walk)
                stages.feed_keys(place + 1, kv, walk.with_a_step())

            stages.finish_feeding()

        @pl.when(warpgroup == _SCORER)
        def _() -> None:
            plgpu.set_max_registers(168, action="increase")
            stages.release_all()

            @for_each_turn
            def _(turn: Turn, walk: TileWalk, place: jax.Array) -> None:
                sink = sinks.at[lax.div(turn.token, tokens // sinks.shape[0]), turn.heads]
                _score(sink, turn.of(lse), walk.with_a_step().steps, place, shared, scale, dim)

            plgpu.barrier_wait(shared.normalized)

        @pl.when(warpgroup < _SUMMERS)
        def _() -> None:
            plgpu.set_max_registers(160, action="increase")
            plgpu.barrier_arrive(shared.normalized)

            @for_each_turn
            def _(turn: Turn, walk: TileWalk, place: jax.Array) -> None:
                own = rotation and rotation.of_token(turn.token)
                _sum(turn.of(out), own, walk.with_a_step().steps, place + 1, shared, warpgroup)

    return plgpu.kernel(
        sparse_attention_forward,
        out_type=(
            jax.ShapeDtypeStruct((tokens, heads, value_dim), query.dtype),
            jax.ShapeDtypeStruct((tokens, heads), jnp.float32),
        ),
        scratch_types=_Shared(
            stages=Stages.scratch(value_dim, query.dtype, missing=1, readers=1),
            query_part=operand_buffer((TILE, 2 * TILE), query.dtype),
            query_rest=operand_buffer((TILE, TILE), query.dtype),
            scored=plgpu.Barrier(num_barriers=STAGES),
            units_free=plgpu.Barrier(num_barriers=STAGES),
            normalized=plgpu.Barrier(num_arrivals=_SUMMERS),
        ),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_FEEDER + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, kv, selection, sinks, rotation)


def _take_query(place: jax.Array, shared: _Shared, has_rest: bool) -> list[Any]:
    """Its parts, in registers as far as they fit."""
    stages, parts = shared.stages, []
    for part in stages.parts:
        stages.wait(place, part)
        parts.append(plgpu.load(stages.part(place, part), layout=MATRIX))
        if part * stages.width >= _HELD:
            shared.query_part[...], parts[-1] = parts[-1], shared.query_part
        if has_rest and part == stages.part_with_rest:
            shared.query_rest[...] = plgpu.load(stages.rest_of(place), layout=MATRIX)
        stages.release(place, part)
    plgpu.commit_smem()
    return parts


def _score(
    sinks: Ref,
    lse: Ref,
    steps: jax.Array,
    place: jax.Array,
    shared: _Shared,
    scale: float,
    dim: int,
) -> None:
    """One warpgroup turns each tile into weights."""
    stages = shared.stages
    has_rest = dim > len(stages.parts) * stages.width
    query, first = _take_query(place, shared, has_rest), place + 1

    def let_sum(place: jax.Array) -> None:
        plgpu.barrier_arrive(shared.units_free.at[stage_of(place)])

    def step(place: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (top, total), stage, rest = carry, stage_of(place), stages.rest_of(place)

        def multiply(scores: Ref) -> None:
            for part in stages.parts:
                if part > 0:
                    stages.wait(place, part)
                plgpu.wgmma(scores, query[part], transposed(stages.part(place, part)))
                if has_rest and part == stages.part_with_rest:
                    plgpu.wgmma(scores, shared.query_rest, transposed(rest))
            # The previous tile is summed during this one's softmax, not during its products.
            pl.when(place > first)(lambda: let_sum(place - 1))

        stages.wait(place, 0)
        scores = pl.run_state(multiply)(plgpu.ACC.init(stages.bias_of(place)))
        plgpu.commit_smem()  # Every warp has read `rest` and `bias` before any overwrites them.
        new_top = jnp.maximum(top, scores.max(axis=1) * (scale * LOG2_E))
        shrink = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores * (scale * LOG2_E) - across_columns(new_top, TILE))
        rest[...] = weights.astype(rest.dtype)
        store_small(stages.bias.at[stage], shrink)
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.scored.at[stage])
        return new_top, total * shrink + weights.sum(axis=1)

    start = full((TILE,), LOWEST, PER_ROW), full((TILE,), 0, PER_ROW)
    top, total = lax.fori_loop(first, first + steps, step, start)
    with_sink = total + jnp.exp2(load_small(sinks, PER_ROW) * LOG2_E - top)
    plgpu.barrier_wait(shared.normalized)  # The previous token.
    store_small(shared.normalizer, jnp.where(total == 0, 0.0, 1 / with_sink))
    let_sum(first + steps - 1)
    store_small(lse, top / LOG2_E + jnp.log(total))


def _sum(
    out: Ref,
    rotation: Rotation | None,
    steps: jax.Array,
    first: jax.Array,
    shared: _Shared,
    side: jax.Array,
) -> None:
    """Each of two warpgroups sums every other part of the output's channels."""
    stages, last = shared.stages, first + steps - 1
    parts = [part + side for part in stages.parts[::_SUMMERS]]

    def scaled(totals: list[jax.Array], per_head: Ref) -> list[jax.Array]:
        factors = across_columns(load_small(per_head, PER_ROW), stages.width)
        return [total * factors for total in totals]

    def step(place: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        def add_tile(accumulators: list[Ref]) -> None:
            plgpu.barrier_wait(shared.units_free.at[stage_of(place)])
            for accumulator, part in zip(accumulators, parts, strict=True):
                plgpu.wgmma(accumulator, stages.rest_of(place), stages.part(place, part))
            for done, part in enumerate(parts, 1):
                plgpu.wgmma_wait(len(parts) - done)
                pl.when(place < last)(functools.partial(stages.release, place, part))

        plgpu.barrier_wait(shared.scored.at[stage_of(place)])
        totals = scaled(totals, stages.bias.at[stage_of(place)])
        return pl.run_state(add_tile)([plgpu.ACC.init(total) for total in totals])

    totals = lax.fori_loop(
        first, last + 1, step, [full((TILE, stages.width), 0, MATRIX) for _ in parts]
    )
    totals = scaled(totals, shared.normalizer)
    plgpu.barrier_arrive(shared.normalized)
    plgpu.commit_smem()  # Every warp is done with the values.
    for number, (total, part) in enumerate(zip(totals, parts, strict=True)):
        exit_ = stages.part(last, part)
        exit_[...] = total.astype(out.dtype)
        for tile in rotation.tiles if rotation else ():
            owner, column = divmod(tile * TILE, stages.width)
            if owner // _SUMMERS == number:
                pl.when(part == owner)(
                    functools.partial(_store_turned, total, rotation, tile, column, exit_)
                )
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(exit_, out.at[:, stages.channels(part)])
    for done, part in enumerate(parts, 1):
        plgpu.wait_smem_to_gmem(len(parts) - done, wait_read_only=True)
        stages.release(last, part)


def _store_turned(total: jax.Array, rotation: Any, tile: int, column: int, buffer: Ref) -> None:
    turned = rotation.turn(total[:, column : column + TILE], tile)
    buffer[:, pl.ds(column, TILE)] = turned.astype(buffer.dtype)
