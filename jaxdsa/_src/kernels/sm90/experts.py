"""`ExpertsBackend` on Hopper.

- Warpgroup 2, the producer, streams both operands by TMA, 64 terms of their sum at a time.
- Warpgroups 0 and 1, the consumers, own 64 rows each.

Blocks are persistent, so one result's store hides under the next one's loads. The tensor cores
bound it. JAX's own grouped kernels reach half their rate, and do not compile for an absent GPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common import experts
from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.tiles import BLOCK, TILE, sm_count, swizzled_smem
from jaxdsa._src.kernels.sm90.stages import CONSUMERS, Stages, accumulators, launch, specialise
from jaxdsa._src.kernels.sm90.wgmma import transposed

_STAGES = 4


def _width(rows: int, columns: int) -> int:
    """Wide tiles move less, unless they would leave SMs idle."""
    is_wide = columns % (2 * BLOCK) == 0 and rows * columns >= sm_count() * BLOCK**2
    return 2 * BLOCK if is_wide else BLOCK


def _multiply(product: experts.Product) -> jax.Array:
    name, operands, table, work_of, shape, turned = product
    width, dtype = _width(*shape), operands[0].dtype
    across = shape[1] // width
    tiles = shape[0] // BLOCK * across
    blocks = min(sm_count(), tiles)
    sizes = [
        x[::-1] if is_turned else x
        for x, is_turned in zip(((BLOCK, TILE), (TILE, width)), turned, strict=True)
    ]

    def kernel(operands: list[Ref], table: Ref, out: Ref, stages: Stages, staging: Ref) -> None:
        block = lax.axis_index("block")

        def each_tile(visit: Callable[[experts.Work, jax.Array, Any], None]) -> jax.Array:
            def one(number: jax.Array, done: jax.Array) -> jax.Array:
                place = (
                    lax.div(number * blocks + block, across),
                    lax.rem(number * blocks + block, across),
                )
                work = work_of(table, *place, across)
                pl.when(work.is_wanted)(lambda: visit(work, done, place))
                return done + work.steps

            return lax.fori_loop(0, lax.div(tiles - block + blocks - 1, blocks), one, jnp.int32(0))

        def load(work: experts.Work, done: jax.Array, place: Any) -> None:
            @pl.loop(0, work.steps)
            def _(step: jax.Array) -> None:
                places = zip(operands, (work.left(step), work.right(step)), sizes, strict=True)
                stages.load(done + step, *(_tile(*place) for place in places))

        def consume(consumer: jax.Array) -> None:
            def multiply(work: experts.Work, done: jax.Array, place: Any) -> None:
                total = _mainloop(stages, consumer, done, work.steps, turned, width).astype(dtype)
                for half in range(width // BLOCK):
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                    staging[consumer] = total[:, half * BLOCK : (half + 1) * BLOCK]
                    plgpu.commit_smem()
                    mine = place[0] * CONSUMERS + consumer, place[1] * (width // BLOCK) + half
                    plgpu.copy_smem_to_gmem(staging.at[consumer], _tile(out, mine, (TILE, BLOCK)))

            each_tile(multiply)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        specialise(lambda: stages.drain(each_tile(load)), consume)

    kernel.__name__ = name
    scratch = [
        Stages.of(*(swizzled_smem((_STAGES, *size), dtype) for size in sizes)),
        swizzled_smem((CONSUMERS, TILE, BLOCK), dtype),
    ]
    return launch(kernel, blocks, jax.ShapeDtypeStruct(shape, dtype), scratch)(
        list(operands), table
    )


def _tile(ref: Ref, place: tuple[Any, Any], size: tuple[int, ...]) -> Ref:
    return ref.at[pl.ds(place[0] * size[0], size[0]), pl.ds(place[1] * size[1], size[1])]


def _mainloop(
    stages: Stages,
    consumer: jax.Array,
    done: jax.Array,
    steps: jax.Array,
    turned: tuple[bool, bool],
    width: int,
) -> jax.Array:
    mine = pl.ds(consumer * TILE, TILE)

    def accumulate(total: Ref) -> jax.Array:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            left, right = stages.wait(done + step)
            left = transposed(left.at[:, mine]) if turned[0] else left.at[mine]
            plgpu.wgmma(total, left, transposed(right) if turned[1] else right)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: stages.release(done + step - 1))

        return total[...]

    total = pl.run_scoped(accumulate, *accumulators(width))
    pl.when(steps > 0)(lambda: stages.release(done + steps - 1))
    return total


declines = experts.declines
product = functools.partial(experts.product, multiply=_multiply)
kernel_gradients = functools.partial(experts.kernel_gradients, multiply=_multiply)
