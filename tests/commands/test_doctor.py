import pytest

from jaxdsa._src.commands import doctor
from jaxdsa._src.commands.cli import main
from jaxdsa._src.ops.implementation import kernels_run_here


@pytest.mark.parametrize(
    "implementation",
    [
        pytest.param("xla", marks=pytest.mark.slow),
        pytest.param("mosaic_gpu", marks=pytest.mark.gpu),
    ],
)
def test_a_sound_installation(capsys, implementation):
    if implementation == "xla" and kernels_run_here():
        pytest.skip("the kernels run here")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["doctor"])
    assert capsys.readouterr().out.count(f" {implementation}  ") == 7


def test_a_wrong_gradient_fails_the_check(capsys, monkeypatch):
    def wrong(query, **arguments):
        return doctor.sparse_mla(2 * query - doctor.jax.lax.stop_gradient(query), **arguments)

    checks = {"sparse_mla": doctor._checks()["sparse_mla"]._replace(ours=wrong)}
    monkeypatch.setattr(doctor, "_checks", lambda: checks)
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["doctor"])
    assert "FAILED: ArithmeticError" in capsys.readouterr().out
