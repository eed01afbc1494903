"""Lowering as for another GPU than the one that is here, if any is."""

import contextlib
import os
from unittest import mock

import jax

from jaxdsa._src.kernels import families, portable

# By compute capability: the A100, the A10, the L4, the H100, the B200 and the RTX 5090.
SHARED_MEMORY_KB = {"8.0": 163, "8.6": 99, "8.9": 99, "9.0": 227, "10.0": 227, "12.0": 99}


def only_portable():
    return mock.patch.object(families, "FAMILIES", (portable.PORTABLE,))


@contextlib.contextmanager
def lowering_for(capability):
    """Mosaic chooses that GPU's instructions, and refuses a kernel that outgrows its SMEM."""
    from jax.experimental.mosaic.gpu import core, utils

    kilobytes = SHARED_MEMORY_KB[capability]
    jax.clear_caches()
    with (
        mock.patch.object(utils, "_infer_arch", lambda: tuple(map(int, capability.split(".")))),
        mock.patch.dict(os.environ, JAXDSA_SHARED_MEMORY_KB=str(kilobytes)),
        core.artificial_shared_memory_limit(1024 * (kilobytes - 1)),  # Mosaic takes the rest.
    ):
        yield
    jax.clear_caches()
