"""The second backward kernel: from the first one's weights to the gradients of query and keys."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels import ptx
from jaxdsa._src.kernels.compat import Ref
from jaxdsa._src.kernels.rotation import Rotation
from jaxdsa._src.kernels.row_sums import Sink
from jaxdsa._src.kernels.selection import TiledSelection, TileWalk
from jaxdsa._src.kernels.tiles import (
    COMPILER_PARAMS,
    MATRIX,
    PER_ROW,
    TILE,
    block_coordinates,
    full,
    operand_buffer,
    slice_width,
    sum_of_products,
    transposed,
)

_STAGES = 2  # Also the number of warpgroups that scatter: each owns a stage.
_SHORT_WALK, _WIDE_SLICE = 16, 4 * TILE  # In steps, and in channels.


class _Shared(NamedTuple):
    query: Ref  # [head, channel]
    d_out: Ref
    keys: Ref  # [stage * key, channel]. The query's gradient leaves here too.
    weights: Ref  # [stage, probabilities or logit gradients, head, key]
    inputs_in: Ref
    turned: Ref
    weights_in: Ref
    weights_free: Ref


def head_groups(heads: int) -> int:
    """How many updates each selected key gets."""
    return heads // (2 * TILE if heads % (2 * TILE) == 0 else TILE)


def accumulate_gradients(
    query: jax.Array,
    kv: jax.Array,
    selection: TiledSelection,
    d_out: jax.Array,
    rotation: Rotation | None,
    weights: jax.Array,
    first_token: jax.Array,
    side_by_side: jax.Array,
    d_query: Ref,
    d_kv: Sink,
) -> None:
    """For the queries that `weights` covers, writes `d_query` and puts updates into `d_kv`.

    A block takes a slice of the channels, so that it has room for 128 heads and scatters their sum.
    Slices that run `side_by_side` share the weights in L2. Others need less of it for the rows.
    """
    tokens, heads, dim = query.shape
    groups = head_groups(heads)
    block_heads = heads // groups
    # A short walk's time goes to starting its blocks, so it takes wider slices where they fit.
    wide = weights.shape[1] <= _SHORT_WALK and block_heads == TILE and dim % _WIDE_SLICE == 0
    width = _WIDE_SLICE if wide else slice_width(dim)
    slices = dim // width

    def sparse_attention_gradients(
        query: Ref,
        kv: Ref,
        selection: TiledSelection,
        d_out: Ref,
        rotation: Rotation | None,
        weights: Ref,
        plan: Ref,
        d_query: Ref,
        d_kv: Sink,
        *scratch: Ref,
    ) -> None:
        shared, warpgroup = _Shared(*scratch), lax.axis_index("warpgroup")
        ptx.start_landings(shared.weights_in)
        items = weights.shape[0] * groups
        together, apart = block_coordinates(items, slices), block_coordinates(slices, items)[::-1]
        item, part = (jnp.where(plan[1] == 1, *pair) for pair in zip(together, apart, strict=True))
        local, group = lax.div(item, groups), lax.rem(item, groups)
        first_tile = item * weights.shape[1]
        token, group = plan[0] + local, pl.ds(group * block_heads, block_heads)
        channels = pl.ds(part * width, width)

        @pl.when(token < tokens)
        def _() -> None:
            walk = TileWalk.of(selection, token).to_and_fro(lax.axis_index("block"))

            @pl.when(warpgroup == _STAGES)
            def _() -> None:
                if not wide:  # Else all three warpgroups hold as many sums.
                    plgpu.set_max_registers(232, action="increase")

                @pl.when(walk.steps > 0)
                def _() -> None:
                    # The copy fills channels past the cotangent's last with zeros.
                    for source, target in (query, shared.query), (d_out, shared.d_out):
                        plgpu.copy_gmem_to_smem(
                            source.at[token, group, channels], target, shared.inputs_in
                        )

                _query_gradient(
                    kv.at[:, channels], d_query.at[token, group, channels], walk, shared
                )

            @pl.when(warpgroup < _STAGES)
            def _() -> None:
                if not wide:
                    plgpu.set_max_registers(136, action="decrease")
                mine = weights.at[local, :, :, group]

                @pl.when(warpgroup < walk.steps)
                def _() -> None:
                    _fetch_weights(mine.at[walk.tile(warpgroup)], shared, warpgroup)
                    plgpu.barrier_wait(shared.inputs_in)
                    if rotation is not None:
                        _turn_cotangent(rotation.of_token(token), part, shared, warpgroup)

                    def put(index: jax.Array, ids: jax.Array, update: jax.Array) -> None:
                        d_kv.put(first_tile + index, ids, channels.start, update)

                    _key_gradients(mine, put, walk, shared, warpgroup)

    plan = jnp.stack([first_token, side_by_side.astype(first_token.dtype)])
    plgpu.kernel(
        sparse_attention_gradients,
        scratch_types=_Shared(
            query=operand_buffer((block_heads, width), query.dtype),
            d_out=operand_buffer((block_heads, width), query.dtype),
            keys=operand_buffer((_STAGES * TILE, width), query.dtype),
            weights=operand_buffer((_STAGES, 2, block_heads, TILE), query.dtype),
            inputs_in=plgpu.Barrier(num_arrivals=2),
            turned=plgpu.Barrier(),
            weights_in=ptx.landings(_STAGES),
            weights_free=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        ),
        grid=(slices * len(weights) * groups,),
        grid_names=("block",),
        num_threads=_STAGES + 1,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, kv, selection, d_out, rotation, weights, plan, d_query, d_kv)


def _query_gradient(kv: Ref, d_query: Ref, walk: TileWalk, shared: _Shared) -> None:
    """One warpgroup gathers the keys and sums them by the logits' gradients."""
    load_ids = functools.partial(walk.load, layout=ptx.GATHER_LAYOUT)

    def keys(index: Any) -> Ref:
        return shared.keys.at[pl.ds(lax.rem(index, _STAGES) * TILE, TILE)]

    def gather(index: Any, ids: jax.Array) -> None:
        ptx.gather_rows(kv, walk.only_real(index, ids), keys(index))

    def step(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total, ids = carry
        stage = lax.rem(index, _STAGES)
        ptx.wait_for_gathers(pending=1)
        plgpu.commit_smem()
        ptx.wait_for_landing(shared.weights_in, stage, lax.div(index, _STAGES))
        # A literal index cannot be lowered inside `run_state`.
        gradients = shared.weights.at[stage, stage * 0 + 1]
        total = sum_of_products([(gradients, keys(index))], plus=total)
        plgpu.barrier_arrive(shared.weights_free.at[stage])
        plgpu.commit_smem()  # Every warp is done with the stage.
        gather(index + 2, ids)
        return total, load_ids(index + 3)

    first, second, third = (load_ids(index) for index in range(3))
    gather(0, first)
    ptx.wait_for_gathers(pending=1)
    gather(1, second)
    total, _ = lax.fori_loop(0, walk.steps, step, (full(d_query.shape, 0, MATRIX), third))
    ptx.wait_for_gathers()
    plgpu.commit_smem()
    exit_ = shared.keys.at[pl.ds(0, d_query.shape[0])]
    exit_[...] = total.astype(d_query.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(exit_, d_query)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _turn_cotangent(
    rotation: Rotation, part: jax.Array, shared: _Shared, warpgroup: jax.Array
) -> None:
    """In the slices that hold rotary channels, one warpgroup turns them for both."""
    width = shared.d_out.shape[1]

    @pl.when(part >= rotation.tiles.start * TILE // width)
    def _() -> None:
        @pl.when(warpgroup == 0)
        def _() -> None:
            for tile in rotation.tiles:
                turn = functools.partial(
                    rotation.turn_in_place, shared.d_out, tile, tile * TILE % width
                )
                pl.when(part == tile * TILE // width)(turn)
            plgpu.commit_smem()
            plgpu.barrier_arrive(shared.turned)

        plgpu.barrier_wait(shared.turned)


def _fetch_weights(tile: Ref, shared: _Shared, stage: jax.Array) -> None:
    for kind in range(2):
        ptx.fetch_image(tile.at[kind], shared.weights.at[stage, kind], shared.weights_in, stage)
    ptx.signal_landing(shared.weights_in, stage)


def _key_gradients(weights: Ref, put: Any, walk: TileWalk, shared: _Shared, stage: Any) -> None:
    """Two warpgroups take turns, so that one multiplies while the other scatters."""

    @pl.loop(0, lax.div(walk.steps - stage + _STAGES - 1, _STAGES))
    def _(turn: jax.Array) -> None:
        index = turn * _STAGES + stage
        ids = walk.load(index, PER_ROW)
        ptx.wait_for_landing(shared.weights_in, stage, turn)
        # Always this stage, but the compiler cannot tell, so it hoists no addresses to spill them.
        same = shared.weights.at[jnp.minimum(stage, walk.steps - index)]
        update = sum_of_products(
            [(transposed(same.at[0]), shared.d_out), (transposed(same.at[1]), shared.query)]
        )
        plgpu.barrier_arrive(shared.weights_free.at[stage])
        plgpu.barrier_wait(shared.weights_free.at[stage])
        pl.when(index + _STAGES < walk.steps)(
            lambda: _fetch_weights(weights.at[walk.tile(index + _STAGES)], shared, stage)
        )
        put(index, ids, update)
