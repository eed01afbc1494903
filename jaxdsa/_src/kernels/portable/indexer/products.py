"""The mainloop of the indexer's kernels that reduce one product A Bᵀ after another.

Both operands pass through SMEM 64 channels at a time, so any width fits. Nothing stays on chip from
one product to the next, so L2 bounds it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.tiles import ACC_LAYOUT, TILE, full, swizzled_smem
from jaxdsa._src.kernels.portable.toolkit import mma_sum, prefetching, transposed

State = TypeVar("State")

_STAGES = 2  # A third is no faster, and would leave an A100 room for only one block on an SM.


class Products(NamedTuple):
    a: Ref  # [stage, row, 64 channels]
    b: Ref  # [stage, column, 64 channels]

    @classmethod
    def scratch(cls, rows: int, columns: int, dtype: DTypeLike) -> "Products":
        return cls(*(swizzled_smem((_STAGES, size, TILE), dtype) for size in (rows, columns)))

    def fold(
        self,
        visit: Callable[[jax.Array, jax.Array, State], State],
        state: State,
        load: Callable[[jax.Array, Any, Ref, Ref], None],
        steps: jax.Array | int,
        dim: int,
    ) -> State:
        """Calls `visit(step, product, state)` for each step.

        `load(step, channels, a, b)` starts to copy a slice of that step's `dim` channels.
        """
        slices, shape = dim // TILE, (self.a.shape[1], self.b.shape[1])

        def load_slice(number: jax.Array, stage: jax.Array) -> None:
            channels = pl.ds(lax.rem(number, slices) * TILE, TILE)
            load(lax.div(number, slices), channels, self.a.at[stage], self.b.at[stage])

        wait_for = prefetching(load_slice, steps * slices, _STAGES)

        def add_slice(number: jax.Array, total: jax.Array) -> jax.Array:
            stage = wait_for(number)
            return mma_sum([(self.a.at[stage], transposed(self.b.at[stage]))], total)

        def one_step(step: jax.Array, state: State) -> State:
            zeros = full(shape, 0, ACC_LAYOUT)
            product = lax.fori_loop(step * slices, (step + 1) * slices, add_slice, zeros)
            return visit(step, product, state)

        return lax.fori_loop(0, steps, one_step, state)
