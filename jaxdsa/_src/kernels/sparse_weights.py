"""The first backward kernel: each selected key's probability, and the gradient of its logit."""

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
from jaxdsa._src.kernels.stages import Stages, Turn, blocks_for, take_turns
from jaxdsa._src.kernels.tiles import (
    COMPILER_PARAMS,
    LOG2_E,
    MATRIX,
    PER_ROW,
    TILE,
    across_columns,
    full,
    load_small,
    operand_buffer,
    transposed,
)


class _Shared(NamedTuple):
    stages: Stages
    query_rest: Ref
    weights: Ref  # [even or odd step, probabilities or logit gradients, head, key]
    probabilities_in: Ref
    weights_free: Ref


class _Passed(NamedTuple):
    """How many tiles have passed through the block, and how many of them held keys."""

    place: jax.Array
    steps: jax.Array

    def after(self, leading: list[Ref]) -> "_Passed":
        return _Passed(self.place + len(leading), self.steps)


def attention_weights(
    query: jax.Array,
    kv: jax.Array,
    selection: TiledSelection,
    d_out: jax.Array,
    rotation: Rotation | None,
    out: jax.Array | None,
    lse: jax.Array,
    delta: jax.Array,
    alignments: Ref,
    first_token: jax.Array,
    *,
    num_tokens: int,
    steps: int,
    scale: float,
) -> jax.Array:
    """For `num_tokens` queries from `first_token` on: [token, step, 2, H, 64 keys].

    Entry 0 is P and entry 1 is `scale * P * (d_out . value - delta)`, as `ptx.send_image` leaves
    them. Steps that a query does not take, and tokens past the end, stay unwritten. Given `out`, it
    puts `d_out . out` into `alignments`, and counts it as a further part of `delta`.
    """
    (tokens, heads, dim), value_dim = query.shape, d_out.shape[2]
    blocks = blocks_for(num_tokens, heads)

    def sparse_attention_weights(
        query: Ref,
        kv: Ref,
        selection: TiledSelection,
        d_out: Ref,
        rotation: Rotation | None,
        out: Ref,
        lse: Ref,
        delta: Ref,
        alignments: Ref,
        first: Ref,
        weights: Ref,
        *scratch: Ref,
    ) -> None:
        shared, warpgroup = _Shared(*scratch), lax.axis_index("warpgroup")
        stages, first = shared.stages, first[0]
        ptx.start_landings(stages.landed)
        # A token's tiles arrive in this order, and then its keys.
        leading = [query, d_out] if out is None else [query, out, d_out]

        def for_each_turn(serve: Any) -> _Passed:
            def step(turn: Turn, passed: _Passed) -> _Passed:
                walk = TileWalk.of(selection, turn.token)
                walk = walk.to_and_fro((turn.token - first) * (heads // TILE))
                pl.when(walk.steps > 0)(lambda: serve(turn, walk, passed))
                places = jnp.where(walk.steps > 0, len(leading) + walk.steps, 0)
                return _Passed(passed.place + places, passed.steps + walk.steps)

            count, start = jnp.minimum(num_tokens, tokens - first), _Passed(*[jnp.int32(0)] * 2)
            return take_turns(first, count, heads, blocks, step, start)

        @pl.when(warpgroup == 0)
        def _() -> None:
            plgpu.set_max_registers(216, action="increase")
            stages.release_all()

            def serve(turn: Turn, walk: TileWalk, passed: _Passed) -> None:
                log2_sum = load_small(turn.of(lse), PER_ROW) * LOG2_E
                held, rest = _take_query(passed.place, shared, dim > value_dim)
                for number in range(1, len(leading)):
                    _skip(stages, passed.place + number)
                _probabilities(held, rest, log2_sum, walk, passed.after(leading), shared, scale)

            plgpu.barrier_wait(shared.weights_free.at[lax.rem(for_each_turn(serve).steps, 2)])

        @pl.when(warpgroup == 1)
        def _() -> None:
            plgpu.set_max_registers(216, action="increase")
            stages.release_all()
            plgpu.barrier_arrive(shared.weights_free.at[0])

            @for_each_turn
            def _(turn: Turn, walk: TileWalk, passed: _Passed) -> None:
                own, keys = rotation and rotation.of_token(turn.token), passed.after(leading)
                given = load_small(turn.of(delta), PER_ROW)
                _skip(stages, passed.place)
                held, alignment = _take_cotangent(own, keys.place - 1, stages, out is not None)
                if out is not None:
                    store_small(turn.of(alignments), alignment)
                mine = weights.at[turn.token - first, :, :, turn.heads]
                _logit_gradients(held, given + alignment, mine, walk, keys, shared, scale)

            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        @pl.when(warpgroup == 2)
        def _() -> None:
            plgpu.set_max_registers(72, action="decrease")

            @for_each_turn
            def _(turn: Turn, walk: TileWalk, passed: _Passed) -> None:
                for number, source in enumerate(leading):
                    stages.feed_heads(passed.place + number, turn.of(source), walk)
                stages.feed_keys(passed.after(leading).place, kv, walk)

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
    )(query, kv, selection, d_out, rotation, out, lse, delta, alignments, first_token.reshape(1))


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


def _take_query(place: jax.Array, shared: _Shared, has_rest: bool) -> tuple[list[jax.Array], Ref]:
    """Its parts in registers, and any rest in shared memory."""
    stages, held = shared.stages, []
    for part in stages.parts:
        stages.wait(place, part)
        held.append(plgpu.load(stages.part(place, part), layout=MATRIX))
        if has_rest and part == stages.part_with_rest:
            plgpu.commit_smem()  # Every warp is done with the previous token's.
            shared.query_rest[...] = plgpu.load(stages.rest_of(place), layout=MATRIX)
            plgpu.commit_smem()
        stages.release(place, part)
    return held, shared.query_rest if has_rest else None


def _probabilities(
    held: list[jax.Array],
    rest: Ref,
    log2_sum: jax.Array,
    walk: TileWalk,
    first: _Passed,
    shared: _Shared,
    scale: float,
) -> None:
    stages = shared.stages

    @pl.loop(0, walk.steps)
    def _(index: jax.Array) -> None:
        place, side = first.place + index, lax.rem(first.steps + index, 2)
        stages.wait(place, 0)
        scores = _products(held, rest, stages, place, stages.bias_of(place))
        probabilities = jnp.exp2(scores * (scale * LOG2_E) - across_columns(log2_sum, TILE))
        plgpu.barrier_wait(shared.weights_free.at[side])
        shared.weights[side, 0] = probabilities.astype(shared.weights.dtype)
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.probabilities_in.at[side])


def _take_cotangent(
    rotation: Rotation | None, place: jax.Array, stages: Stages, follows_out: bool
) -> tuple[list[jax.Array], jax.Array]:
    """Its parts, turned forward, and its product with the output if that came before it."""
    held, alignment = [], full((TILE,), 0, PER_ROW)
    for part in stages.parts:
        stages.wait(place, part)
        d_out = stages.part(place, part)
        if follows_out:
            stages.wait(place - 1, part)
            alignment += _row_products(d_out, stages.part(place - 1, part))
            stages.release(place - 1, part)
        for tile in rotation.tiles if rotation else ():
            if rotation and tile * TILE // stages.width == part:
                rotation.turn_in_place(d_out, tile, tile * TILE % stages.width)
                plgpu.commit_smem()
        held.append(plgpu.load(d_out, layout=MATRIX))
        stages.release(place, part)
    return held, alignment


def _row_products(*buffers: Ref) -> jax.Array:
    left, right = (plgpu.load(x, layout=MATRIX).astype(jnp.float32) for x in buffers)
    return plgpu.layout_cast((left * right).sum(axis=1), PER_ROW)


def _logit_gradients(
    held: list[jax.Array],
    delta: jax.Array,
    weights: Ref,
    walk: TileWalk,
    first: _Passed,
    shared: _Shared,
    scale: float,
) -> None:
    stages, minus_delta = shared.stages, -delta

    @pl.loop(0, walk.steps)
    def _(index: jax.Array) -> None:
        place, side = first.place + index, lax.rem(first.steps + index, 2)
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
