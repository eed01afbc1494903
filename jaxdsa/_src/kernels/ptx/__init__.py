"""Gathers, scatters, histograms and running sums, which Pallas lacks. All inline PTX lives here.

The interpreter cannot run PTX, so `tests/kernels/twins.py` has an array twin of each helper.
"""

from jaxdsa._src.kernels.ptx.copies import (
    GATHER_LAYOUT,
    fetch_image,
    gather_rows,
    landings,
    send_image,
    signal_landing,
    start_landings,
    wait_for_gathers,
    wait_for_landing,
)
from jaxdsa._src.kernels.ptx.matrices import (
    add_to_rows,
    new_row_sums,
    read_row_sums,
    store_rows,
)
from jaxdsa._src.kernels.ptx.registers import keep_columns, swap_pairs, widen
from jaxdsa._src.kernels.ptx.runs import (
    IN_ORDER,
    INTERLEAVED,
    RUN,
    count_digits,
    running_sum,
    store_at,
)

__all__ = [
    "GATHER_LAYOUT",
    "INTERLEAVED",
    "IN_ORDER",
    "RUN",
    "add_to_rows",
    "count_digits",
    "fetch_image",
    "gather_rows",
    "keep_columns",
    "landings",
    "new_row_sums",
    "read_row_sums",
    "running_sum",
    "send_image",
    "signal_landing",
    "start_landings",
    "store_at",
    "store_rows",
    "swap_pairs",
    "wait_for_gathers",
    "wait_for_landing",
    "widen",
]
