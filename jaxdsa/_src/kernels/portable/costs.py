"""Hopper's fitted costs, scaled by how much longer each portable operation takes on an H200."""

from jaxdsa._src.contracts.costs import Costs


def _grouped_row(group: int, dim: int, block_size: int) -> float:
    return 60 if dim > 128 else 93  # Blocks are taken row by row, so their size gains nothing.


COSTS = Costs(listed_row=64, masked_channel=2.5, latent_break_even=6, grouped_row=_grouped_row)
