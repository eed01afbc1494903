import os

import pytest

from tests.training.sources import write_source


@pytest.fixture(scope="module", autouse=True)
def shared_programs(tmp_path_factory):
    """Many processes here compile the same step. Workers of xdist share their folders' parent."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if root.name.startswith("popen-") else root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        if "HF_HOME" not in os.environ:  # It would follow the cache.
            patch.setenv("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("llama"), "llama")
