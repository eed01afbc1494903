"""The delta rule's portable kernels in the interpreter."""

import numpy as np
import pytest

from tests.delta_support import check_delta, check_summaries, delta_case
from tests.kernels.interpreter import interpreting
from tests.support import PORTABLE, segments

pytestmark = pytest.mark.interpreted


@pytest.fixture(autouse=True)
def interpreter():
    with interpreting():
        yield


@pytest.mark.parametrize(
    ("kind", "heads", "widths", "gate"),
    [("gdn", (1, 2), (128, 128), "softplus"), ("kda", (1, 1), (96, 72), "bounded")],
)
def test_both_passes_with_padding_that_holds_nan(kind, heads, widths, gate):
    ids = segments([70, -2, 30, 1, 9])
    case = delta_case(PORTABLE, kind, ids, heads, widths, gate)
    for name in "query", "key", "value", "beta":
        case.inputs[name][ids == 0] = np.nan
    check_delta(PORTABLE, case)


def test_summaries():
    from jaxdsa._src.kernels.portable.delta.backend import BACKEND

    check_summaries(BACKEND, "gdn")
