"""What a token needs before and after the products: its best experts, and the sum of its rows.

A block is one warpgroup, which reads straight from GMEM. Memory bounds both kernels.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.compat import Ref, store_small
from jaxdsa._src.kernels.common.experts.operands import padded_columns
from jaxdsa._src.kernels.common.launch import launches_unbatched, pad_to, pallas_kernel, round_up
from jaxdsa._src.kernels.common.tiles import COMPILER_PARAMS, across_columns, load_small

_THREADS = 128
_TOKENS, _SCORES = 16, 32
# Eight lanes share a token's scores.
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((_TOKENS, _SCORES), (4, 4))), warp_dims=(-4,), lane_dims=(-2, -3), vector_dim=-1
)


def _launch(
    body: Callable[..., None], blocks: int, out_type: jax.ShapeDtypeStruct
) -> Callable[..., jax.Array]:
    return pallas_kernel(
        body,
        out_type=out_type,
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=COMPILER_PARAMS,
    )


@launches_unbatched
def top_k(scores: jax.Array, *, k: int) -> jax.Array:
    """Takes the maximum k times. XLA would sort all of a token's scores."""
    count, experts = scores.shape
    tokens, width = round_up(count, _TOKENS), round_up(experts, _SCORES)

    def experts_top_k(scores: Ref, out: Ref) -> None:
        mine = pl.ds(lax.axis_index("block") * _TOKENS, _TOKENS)
        places = plgpu.broadcasted_iota(jnp.int32, (_TOKENS, width), 1, layout=_LAYOUT)
        left = load_small(scores.at[mine], _LAYOUT)
        for rank in range(k):
            is_best = left == across_columns(left.max(axis=1), width)
            # NaN equals nothing. Such a token takes the last expert, so that the NaN shows.
            best = jnp.where(is_best, places, experts - 1).min(axis=1)
            store_small(out.at[rank, mine], best)
            left = jnp.where(places == across_columns(best, width), -jnp.inf, left)

    run = _launch(experts_top_k, tokens // _TOKENS, jax.ShapeDtypeStruct((k, tokens), jnp.int32))
    return run(pad_to(scores, tokens, width, fill=-jnp.inf)).T[:count]


@launches_unbatched
def combine(rows: jax.Array, places: jax.Array) -> jax.Array:
    """A block takes one token, and loads a piece of all its rows at once."""
    (tokens, k), padded = places.shape, padded_columns(rows, 2 * _THREADS)
    columns = padded.shape[1]
    vector = next(size for size in (8, 4, 2) if columns % (size * _THREADS) == 0)
    width = vector * _THREADS
    layout = plgpu.Layout.WG_STRIDED((width,), vector)

    def experts_combine(rows: Ref, places: Ref, out: Ref) -> None:
        token = lax.axis_index("block")
        mine = [places[token, choice] for choice in range(k)]

        @pl.loop(0, columns // width)
        def _(piece: jax.Array) -> None:
            part, terms = pl.ds(piece * width, width), []
            for place in mine:
                row = load_small(rows.at[jnp.maximum(place, 0), part], layout)
                is_there = jnp.broadcast_to(place, row.shape) >= 0
                terms.append(jnp.where(is_there, row.astype(jnp.float32), 0))
            store_small(
                out.at[token, part], functools.reduce(operator.add, terms).astype(out.dtype)
            )

    run = _launch(experts_combine, tokens, jax.ShapeDtypeStruct((tokens, columns), rows.dtype))
    return run(padded, places)[:, : rows.shape[1]]
