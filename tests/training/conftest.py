import pytest


@pytest.fixture(scope="module", autouse=True)
def shared_programs(tmp_path_factory):
    """Many processes here compile the same step. Workers of xdist share their folders' parent."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if root.name.startswith("popen-") else root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(root / "programs"))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        yield
