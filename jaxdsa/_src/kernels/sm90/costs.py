"""Fitted on an H100 and an H200 to the times of the scripts in `benchmarks/layers`."""

from jaxdsa._src.contracts.costs import Costs


def _grouped_row(group: int, dim: int, block_size: int) -> float:
    if dim > 128:
        return 137
    if block_size < 32:
        return 153
    return 24 + 1.4 * max(group, 8) * 128 / block_size  # Large blocks are padded to 128 rows.


COSTS = Costs(listed_row=64, masked_channel=2, latent_break_even=7, grouped_row=_grouped_row)
