"""Dense attention's gradients without atomics: dQ in one launch, and dK and dV in one or two.

Each of a block's one or two warpgroups owns 64 rows, while tiles of the other side stream past:

    owns       streams    recomputes                 sums
    Q and dO   K and V    S = Q Kᵀ, dP = dO Vᵀ       dQ += dS K
    K and V    Q and dO   Sᵀ = K Qᵀ, dPᵀ = V dOᵀ     dK += dSᵀ Q, dV += Pᵀ dO

Both lines are the same work. Of what a warpgroup owns, the first lies in SMEM and the second in
registers. SMEM's bandwidth bounds it.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common import ptx as shared_ptx
from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.dense.folding import Operands
from jaxdsa._src.kernels.common.dense.schedule import Schedule, Walk
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    LOG2_E,
    PER_ROW,
    TILE,
    across_columns,
    block_coordinates,
    by_column,
    full,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.toolkit import (
    copy_together,
    launch,
    mma_sum,
    own_part,
    prefetching,
    transposed,
    warpgroup_count,
)
from jaxdsa._src.sequence.selection import Ranges


def probabilities(s: jax.Array, lse: jax.Array, scale: float, dtype: Any) -> jax.Array:
    return jnp.exp2(s * (scale * LOG2_E) - lse).astype(dtype)


def logit_gradients(p: jax.Array, dp: jax.Array, delta: jax.Array) -> jax.Array:
    """dS without the scale, from the P of 16 bits, which takes half the registers."""
    wide = shared_ptx.widen(p) if p.dtype == jnp.bfloat16 else p.astype(jnp.float32)
    return (wide * (dp - delta)).astype(p.dtype)


def query_gradients(
    operands: Operands, ranges: Ranges, mask: jax.Array | None, scale: float
) -> jax.Array:
    (tokens, heads, dim), key_heads = operands.query.shape, operands.key.shape[1]
    tile, warpgroups, scratch = _tiles(operands, vectors=0)
    group, blocks = heads // key_heads, tokens // (warpgroups * TILE)

    def dense_attention_dq(
        given: Operands, schedule: Schedule, out: Ref, query: Ref, keys: Ref, values: Ref
    ) -> None:
        key_head, place, member = block_coordinates(key_heads, blocks, group)
        head = key_head * group + member
        earlier = lax.div(place * group + member, 2 // warpgroups)
        walk = Walk.of(schedule, place, earlier, from_end=False)
        warpgroup = lax.axis_index("warpgroup") if warpgroups > 1 else 0
        rows, query = walk.rows(warpgroup), query.at[own_part(warpgroups * TILE)]
        ptx.copy_rows(given.query.at[:, head], rows.start, query)
        d_out = load_small(given.d_out.at[rows, head], ACC_LAYOUT)
        lse, delta = (load_small(x.at[head, rows], PER_ROW) for x in (given.lse, given.delta))

        def start(step: jax.Array, stage: jax.Array) -> None:
            copy_together(given.key.at[:, key_head], walk.tile(step) * tile, keys.at[stage])
            copy_together(given.value.at[:, key_head], walk.tile(step) * tile, values.at[stage])

        wait_for = prefetching(start, walk.steps, stages=2)

        def one_step(step: jax.Array, d_query: jax.Array) -> jax.Array:
            masked, stage = walk.masker(walk.tile(step), tile, warpgroup), wait_for(step)
            s = masked(mma_sum([(query, transposed(keys.at[stage]))]))
            p = probabilities(s, across_columns(lse, tile), scale, query.dtype)
            dp = mma_sum([(d_out, transposed(values.at[stage]))])
            ds = logit_gradients(p, dp, across_columns(delta, tile))
            return mma_sum([(ds, keys.at[stage])], d_query)

        d_query = lax.fori_loop(0, walk.steps, one_step, full((TILE, dim), 0, ACC_LAYOUT))
        store_small(out.at[rows, head], (d_query * scale).astype(out.dtype))

    out_type = jax.ShapeDtypeStruct.like(operands.query)
    run = launch(dense_attention_dq, heads * blocks, out_type, scratch, warpgroups)
    return run(operands, Schedule.of(ranges, tile, mask, warpgroups * TILE))


def key_gradients(
    operands: Operands,
    ranges: Ranges,
    mask: jax.Array | None,
    scale: float,
    wanted: Literal["kv", "k", "v"],
    splits: int,
) -> list[jax.Array]:
    """`ranges` are the queries of each key.

    With `splits` above 1, so many blocks share a group's heads, and give float32 terms of its sum.
    """
    heads, (tokens, key_heads, _) = operands.query.shape[1], operands.key.shape
    tile, warpgroups, scratch = _tiles(operands, vectors=2)
    group, blocks = heads // key_heads // splits, tokens // (warpgroups * TILE)
    out_type = {name: x for name, x in key_results(operands, splits).items() if name in wanted}

    def dense_attention_dkv(given: Operands, schedule: Schedule, *refs: Ref) -> None:
        *outputs, key, queries, d_outs, lses, deltas = refs
        part, place = block_coordinates(key_heads * splits, blocks)
        walk = Walk.of(schedule, place, lax.div(place, 2 // warpgroups), from_end=True)
        warpgroup = lax.axis_index("warpgroup") if warpgroups > 1 else 0
        rows, key_head = walk.rows(warpgroup), lax.div(part, splits)
        key = key.at[own_part(warpgroups * TILE)]
        ptx.copy_rows(given.key.at[:, key_head], rows.start, key)
        value = load_small(given.value.at[rows, key_head], ACC_LAYOUT) if "k" in wanted else None

        def start(step: jax.Array, stage: jax.Array) -> None:
            first, head = (
                walk.tile(lax.div(step, group)) * tile,
                part * group + lax.rem(step, group),
            )
            copy_together(given.query.at[:, head], first, queries.at[stage])
            copy_together(given.d_out.at[:, head], first, d_outs.at[stage])
            share = own_part(tile)
            source = pl.ds(first + share.start, share.size)
            ptx.copy_vector(given.lse.at[head, source], lses.at[stage, share])
            ptx.copy_vector(given.delta.at[head, source], deltas.at[stage, share])

        wait_for = prefetching(start, walk.steps * group, stages=2)

        def one_step(step: jax.Array, sums: dict[str, jax.Array]) -> dict[str, jax.Array]:
            masked = walk.masker(walk.tile(lax.div(step, group)), tile, warpgroup)
            stage = wait_for(step)
            query, d_out = queries.at[stage], d_outs.at[stage]
            s = masked(mma_sum([(key, transposed(query))]))
            p = probabilities(s, by_column(lses.at[stage]), scale, key.dtype)
            if "v" in wanted:
                sums["v"] = mma_sum([(p, d_out)], sums["v"])
            if "k" in wanted:
                dp = mma_sum([(value, transposed(d_out))])
                ds = logit_gradients(p, dp, by_column(deltas.at[stage]))
                sums["k"] = mma_sum([(ds, query)], sums["k"])
            return sums

        zeros = {name: full((TILE, x.shape[2]), 0, ACC_LAYOUT) for name, x in out_type.items()}
        sums = lax.fori_loop(0, walk.steps * group, one_step, zeros)
        for name, out in zip(wanted, outputs, strict=True):
            total = sums[name] * scale if name == "k" else sums[name]
            store_small(out.at[rows, part], total.astype(out.dtype))

    results = list(out_type.values())
    run = launch(dense_attention_dkv, key_heads * splits * blocks, results, scratch, warpgroups)
    return run(operands, Schedule.of(ranges, tile, mask, warpgroups * TILE))


def key_results(operands: Operands, splits: int) -> dict[str, jax.ShapeDtypeStruct]:
    tokens, key_heads, _ = operands.key.shape
    dtype = operands.key.dtype if splits == 1 else jnp.float32
    return {
        name: jax.ShapeDtypeStruct((tokens, key_heads * splits, x.shape[2]), dtype)
        for name, x in (("k", operands.key), ("v", operands.value))
    }


def _tiles(operands: Operands, vectors: int) -> tuple[int, int, list[Any]]:
    """The rows of a streamed tile, a block's warpgroups, and its SMEM.

    That is a tile for each warpgroup, and two stages of the streamed tiles and `vectors`.
    """
    dim, value_dim = operands.key.shape[2], operands.value.shape[2]
    tile = TILE if dim + value_dim <= 256 else TILE // 2

    def scratch_for(warpgroups: int) -> list[Any]:
        shapes = (warpgroups * TILE, dim), (2, tile, dim), (2, tile, value_dim)
        tiles = [swizzled_smem(shape, operands.key.dtype) for shape in shapes]
        return tiles + [plgpu.SMEM((2, tile), jnp.float32) for _ in range(vectors)]

    warpgroups = warpgroup_count(scratch_for)
    return tile, warpgroups, scratch_for(warpgroups)
