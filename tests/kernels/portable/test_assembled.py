"""ptxas accepts every portable kernel for the GPUs that we cannot run on."""

import subprocess
import sys

import pytest

from tests.kernels.portable.assemble import FILES, HERE
from tests.support import exhaustive


@pytest.mark.assembled
@pytest.mark.parametrize("capability", ["8.6", *map(exhaustive, ["8.0", "8.9", "10.0", "12.0"])])
def test_every_kernel_assembles_within_the_shared_memory(capability):
    """8.6 has both the oldest instructions and the least shared memory."""
    command = [sys.executable, "-m", "tests.kernels.portable.assemble", capability]
    done = subprocess.run(command, cwd=HERE.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"assembled {file}:" in done.stdout for file in FILES)
