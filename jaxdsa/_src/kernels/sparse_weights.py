"""The first backward kernel: each selected key's probability, and the gradient of its logit."""

import functools
from typing import NamedTuple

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
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    block_coordinates,
    down_rows,
    load_small,
    operand_buffer,
    sum_of_products,
    transposed,
)

_STAGES = 2


class _Shared(NamedTuple):
    values: Ref  # [stage, key, value channel]. The query and its cotangent enter here too.
    rest: Ref
    query_rest: Ref
    bias: Ref
    weights: Ref  # [stage, probabilities or logit gradients, head, key]
    query_in: Ref
    cotangent_in: Ref
    keys_in: Ref
    keys_free: Ref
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

    Entry 0 is P and entry 1 is `scale * P * (d_out . value - delta)`. Steps that a query does not
    take, and tokens past the end, stay unwritten.
    """
    tokens, heads, _ = query.shape
    value_dim = d_out.shape[2]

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
        local, group = block_coordinates(num_tokens, heads // TILE)
        token, group = first[0] + local, pl.ds(group * TILE, TILE)

        @pl.when(token < tokens)
        def _() -> None:
            walk = TileWalk.of(selection, token)

            @pl.when((warpgroup == 0) & (walk.steps > 0))
            def _() -> None:
                plgpu.set_max_registers(216, action="increase")
                _probabilities(query.at[token, group], lse.at[token, group], walk, shared, scale)

            @pl.when((warpgroup == 1) & (walk.steps > 0))
            def _() -> None:
                plgpu.set_max_registers(216, action="increase")
                turn = rotation and rotation.of_token(token)
                inputs = d_out.at[token, group], turn, delta.at[token, group]
                _logit_gradients(*inputs, weights.at[local, :, :, group], walk, shared, scale)

            @pl.when((warpgroup == 2) & (walk.steps > 0))
            def _() -> None:
                plgpu.set_max_registers(72, action="decrease")
                _gather(kv, walk, shared)

    barriers = functools.partial(plgpu.Barrier, num_barriers=_STAGES)
    return plgpu.kernel(
        sparse_attention_weights,
        out_type=jax.ShapeDtypeStruct((num_tokens, steps, 2, heads, TILE), query.dtype),
        scratch_types=_Shared(
            values=operand_buffer((_STAGES, TILE, value_dim), query.dtype),
            rest=operand_buffer((_STAGES, TILE, TILE), query.dtype),
            query_rest=operand_buffer((TILE, TILE), query.dtype),
            bias=plgpu.SMEM((_STAGES, TILE), jnp.float32),
            weights=operand_buffer((_STAGES, 2, TILE, TILE), query.dtype),
            query_in=plgpu.Barrier(num_arrivals=1 + (query.shape[2] > value_dim)),
            cotangent_in=plgpu.Barrier(),
            keys_in=barriers(),
            keys_free=barriers(num_arrivals=2),
            probabilities_in=barriers(),
            weights_free=barriers(),
        ),
        grid=(num_tokens * heads // TILE,),
        grid_names=("block",),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(query, kv, selection, d_out, rotation, lse, delta, first_token.reshape(1))


def _release_all_stages(shared: _Shared) -> None:
    for stage in range(_STAGES):
        plgpu.barrier_arrive(shared.keys_free.at[stage])


def _probabilities(query: Ref, lse: Ref, walk: TileWalk, shared: _Shared, scale: float) -> None:
    value_dim = shared.values.shape[2]
    has_rest = query.shape[1] > value_dim
    plgpu.copy_gmem_to_smem(query.at[:, pl.ds(0, value_dim)], shared.values.at[0], shared.query_in)
    if has_rest:
        plgpu.copy_gmem_to_smem(
            query.at[:, pl.ds(value_dim, TILE)], shared.query_rest, shared.query_in
        )
    log2_sum = load_small(lse, PER_ROW) * LOG2_E
    plgpu.barrier_wait(shared.query_in)
    held = plgpu.load(shared.values.at[0], layout=MATRIX)
    _release_all_stages(shared)

    @pl.loop(0, walk.steps)
    def _(index: jax.Array) -> None:
        stage = lax.rem(index, _STAGES)
        plgpu.barrier_wait(shared.keys_in.at[stage])
        pairs = [(shared.query_rest, transposed(shared.rest.at[stage]))] if has_rest else []
        pairs.append((held, transposed(shared.values.at[stage])))
        bias = down_rows(load_small(shared.bias.at[stage], PER_COLUMN), TILE)
        scores = sum_of_products(pairs, plus=bias)
        plgpu.barrier_arrive(shared.keys_free.at[stage])
        probabilities = jnp.exp2(scores * (scale * LOG2_E) - across_columns(log2_sum, TILE))
        pl.when(index >= _STAGES)(lambda: plgpu.barrier_wait(shared.weights_free.at[stage]))
        shared.weights[stage, 0] = probabilities.astype(query.dtype)
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.probabilities_in.at[stage])


def _logit_gradients(
    d_out: Ref,
    rotation: Rotation | None,
    delta: Ref,
    weights: Ref,
    walk: TileWalk,
    shared: _Shared,
    scale: float,
) -> None:
    plgpu.copy_gmem_to_smem(d_out, shared.values.at[1], shared.cotangent_in)
    minus_delta = -load_small(delta, PER_ROW)
    plgpu.barrier_wait(shared.cotangent_in)
    if rotation is not None:
        for tile in rotation.tiles:
            rotation.turn_in_place(shared.values.at[1], tile, tile * TILE)
        plgpu.commit_smem()
    held = plgpu.load(shared.values.at[1], layout=MATRIX)
    _release_all_stages(shared)

    @pl.loop(0, walk.steps)
    def _(index: jax.Array) -> None:
        stage = lax.rem(index, _STAGES)
        plgpu.barrier_wait(shared.keys_in.at[stage])
        start = plgpu.layout_cast(across_columns(minus_delta, TILE), MATRIX)
        centred = sum_of_products([(held, transposed(shared.values.at[stage]))], plus=start)
        plgpu.barrier_arrive(shared.keys_free.at[stage])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The previous step's store.
        pl.when((index > 0) & (index + 1 < walk.steps))(
            lambda: plgpu.barrier_arrive(shared.weights_free.at[1 - stage])
        )
        plgpu.barrier_wait(shared.probabilities_in.at[stage])
        probabilities = plgpu.load(shared.weights.at[stage, 0], layout=MATRIX)
        gradients = probabilities.astype(jnp.float32) * centred * scale
        shared.weights[stage, 1] = gradients.astype(d_out.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(shared.weights.at[stage], weights.at[index])

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _gather(kv: Ref, walk: TileWalk, shared: _Shared) -> None:
    layout, value_dim = ptx.gather_layout(TILE), shared.values.shape[2]

    def step(index: jax.Array, ids: jax.Array) -> jax.Array:
        stage = lax.rem(index, _STAGES)
        plgpu.barrier_wait(shared.keys_free.at[stage])
        ptx.gather_rows(kv.at[:, :value_dim], ids, shared.values.at[stage])
        if kv.shape[1] > value_dim:
            ptx.gather_rows(kv.at[:, value_dim:], ids, shared.rest.at[stage])
        store_small(shared.bias.at[stage], mask_bias(ids))
        ids = walk.load(index + 1, layout)
        ptx.wait_for_gathers()
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.keys_in.at[stage])
        return ids

    lax.fori_loop(0, walk.steps, step, walk.load(0, layout))
    for stage in range(_STAGES):
        plgpu.barrier_wait(shared.keys_free.at[stage])
