"""Hopper's vector atomics, which add an accumulator to scattered rows of GMEM."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.kernels.common.compat import Ref
from jaxdsa._src.kernels.common.ptx.scatters import to_rows


def new_accumulator(rows: int, width: int) -> jax.Array:
    """Zeros for `atomic_add_rows`, in a channel order that only `read_accumulator` knows."""
    return jnp.zeros((rows, width), jnp.float32)


def atomic_add_rows(sums: Ref, ids: jax.Array, first_column: Any, update: jax.Array) -> None:
    """Atomically adds `update[r]` to row `ids[r]` from `first_column` on; id -1 is skipped.

    A lane holds channels in pairs and adds two pairs at once: within each 16 channels, channel
    8a + 2b + c lands at 4b + 2a + c.
    """
    to_rows("red.global.add.v4.f32", sums, ids, first_column, update)


def read_accumulator(sums: jax.Array, stored: bool) -> jax.Array:
    """The sums in true channel order, also if they were `stored` before they were added.

    XLA's gather does this far faster than its transpose.
    """
    places = np.arange(sums.shape[1]).reshape(-1, 4, 2, 2).swapaxes(1, 2)
    if stored:
        places = places.reshape(-1, 4, 4, 2).swapaxes(1, 2)
    return sums[:, places.ravel()]
