"""Dense attention's forward pass, for 128 queries of one head, as in FlashAttention-3.

- Warpgroup 2, the producer, streams K and V tiles by TMA.
- Warpgroups 0 and 1, the consumers, own 64 queries each. A consumer issues S = Q Kᵀ for one tile
  and O += P V for the tile before, and runs the online softmax under the latter.

The tensor cores bound it, and at a width of 64 the exponentials.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.dense.schedule import Masker, Schedule, Walk
from jaxdsa._src.kernels.common.softmax import Softmax
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
    LOG2_E,
    TILE,
    across_columns,
    block_coordinates,
    full,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90.stages import CONSUMERS, Stages, accumulators, launch, specialise
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum
from jaxdsa._src.sequence.selection import Ranges


class _Smem(NamedTuple):
    query: Ref  # [consumer, slice, 64, 64]. Then O, which may have another number of slices.
    q_full: Ref
    keys: Stages
    values: Stages


def attend_ranges(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    ranges: Ranges,
    sinks: jax.Array,
    mask: jax.Array | None,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """O [N, H, Dv], and the LSE without the sink [H, N]. `sinks` is [B, H]."""
    (tokens, heads, dim), (_, key_heads, value_dim), dtype = query.shape, value.shape, query.dtype
    group, blocks = heads // key_heads, tokens // BLOCK
    tile = 2 * TILE if dim <= 192 and value_dim <= 128 else TILE  # By SMEM, and by registers.

    def dense_attention_forward(
        inputs: list[Ref], schedule: Schedule, sinks: Ref, out: Ref, lse: Ref, smem: _Smem
    ) -> None:
        query, key, value = inputs
        key_head, place, member = block_coordinates(key_heads, blocks, group)
        head = key_head * group + member
        walk = Walk.of(schedule, place, place * group + member, from_end=False)

        def produce() -> None:
            @pl.loop(0, walk.steps)
            def _(step: jax.Array) -> None:
                rows = pl.ds(walk.tile(step) * tile, tile)
                smem.keys.load(step, key.at[rows, key_head])
                smem.values.load(step, value.at[rows, key_head])

            smem.keys.drain(walk.steps)
            smem.values.drain(walk.steps)

        def consume(consumer: jax.Array) -> None:
            rows, tiles = walk.rows(consumer), smem.query.at[consumer]
            for part in range(dim // TILE):
                source = query.at[rows, head, _slice(part)]
                plgpu.copy_gmem_to_smem(source, tiles.at[part], smem.q_full.at[consumer])
            sink = sinks[lax.div(walk.block, blocks // sinks.shape[0]), head] * LOG2_E
            plgpu.barrier_wait(smem.q_full.at[consumer])
            o, (top, total) = _mainloop(smem, walk, consumer, scale)

            store_small(lse.at[head, rows], top / LOG2_E + jnp.log(total))
            factor = jnp.where(total == 0, 0.0, 1 / (total + jnp.exp2(sink - top)))
            o = (o * across_columns(factor, value_dim)).astype(dtype)
            for part in range(value_dim // TILE):
                tiles[part] = o[:, part * TILE : (part + 1) * TILE]
            plgpu.commit_smem()
            for part in range(value_dim // TILE):
                plgpu.copy_smem_to_gmem(tiles.at[part], out.at[rows, head, _slice(part)])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        specialise(produce, consume)

    out_type = (
        jax.ShapeDtypeStruct((tokens, heads, value_dim), dtype),
        jax.ShapeDtypeStruct((heads, tokens), jnp.float32),
    )
    scratch = _Smem(
        query=swizzled_smem((CONSUMERS, max(dim, value_dim) // TILE, TILE, TILE), dtype),
        q_full=plgpu.Barrier(num_arrivals=dim // TILE, num_barriers=CONSUMERS),
        keys=Stages.scratch(2, dtype, tile, dim),
        values=Stages.scratch(2, dtype, tile, value_dim),
    )
    return launch(dense_attention_forward, heads * blocks, out_type, [scratch])(
        [query, key, value], Schedule.of(ranges, tile, mask), sinks
    )


def _slice(part: int) -> Any:
    return pl.ds(part * TILE, TILE)


def _mainloop(
    smem: _Smem, walk: Walk, consumer: jax.Array, scale: float
) -> tuple[jax.Array, Softmax]:
    """O before it is normalised."""
    keys, values, dtype = smem.keys, smem.values, smem.query.dtype
    (_, tile, dim), value_dim = keys.buffers[0].shape, values.buffers[0].shape[2]

    def operands_of_s(step: jax.Array) -> list[tuple[Ref, Ref]]:
        (key,), query = keys.at(step), smem.query.at[walk.anew(consumer, step)]
        return [(query.at[i], transposed(key.at[:, _slice(i)])) for i in range(dim // TILE)]

    def softmax_step(before: Softmax, s: jax.Array, step: jax.Array, masked: Masker) -> Any:
        keys.release(step)
        results = before.step(masked(s), scale)
        # Without a branch here, ptxas would wait for P V before the softmax.
        pl.when(step + 1 < walk.steps)(lambda: keys.arrival(step + 1))
        return results

    def one_step(step: jax.Array, carry: Any) -> Any:
        (o, p, before), masked = carry, walk.masker(walk.tile(step), tile, consumer)

        def with_s(s: Ref) -> Any:
            def with_o(state: Any) -> None:
                plgpu.wgmma(state[0], p, *values.wait(step - 1))
                logits = plgpu.wgmma_accumulator_load(s, wait_n=1)
                results = softmax_step(before, logits, step, masked)
                for ref, result in zip(state[1:], jax.tree.leaves(results), strict=True):
                    ref[...] = result

            for pair in operands_of_s(step):
                plgpu.wgmma(s, *pair)
            blanks = *before, full((TILE, tile), 0, ACC_LAYOUT), before.top
            return pl.run_state(with_o)((plgpu.ACC.init(o), *blanks))

        o, top, total, following, rescale = pl.run_scoped(with_s, *accumulators(tile))
        values.release(step - 1)
        return o * across_columns(rescale, value_dim), following.astype(dtype), Softmax(top, total)

    first = jnp.int32(0)
    masked = walk.masker(walk.tile(first), tile, consumer)
    keys.arrival(first)
    softmax, p, _ = softmax_step(Softmax.empty(), wgmma_sum(operands_of_s(first)), first, masked)
    start = full((TILE, value_dim), 0, ACC_LAYOUT), p.astype(dtype), softmax
    o, p, softmax = lax.fori_loop(1, walk.steps, one_step, start)
    o = wgmma_sum([(p, *values.wait(walk.steps - 1))], plus=o)
    values.release(walk.steps - 1)
    return o, softmax
