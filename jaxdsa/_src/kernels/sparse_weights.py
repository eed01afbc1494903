"""The first backward kernel: each selected key's probability, and the gradient of its logit."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels import ptx
from jaxdsa._src.kernels.compat import Ref
from jaxdsa._src.kernels.rotation import Rotation
from jaxdsa._src.kernels.selection import TiledSelection, TileWalk
from jaxdsa._src.kernels.stages import Stages, Turn, blocks_for, take_turns
from jaxdsa._src.kernels.tiles import (
    COMPILER_PARAMS,
    LOG2_E,
    MATRIX,
    PER_ROW,
    TILE,
    across_columns,
    load_small,
    operand_buffer,
    transposed,
)

_QUERY, _COTANGENT, _KEYS = range(3)  # The order in which a token's tiles arrive.


class _Shared(NamedTuple):
    stages: Stages
    query_rest: Ref
    weights: Ref  # [even or odd place, probabilities or logit gradients, head, key]
    probabilities_in: Ref
    weights_free: Ref


def attention_weights(
    query: jax.Array,
    kv: jax.Array,
    selection: TiledSelection,
    d_out: jax.Array,
    rotation: Rotation | None,
    lse: jax.Array,
    delta: jax.Array,
    first_token: jax.Array,
    *,
    num_tokens: int,
    steps: int,
    scale: float,
) -> jax.Array:
    """For `num_tokens` queries from `first_token` on: [token, step, 2, H, 64 keys].

    Entry 0 is P and entry 1 is `scale * P * (d_out . value - delta)`, as `ptx.send_image` leaves
    them. Steps that a query does not take, and tokens past the end, stay unwritten.
    """
    (tokens, heads, dim), value_dim = query.shape, d_out.shape[2]
    blocks = blocks_for(num_tokens, heads)

    def sparse_attention_weights(
        query: Ref,
        kv: Ref,
        selection: TiledSelection,
        d_out: Ref,
        rotation: Rotation | None,
        lse: Ref,
        delta: Ref,
        first: Ref,
        weights: Ref,
        *scratch: Ref,
    ) -> None:
        shared, warpgroup = _Shared(*scratch), lax.axis_index("warpgroup")
        stages, first = shared.stages, first[0]
        ptx.start_landings(stages.landed)

        def for_each_turn(serve: Any) -> jax.Array:
            def step(turn: Turn, place: jax.Array) -> jax.Array:
                walk = TileWalk.of(selection, turn.token)
                walk = walk.to_and_fro((turn.token - first) * (heads // TILE))
                pl.when(walk.steps > 0)(lambda: serve(turn, walk, place))
                return place + jnp.where(walk.steps > 0, _KEYS + walk.steps, 0)

            return take_turns(first, jnp.minimum(num_tokens, tokens - first), heads, blocks, step)

        @pl.when(warpgroup == 0)
        def _() -> None:
            plgpu.set_max_registers(216, action="increase")
            stages.release_all()

            def serve(turn: Turn, walk: TileWalk, place: jax.Array) -> None:
                _probabilities(turn.of(lse), walk, place, shared, scale, dim > value_dim)

            end = for_each_turn(serve)
            plgpu.barrier_wait(shared.weights_free.at[lax.rem(end, 2)])

        @pl.when(warpgroup == 1)
        def _() -> None:
            plgpu.set_max_registers(216, action="increase")
            stages.release_all()
            plgpu.barrier_arrive(shared.weights_free.at[0])

            @for_each_turn
            def _(turn: Turn, walk: TileWalk, place: jax.Array) -> None:
                own = rotation and rotation.of_token(turn.token)
                mine = weights.at[turn.token - first, :, :, turn.heads]
                _logit_gradients(own, turn.of(delta), mine, walk, place, shared, scale)

            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        @pl.when(warpgroup == 2)
        def _() -> None:
            plgpu.set_max_registers(72, action="decrease")

            @for_each_turn
            def _(turn: Turn, walk: TileWalk, place: jax.Array) -> None:
                stages.feed_heads(place + _QUERY, turn.of(query), walk)
                stages.feed_heads(place + _COTANGENT, turn.of(d_out), walk)
                stages.feed_keys(place + _KEYS, kv, walk)

            stages.finish_feeding()

    return plgpu.kernel(
        sparse_attention_weights,
        out_type=jax.ShapeDtypeStruct((num_tokens, steps, 2, heads, TILE), query.dtype),
        scratch_types=_Shared(
            stages=Stages.scratch(value_dim, query.dtype, missing=2, readers=2),
            query_rest=operand_buffer((TILE, TILE), query.dtype),
            weights=operand_buffer((2, 2, TILE, TILE), query.dtype),
            probabilities_in=plgpu.Barrier(num_barriers=2),
            weights_free=plgpu.Barrier(num_barriers=2),
        ),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, kv, selection, d_out, rotation, lse, delta, first_token.reshape(1))


def _skip(stages: Stages, place: jax.Array) -> None:
    for part in stages.parts:
        stages.wait(place, part)
        stages.release(place, part)


def _products(
    held: list[jax.Array], rest: Ref | None, stages: Stages, place: jax.Array, start: jax.Array
) -> jax.Array:
    """With a tile whose first part has landed. Each part is released as soon as it is read."""

    def multiply(products: Ref) -> None:
        for part in stages.parts:
            if part > 0:
                stages.wait(place, part)
            if rest is not None and part == stages.part_with_rest:
                plgpu.wgmma(products, rest, transposed(stages.rest_of(place)))
            plgpu.wgmma(products, held[part], transposed(stages.part(place, part)))
            if part > 0:
                plgpu.wgmma_wait(1)
                stages.release(place, part - 1)

    products = pl.run_state(multiply)(plgpu.ACC.init(start))
    stages.release(place, stages.parts[-1])
    return products


def _probabilities(
    lse: Ref, walk: TileWalk, place: jax.Array, shared: _Shared, scale: float, has_rest: bool
) -> None:
    stages, held = shared.stages, []
    log2_sum = load_small(lse, PER_ROW) * LOG2_E
    for part in stages.parts:
        stages.wait(place + _QUERY, part)
        held.append(plgpu.load(stages.part(place + _QUERY, part), layout=MATRIX))
        if has_rest and part == stages.part_with_rest:
            plgpu.commit_smem()  # Every warp is done with the previous token's.
            shared.query_rest[...] = plgpu.load(stages.rest_of(place + _QUERY), layout=MATRIX)
            plgpu.commit_smem()
        stages.release(place + _QUERY, part)
    _skip(stages, place + _COTANGENT)

    @pl.loop(place + _KEYS, place + _KEYS + walk.steps)
    def _(place: jax.Array) -> None:
        side, rest = lax.rem(place, 2), shared.query_rest if has_rest else None
        stages.wait(place, 0)
        scores = _products(held, rest, stages, place, stages.bias_of(place))
        probabilities = jnp.exp2(scores * (scale * LOG2_E) - across_columns(log2_sum, TILE))
        plgpu.barrier_wait(shared.weights_free.at[side])
        shared.weights[side, 0] = probabilities.astype(shared.weights.dtype)
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.probabilities_in.at[side])


def _logit_gradients(
    rotation: Rotation | None,
    delta: Ref,
    weights: Ref,
    walk: TileWalk,
    first: jax.Array,
    shared: _Shared,
    scale: float,
) -> None:
    stages, held = shared.stages, []
    minus_delta = -load_small(delta, PER_ROW)
    _skip(stages, first + _QUERY)
    for part in stages.parts:
        stages.wait(first + _COTANGENT, part)
        d_out = stages.part(first + _COTANGENT, part)
        for tile in rotation.tiles if rotation else ():
            if rotation and tile * TILE // stages.width == part:
                rotation.turn_in_place(d_out, tile, tile * TILE % stages.width)
                plgpu.commit_smem()
        held.append(plgpu.load(d_out, layout=MATRIX))
        stages.release(first + _COTANGENT, part)

    @pl.loop(0, walk.steps)
    def _(index: jax.Array) -> None:
        place = first + _KEYS + index
        side = lax.rem(place, 2)
        stages.wait(place, 0)
        start = plgpu.layout_cast(across_columns(minus_delta, TILE), MATRIX)
        centred = _products(held, None, stages, place, start)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The previous step's store.
        plgpu.barrier_arrive(shared.weights_free.at[1 - side])
        plgpu.barrier_wait(shared.probabilities_in.at[side])
        probabilities = plgpu.load(shared.weights.at[side, 0], layout=MATRIX)
        gradients = probabilities.astype(jnp.float32) * centred * scale
        shared.weights[side, 1] = gradients.astype(weights.dtype)
        plgpu.commit_smem()
        for kind in range(2):
            ptx.send_image(shared.weights.at[side, kind], weights.at[walk.tile(index), kind])
