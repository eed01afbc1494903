"""The dense indexer loss's gradient: (dI where X Yᵀ > 0) Y, for 128 rows of X.

dI is the gradient of the scores. For dQ, X is one head's Q and Y is K. For dK, X is K, Y is each
head's Q in turn, and dI is transposed and takes that head's weights.

- Warpgroup 2, the producer, streams tiles of Y and of dI by TMA.
- Warpgroups 0 and 1, the consumers, own 64 rows each.

The tensor cores bound it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.dense.schedule import Schedule, Walk
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
    TILE,
    block_coordinates,
    by_column,
    full,
)
from jaxdsa._src.kernels.sm90.stages import Resident, Stages, launch, specialise
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum
from jaxdsa._src.sequence.selection import Ranges


def through_relu(
    x: jax.Array,
    y: jax.Array,
    weights: jax.Array | None,
    d_scores: jax.Array,
    ranges: Ranges,
    parts: int,
) -> jax.Array:
    (rows, own_heads, dim), dtype = x.shape, x.dtype
    blocks, group, tiles = rows // BLOCK, max(y.shape[1] // parts, 1), d_scores.shape[1] // BLOCK

    def indexer_loss_relu_gradients(
        inputs: list[Ref], schedule: Schedule, out: Ref, own: Resident, ys: Stages, slopes: Stages
    ) -> None:
        x, y, weights, d_scores = inputs
        place, part = block_coordinates(blocks, parts)
        walk = Walk.of(schedule, place, 0, from_end=False)

        def produce() -> None:
            @pl.loop(0, walk.steps)
            def _(step: jax.Array) -> None:
                tile = walk.tile(step)
                columns = pl.ds(lax.rem(tile, tiles) * BLOCK, BLOCK)
                slopes.load(step, d_scores.at[pl.ds(walk.block * BLOCK, BLOCK), columns])

                @pl.loop(0, group)
                def _(member: jax.Array) -> None:
                    head, mine = (
                        lax.rem(part * group + member, y.shape[1]),
                        pl.ds(tile * BLOCK, BLOCK),
                    )
                    vectors = [] if weights is None else [weights.at[head, mine]]
                    ys.load(step * group + member, y.at[mine, head], *vectors)

            slopes.drain(walk.steps)
            ys.drain(walk.steps * group)

        def consume(consumer: jax.Array) -> None:
            own.load(consumer, x.at[walk.rows(consumer), lax.rem(part, own_heads)])

            def add_tile(step: jax.Array, total: jax.Array) -> jax.Array:
                mine = slopes.wait(step)[0].at[pl.ds(consumer * TILE, TILE)]
                narrow = plgpu.load(mine, layout=ACC_LAYOUT)

                def add_head(number: jax.Array, total: jax.Array) -> jax.Array:
                    y, *vector = ys.wait(number)
                    s = wgmma_sum([(*own.at(walk.anew(consumer, number)), transposed(y))])
                    slope: Any = narrow.astype(jnp.float32)
                    slope = slope * by_column(*vector) if vector else slope
                    total = wgmma_sum([(jnp.where(s > 0, slope, 0.0).astype(dtype), y)], plus=total)
                    ys.release(number)
                    return total

                total = lax.fori_loop(0, group, lambda i, x: add_head(step * group + i, x), total)
                slopes.release(step)
                return total

            total = lax.fori_loop(0, walk.steps, add_tile, full((TILE, dim), 0, ACC_LAYOUT))
            own.store(consumer, (total, out.at[walk.rows(consumer), part]))

        specialise(produce, consume)

    scratch = [
        Resident.scratch(dtype, dim),
        Stages.scratch(3 if dim <= 128 else 1, dtype, BLOCK, dim, vector=weights is not None),
        Stages.scratch(2, dtype, BLOCK, BLOCK),
    ]
    out_type = jax.ShapeDtypeStruct((rows, parts, dim), jnp.float32)
    return launch(indexer_loss_relu_gradients, blocks * parts, out_type, scratch)(
        [x, y, weights, d_scores], Schedule.of(ranges, BLOCK)
    )
