"""The check on a GPU that we have not run on. Here the XLA path stands in for the kernels."""

import types

import jax
import pytest

from jaxdsa._src.ops.experts.core import experts_backend
from jaxdsa._src.ops.probes import cases
from jaxdsa._src.ops.probes.experts import fp8_experts, narrow_experts
from jaxdsa._src.training import kernel_check
from jaxdsa.training import Config, train
from tests.experts_support import FORMATS
from tests.models import configs

pytestmark = pytest.mark.slow


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(kernel_check, "kernels_are_untried_here", lambda: True)
    monkeypatch.setattr(kernel_check, "_TOKENS", 20)


def blueprint_of(folder, family, fp8=False):
    model = jax.eval_shape(lambda: configs.tiny_model(folder, family))
    options = types.SimpleNamespace(implementation=None, dtype="bfloat16")
    return types.SimpleNamespace(
        config=model.config,
        options=options,
        abstract_model=model,
        settings=types.SimpleNamespace(fp8=fp8),
    )


def test_each_operation_is_checked_once(untried, tmp_path):
    blueprint, notes = blueprint_of(tmp_path, "qwen3"), []
    for _ in range(2):
        kernel_check.check_untried_kernels(blueprint, tmp_path / "cache", notes.append)
    assert [note.split(": ")[1].split(",")[0] for note in notes] == [
        "causal_attention",
        "norms and convolution",
        "a block's norm",
    ]


def test_narrow_experts_and_their_fp8_products_are_checked_too(untried, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_check, "_of_model", lambda *_: ())
    monkeypatch.setattr(kernel_check, "_TOKENS", 20)
    monkeypatch.setattr("jaxdsa._src.ops.probes.experts._WIDTH", 128)
    blueprint, notes = blueprint_of(tmp_path, "qwen3_moe", fp8=True), []
    configs.make_experts_narrow(blueprint.abstract_model, "mxfp4")
    kernel_check.check_untried_kernels(blueprint, tmp_path / "cache", notes.append)
    assert [x.split(": ")[1] for x in notes] == ["experts in MXFP4", "the experts' FP8 products"]


@pytest.mark.gpu
@pytest.mark.parametrize("format", [*FORMATS, None])
def test_the_experts_probes_pass_on_the_kernels(path, format):
    if format is None and experts_backend(path.dtype, path.implementation).fp8 is None:
        pytest.skip("These kernels have no FP8 products.")
    sample = cases.Sample("bfloat16", 600)
    probe = fp8_experts(sample) if format is None else narrow_experts(sample, format)
    probe.checked_error(probe.compiled(path.implementation)())


def test_a_mismatch_stops_a_run_before_its_first_step(untried, tmp_path, monkeypatch):
    def wrong(query, implementation, right=cases.causal_attention, **arguments):
        return right(1.5 * query, **arguments)

    monkeypatch.setattr(cases, "causal_attention", wrong)
    monkeypatch.setattr("jaxdsa._src.training.plan._implementation", lambda _: None)
    config = Config(model="dsa", preset="tiny", steps=1, dtype="bfloat16", cache=tmp_path)
    with pytest.raises(ValueError, match=r"in causal_attention.*--implementation xla"):
        train(config, on_step=pytest.fail)
    assert not list(tmp_path.glob("checked/*"))


@pytest.mark.parametrize("family", configs.FAMILIES)
def test_every_family_has_probes_that_trace(tmp_path, family):
    sample = cases.Sample("bfloat16", 600)
    for block in dict.fromkeys(blueprint_of(tmp_path, family).config.all_blocks):
        for probe in kernel_check._probes(sample, block):
            inputs = probe.learning | probe.fixed
            found = jax.eval_shape(lambda x, f=probe.function: f(**x, implementation="xla"), inputs)
            assert all(600 in x.shape for x in jax.tree.leaves(found))
