"""The real kernel bodies on a CPU, with race detection and NaN in every fresh buffer."""

import contextlib
import inspect
from unittest import mock

import jax

from jaxdsa._src.base import device
from tests.kernels.targets import SHARED_MEMORY_KB


def helpers(module):
    functions = inspect.getmembers(module, inspect.isfunction)
    return {name: f for name, f in functions if f.__module__.startswith(module.__name__)}


@contextlib.contextmanager
def interpreting(capability="8.9"):
    """Every PTX helper is swapped for its twin. The default GPU takes the portable kernels."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxdsa._src.kernels.common import ptx as shared_ptx
    from jaxdsa._src.kernels.portable import ptx as portable_ptx
    from jaxdsa._src.kernels.portable import toolkit
    from jaxdsa._src.kernels.sm90 import ptx as hopper_ptx
    from tests.kernels import twins as shared_twins
    from tests.kernels.portable import block_barrier
    from tests.kernels.portable import twins as portable_twins
    from tests.kernels.sm90 import twins as hopper_twins

    pairs = (shared_ptx, shared_twins), (portable_ptx, portable_twins), (hopper_ptx, hopper_twins)
    shared_memory = 1024 * SHARED_MEMORY_KB[capability]
    # With two SMs, persistent blocks take several work tiles even on small inputs.
    gpu = device.Device("gpu", "an interpreted GPU", capability, 2, shared_memory)
    with contextlib.ExitStack() as stack:
        for ptx, twins in pairs:
            assert helpers(ptx).keys() == helpers(twins).keys()
            stack.enter_context(mock.patch.multiple(ptx, **helpers(twins)))
        stack.enter_context(mock.patch.multiple(hopper_ptx, **helpers(shared_twins)))
        stack.enter_context(mock.patch.object(toolkit, "pallas_kernel", block_barrier.kernel))
        stack.enter_context(mock.patch.object(device, "target_device", lambda: gpu))
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
            yield
    jax.clear_caches()
