"""The inputs that sparse MLA's kernels take."""

import jax

from jaxdsa._src.kernels.common.family import beyond_limits

WIDEST_KEY, WIDEST_VALUE = 576, 512  # What fits in a block's SMEM and registers.


def declines(
    dtype: jax.typing.DTypeLike, *, key_dim: int, value_dim: int, rotates: bool
) -> str | None:
    reason = beyond_limits(dtype, key=(key_dim, WIDEST_KEY), value=(value_dim, WIDEST_VALUE))
    if reason is None and rotates and value_dim % 2:  # A pair must lie within one thread.
        return f"with inverse_rope the kernels need an even value_dim, not {value_dim}"
    return reason
