"""The dense indexer loss's terms: S = Q Kᵀ for 128 queries by 256 keys, summed over all heads.

- Warpgroup 2, the producer, streams each head's Q and each key head's K by TMA.
- Warpgroups 0 and 1, the consumers, own 64 queries each, and hold the sums in registers.

L2 bounds it with a key for each head, as no operand is used twice, and else the tensor cores.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.dense.schedule import Schedule, Walk
from jaxdsa._src.kernels.common.indexer.loss import PATCH_KEYS
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    BLOCK,
    LOG2_E,
    LOWEST,
    PER_ROW,
    TILE,
    across_columns,
    block_coordinates,
    full,
    load_small,
)
from jaxdsa._src.kernels.sm90.stages import Stages, launch, specialise
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum
from jaxdsa._src.sequence.selection import Ranges

_HALVES = PATCH_KEYS // BLOCK


def sum_over_heads(
    query: jax.Array,
    key: jax.Array,
    ranges: Ranges,
    per_head: jax.Array,
    batch: int,
    scale: float | None,
    mask: jax.Array | None,
) -> jax.Array:
    (tokens, heads, dim), (rows, key_heads, _) = query.shape, key.shape
    group, blocks, patches = heads // key_heads, tokens // BLOCK, rows // batch // PATCH_KEYS

    def indexer_loss_head_sums(
        inputs: list[Ref], schedule: Schedule, out: Ref, queries: Stages, keys: Stages
    ) -> None:
        query, key, per_head = inputs
        place, patch = block_coordinates(blocks, patches)
        walk = Walk.of(schedule, place, 0, from_end=False)
        first_tile = (lax.div(walk.block, blocks // batch) * patches + patch) * _HALVES

        def produce() -> None:
            @pl.loop(0, heads)
            def _(head: jax.Array) -> None:
                mine, key_head = pl.ds(walk.block * BLOCK, BLOCK), lax.div(head, group)
                queries.load(head, query.at[mine, head], per_head.at[head, mine])

                @pl.when(lax.rem(head, group) == 0)
                def _() -> None:
                    for half in range(_HALVES):
                        tile = pl.ds((first_tile + half) * BLOCK, BLOCK)
                        keys.load(key_head * _HALVES + half, key.at[tile, key_head])

            queries.drain(heads)
            keys.drain(key_heads * _HALVES)

        def consume(consumer: jax.Array) -> None:
            maskers = [walk.masker(first_tile + half, BLOCK, consumer) for half in range(_HALVES)]

            def add_head(head: jax.Array, sums: list[Any]) -> list[Any]:
                own = (x.at[pl.ds(consumer * TILE, TILE)] for x in queries.wait(head))
                (query, vector), member = own, lax.rem(head, group)
                value, sums = load_small(vector, PER_ROW), list(sums)
                for half in range(_HALVES):
                    step = walk.anew(lax.div(head, group) * _HALVES + half, head)
                    pl.when(member == 0)(functools.partial(keys.arrival, step))
                    s = wgmma_sum([(query, transposed(*keys.at(step)))])
                    pl.when(member == group - 1)(functools.partial(keys.release, step))
                    if half == _HALVES - 1:
                        queries.release(head)
                    if scale is None:
                        sums[half] += jnp.maximum(s, 0.0) * across_columns(value, BLOCK)
                    else:  # A hidden key must not set the maximum.
                        s = maskers[half](s)
                        sums[half] = _add_exponentials(sums[half], s, scale * LOG2_E, value)
                    # Or this work would be put off past the next WGMMA, and S would spill.
                    sums[half] = lax.optimization_barrier(sums[half])
                return sums

            zeros = full((TILE, BLOCK), 0, ACC_LAYOUT)
            start: Any = zeros if scale is None else (zeros, full((TILE,), LOWEST, PER_ROW))
            for half, total in enumerate(lax.fori_loop(0, heads, add_head, [start] * _HALVES)):
                if scale is not None:
                    total = jnp.log(total[0]) + across_columns(total[1] / LOG2_E, BLOCK)
                columns = pl.ds(patch * PATCH_KEYS + half * BLOCK, BLOCK)
                store_small(out.at[walk.rows(consumer), columns], total)

        is_seen = (first_tile + _HALVES > walk.origin) & (first_tile < walk.origin + walk.steps)
        pl.when(is_seen)(lambda: specialise(produce, consume))

    scratch = [
        Stages.scratch(2 if dim <= 192 else 1, query.dtype, BLOCK, dim, vector=True),
        Stages.scratch(4 if dim <= 128 else 2, query.dtype, BLOCK, dim),
    ]
    out_type = jax.ShapeDtypeStruct((tokens, rows // batch), jnp.float32)
    return launch(indexer_loss_head_sums, blocks * patches, out_type, scratch)(
        [query, key, per_head], Schedule.of(ranges, BLOCK, mask)
    )


def _add_exponentials(
    so_far: tuple[jax.Array, jax.Array], s: jax.Array, scale: float, lse: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """With a running maximum, since an LSE that includes a sink may lie far above every logit."""
    total, top = so_far
    higher = jnp.maximum(top, s.max(axis=1) * scale - lse)
    p = jnp.exp2(s * scale - across_columns(higher + lse, BLOCK))
    return total * across_columns(jnp.exp2(top - higher), BLOCK) + p, higher
