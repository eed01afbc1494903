import warnings

import jax
import jax.numpy as jnp
import pytest

import jaxdsa
from jaxdsa._src.ops.implementation import choose
from tests.support import as_if_on, needs_new_jax

H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"


def trace(dtype=jnp.bfloat16, width=64, **options):
    shapes = [((1, 4, 2, width), dtype), ((1, 4, width), dtype), ((1, 4, 2), jnp.int32)]
    arrays = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    return str(jax.make_jaxpr(lambda *x: jaxdsa.sparse_mla(*x, scale=1, **options))(*arrays))


@pytest.mark.parametrize(
    ("device", "arguments", "reason"),
    [
        (A100, {}, "need a Hopper GPU.*A100"),
        pytest.param(H100, {"dtype": jnp.float32}, "these are float32", marks=needs_new_jax),
        pytest.param(
            H100, {"width": 640}, "key width of at most 576, not 640", marks=needs_new_jax
        ),
    ],
)
def test_a_gpu_without_kernels_warns_once_and_a_demand_raises(device, arguments, reason):
    with as_if_on(device):
        with pytest.raises(ValueError, match=reason):
            trace(implementation="mosaic_gpu", **arguments)
        with pytest.warns(UserWarning, match=reason) as caught:
            trace(**arguments)
            trace(**arguments)
    assert len(caught) == 1


def test_a_cpu_takes_xla_quietly():
    with jax.default_device(jax.devices("cpu")[0]), warnings.catch_warnings(action="error"):
        assert "sparse_attention_forward" not in trace()
        with pytest.raises(ValueError, match="the device is 'cpu'"):
            trace(implementation="mosaic_gpu")


@needs_new_jax
def test_a_hopper_takes_the_kernels_unless_told():
    with as_if_on(H100):
        assert "sparse_attention_forward" in trace()
        assert "sparse_attention_forward" not in trace(implementation="xla")


def test_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with as_if_on(H100), pytest.raises(ValueError, match=r"need JAX 0\.11\.2 or later"):
        choose("sparse_mla", "mosaic_gpu", jnp.bfloat16)
