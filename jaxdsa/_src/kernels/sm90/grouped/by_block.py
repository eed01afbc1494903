"""Sparse attention for large blocks of keys, taking together the queries that chose a block.

Pairs of a query and a block are sorted by block. K and V stay in SMEM, while the pairs' heads
stream past in tiles of 64. Each pair stores its own O or dQ, and XLA merges those of a query.

- Forward, a block of threads is one warpgroup, and the heads are the rows of S. HBM bounds it.
- Backward, as in FlashAttention-3, two warpgroups each own 64 keys' rows of Sᵀ, dK and dV. Each
  computes half of dQ's channels. The wait for their dependent WGMMAs bounds it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.launch import pallas_kernel
from jaxdsa._src.kernels.common.scatter import Scatter
from jaxdsa._src.kernels.common.tiles import (
    ACC_LAYOUT,
    COMPILER_PARAMS,
    LOG2_E,
    PER_COLUMN,
    PER_ROW,
    TILE,
    across_columns,
    down_rows,
    full,
    load_small,
    swizzled_smem,
)
from jaxdsa._src.kernels.sm90 import ptx
from jaxdsa._src.kernels.sm90.wgmma import transposed, wgmma_sum

KEYS = WIDTH = 2 * TILE  # After padding.
_TILES_EACH = 64  # For a block of threads.
_NONE = 2**31 - 1


class Pairs(NamedTuple):
    """In sorted order. Neighbours with one first key are a run."""

    count: Any  # [1]
    first_key: Any  # [pairs]
    run_end: Any
    # For each head of each pair, and a tile more.
    source: Any  # Its row of Q.
    target: Any  # Its row of the results.
    seen: Any  # How many of the block's keys it sees.

    @classmethod
    def of(cls, first_keys: jax.Array, seen: jax.Array, heads: int) -> "Pairs":
        """From [N, K], with -1 for no block."""
        keys, number = jnp.where(first_keys < 0, _NONE, first_keys).ravel(), jnp.arange(seen.size)
        keys, order = lax.sort((keys, number), num_keys=1, is_stable=True)
        ends = jnp.where(keys != jnp.append(keys[1:], -1), number + 1, _NONE)
        rows = (
            x[:, None] * heads + jnp.arange(heads)[None] for x in (order // seen.shape[1], order)
        )
        per_head = (
            jnp.pad(x.ravel(), (0, TILE)) for x in (*rows, seen.ravel()[order].repeat(heads))
        )
        return cls((keys < _NONE).sum()[None], keys, lax.cummin(ends, reverse=True), *per_head)

    @property
    def heads(self) -> int:
        return (self.source.shape[0] - TILE) // self.first_key.shape[0]

    @property
    def blocks(self) -> int:
        return pl.cdiv(self.source.shape[0] - TILE, _TILES_EACH * TILE)


class _Run(NamedTuple):
    """Inside a kernel, the heads from `start` up to `stop`."""

    first_key: jax.Array
    start: jax.Array
    stop: jax.Array

    @property
    def steps(self) -> jax.Array:
        return lax.div(self.stop - self.start + TILE - 1, TILE)

    def load(self, table: Ref, step: Any, layout: Any, past_the_end: Any = None) -> jax.Array:
        first = jnp.minimum(self.start + step * TILE, self.stop) & -8  # Lets loads be vectors.
        values = load_small(table.at[pl.ds(first, TILE)], layout)
        if past_the_end is None:
            return values
        return jnp.where(_numbers(layout) < self.stop - first, values, past_the_end)

    def key_ids(self, half: Any, layout: Any, size: int, stride: int, rows: int) -> jax.Array:
        place = _numbers(layout) + half * TILE
        ids = self.first_key + place * stride
        return jnp.where((place < size) & (ids < rows), ids, -1)


def _numbers(layout: Any) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=layout)


def _for_each_run(pairs: Pairs, serve: Callable[[_Run], None]) -> None:
    share = _TILES_EACH * TILE // pairs.heads
    first = lax.axis_index("block") * share
    last = jnp.minimum(first + share, pairs.count[0])

    def step(start: jax.Array) -> jax.Array:
        stop = jnp.minimum(pairs.run_end[start], last)
        serve(_Run(pairs.first_key[start], start * pairs.heads, stop * pairs.heads))
        return stop

    lax.while_loop(lambda start: start < last, step, first)


def attend_by_block(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    pairs: Pairs,
    *,
    size: int,
    stride: int,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """Each pair's O, as `ptx.scatter_rows` leaves it, and LSE. Keys lie `stride` apart."""

    def block_attention_forward(inputs: list[Any], out: Ref, lse: Ref, *scratch: Ref) -> None:
        (query, key, value, pairs), (keys, values, queries) = inputs, scratch

        @functools.partial(_for_each_run, pairs)
        def _(run: _Run) -> None:
            sources = functools.partial(
                run.load, pairs.source, layout=ptx.GATHER_LAYOUT, past_the_end=-1
            )
            for half in range(2):
                ids = run.key_ids(half, ptx.GATHER_LAYOUT, size, stride, key.shape[0])
                for source, target in (key, keys), (value, values):
                    ptx.gather_rows(source, ids, target.at[pl.ds(half * TILE, TILE)])
            ptx.gather_rows(query, sources(0), queries.at[0])

            def step(index: jax.Array, ids: jax.Array) -> jax.Array:
                stage, seen = lax.rem(index, 2), run.load(pairs.seen, index, PER_ROW)
                target, following = run.load(pairs.target, index, PER_ROW, -1), sources(index + 2)
                ptx.cp_async_wait()
                plgpu.commit_smem()
                ptx.gather_rows(query, ids, queries.at[1 - stage])
                s = wgmma_sum([(queries.at[stage], transposed(keys))])
                s = ptx.mask_logits(s, jnp.minimum(seen, 0), seen)
                top = s.max(axis=1) * (scale * LOG2_E)
                p = jnp.exp2(s * (scale * LOG2_E) - across_columns(top, KEYS))
                total, o = p.sum(axis=1), wgmma_sum([(p.astype(key.dtype), values)])
                o *= across_columns(1 / total, WIDTH)
                ptx.scatter_rows(out, target, 0, o.astype(out.dtype))
                ptx.scatter(lse, target, jnp.log(total) + top / LOG2_E, PER_ROW)
                return following

            lax.fori_loop(0, run.steps, step, sources(1))
            ptx.cp_async_wait()
            plgpu.commit_smem()

    rows = len(pairs.source) - TILE
    shapes = (KEYS, WIDTH), (KEYS, WIDTH), (2, TILE, WIDTH)
    return pallas_kernel(
        block_attention_forward,
        out_type=(
            jax.ShapeDtypeStruct((rows, WIDTH), query.dtype),
            jax.ShapeDtypeStruct((rows,), jnp.float32),
        ),
        scratch_types=[swizzled_smem(shape, key.dtype) for shape in shapes],
        grid=(pairs.blocks,),
        grid_names=("block",),
        compiler_params=COMPILER_PARAMS,
    )([query, key, value, pairs])


def gradients_by_block(
    per_head: list[jax.Array],
    key: jax.Array,
    value: jax.Array,
    pairs: Pairs,
    d_kv: Scatter,
    *,
    size: int,
    stride: int,
    scale: float,
) -> jax.Array:
    """Adds to [dK | dV], and gives each pair's dQ. `per_head` are Q, dO, the LSE and delta."""

    def block_attention_backward(inputs: list[Any], d_kv: Any, d_query: Ref, *scratch: Ref) -> None:
        query, d_out, lse, delta, key, value, pairs = inputs
        keys, values, queries, d_outs, ds_tile, both_arrived = scratch
        half = lax.axis_index("warpgroup")
        mine = pl.ds(half * TILE, TILE)

        def synchronise() -> None:
            plgpu.commit_smem()
            plgpu.barrier_arrive(both_arrived)
            plgpu.barrier_wait(both_arrived)

        def gather(ids: jax.Array, stage: Any) -> None:
            pl.when(half == 0)(lambda: ptx.gather_rows(query, ids, queries.at[stage]))
            pl.when(half == 1)(lambda: ptx.gather_rows(d_out, ids, d_outs.at[stage]))

        @functools.partial(_for_each_run, pairs)
        def _(run: _Run) -> None:
            sources = functools.partial(
                run.load, pairs.source, layout=ptx.GATHER_LAYOUT, past_the_end=-1
            )
            key_ids = functools.partial(run.key_ids, size=size, stride=stride, rows=key.shape[0])
            for source, target in (key, keys), (value, values):
                ptx.gather_rows(source, key_ids(half, ptx.GATHER_LAYOUT), target.at[mine])
            gather(sources(0), 0)

            def step(index: jax.Array, carry: Any) -> Any:
                (dk, dv, ids), stage = carry, lax.rem(index, 2)
                seen = down_rows(run.load(pairs.seen, index, PER_COLUMN, 0), TILE)
                log_sums = down_rows(run.load(lse, index, PER_COLUMN), TILE)
                ptx.cp_async_wait()
                synchronise()
                gather(ids, 1 - stage)
                # This equals `mine`. Hiding that keeps ptxas from hoisting descriptors.
                own = pl.ds(jnp.minimum(half, run.steps - index) * TILE, TILE)
                s = wgmma_sum([(keys.at[own], transposed(queries.at[stage]))])
                sees = across_columns(_numbers(PER_ROW) + half * TILE, TILE) < seen
                p = jnp.where(sees, jnp.exp2(s * (scale * LOG2_E) - log_sums), 0.0)
                deltas = down_rows(run.load(delta, index, PER_COLUMN), TILE)
                dp = wgmma_sum([(values.at[own], transposed(d_outs.at[stage]))])
                ds = jnp.where(p > 0, p * (dp - deltas) * scale, 0.0).astype(key.dtype)
                ds_tile[mine] = ds
                target, ids = run.load(pairs.target, index, PER_ROW, -1), sources(index + 2)
                dv = wgmma_sum([(p.astype(key.dtype), d_outs.at[stage])], plus=dv)
                dk = wgmma_sum([(ds, queries.at[stage])], plus=dk)
                synchronise()
                dq = wgmma_sum([(transposed(ds_tile), keys.at[:, own])])
                ptx.scatter_rows(d_query, target, half * TILE, dq.astype(d_query.dtype))
                return dk, dv, ids

            zeros = full((TILE, WIDTH), 0, ACC_LAYOUT)
            dk, dv, _ = lax.fori_loop(0, run.steps, step, (zeros, zeros, sources(1)))
            for column, sums in (0, dk), (WIDTH, dv):
                ptx.atomic_add_rows(d_kv.target, key_ids(half, PER_ROW), column, sums)
            ptx.cp_async_wait()
            synchronise()

    query, d_out, lse, delta = per_head
    shapes = *[(KEYS, WIDTH)] * 2, *[(2, TILE, WIDTH)] * 2, (KEYS, TILE)
    scratch = [swizzled_smem(shape, key.dtype) for shape in shapes]
    # A pair's heads lie together, so they are gathered as one row.
    rows = pairs.source[:: pairs.heads] // pairs.heads
    in_order = (x.reshape(-1, pairs.heads)[rows].ravel() for x in (lse * LOG2_E, delta))
    return pallas_kernel(
        block_attention_backward,
        out_type=jax.ShapeDtypeStruct((len(pairs.source) - TILE, WIDTH), query.dtype),
        scratch_types=[*scratch, plgpu.Barrier(num_arrivals=2)],
        grid=(pairs.blocks,),
        grid_names=("block",),
        num_threads=2,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )([query, d_out, *in_order, key, value, pairs], d_kv)
