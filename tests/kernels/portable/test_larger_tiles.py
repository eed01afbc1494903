"""What the portable kernels do with more than 99 KB of shared memory, in the interpreter."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.dense_support import check_dense, check_masked, dense_case
from tests.experts_support import check_experts
from tests.kernels.interpreter import interpreting
from tests.support import PORTABLE, segments

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize(
    ("capability", "fixed", "each", "stages", "warpgroups"),
    [
        ("8.9", 48, 8, 2, 1),
        ("8.0", 0, 32, 2, 1),
        ("9.0", 0, 32, 3, 1),
        ("8.0", 64, 32, 3, 2),
        ("8.0", 64, 16, 3, 1),
        ("8.0", 64, 17, 3, 2),
        ("8.0", 8, 77, 2, 2),
    ],
)
def test_no_choice_costs_a_resident_block(capability, fixed, each, stages, warpgroups):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxdsa._src.kernels.portable import toolkit

    def scratch_for(count):
        return [plgpu.SMEM((kilobytes, 256), jnp.float32) for kilobytes in (fixed, each * count)]

    with interpreting(capability):
        assert toolkit.stage_count(scratch_for, 2, most_blocks=2) == stages
        assert toolkit.warpgroup_count(scratch_for) == warpgroups


def test_a_third_stage_of_the_experts():
    with interpreting("10.0"):
        check_experts(PORTABLE, np.int32([[3, 0], [3, -1]] * 70), 256, 64)


def test_two_warpgroups_share_the_tiles_of_wide_heads():
    ids = segments([140, -2, 9])
    with interpreting("8.0"):
        check_dense(PORTABLE, ids, *dense_case(PORTABLE, ids, (2, 1), (200, 256)))
        check_masked(PORTABLE, 70, 200, (256, 256))
