import jax.numpy as jnp
import pytest

from tests.support import XLA, Path

# Ten roundings lie between a layer's input and a gradient, in each of the two runs compared. In
# bfloat16 they would hide an error of several percent.
_KERNELS = Path("mosaic_gpu", jnp.float16, 20 * 2**-11)


@pytest.fixture(
    params=[
        pytest.param(XLA, id="xla"),
        pytest.param(_KERNELS, id="kernels", marks=pytest.mark.gpu),
        pytest.param(
            _KERNELS._replace(implementation="portable"), id="portable", marks=pytest.mark.gpu
        ),
    ]
)
def precise_path(request):
    return request.param
