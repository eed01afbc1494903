"""What a family's sparse kernels cost beside its dense ones. They decide speed, never a result."""

from collections.abc import Callable
from typing import NamedTuple


class Costs(NamedTuple):
    # In latent attention, gathering a listed row and adding its gradient cost so many more heads.
    listed_row: float
    # A channel of a head under a mask costs so many channels of an absorbed head.
    masked_channel: float
    # A latent layer that selects beats the dense one from so many times `topk` tokens on.
    latent_break_even: float
    # In a layer of grouped heads, what a selected row costs its key head, in dense pairs of a
    # query head and a key. It takes the group's size, the heads' width and the rows in a block.
    grouped_row: Callable[[int, int, int], float]
