"""Each family at its full size, as transformers' default config describes it."""

import functools
import os
import re
import types

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxdsa._src.ops.probes.cases import Sample
from jaxdsa._src.training import kernel_check
from jaxdsa.nnx import new_model
from tests.models.configs import FAMILIES, results_and_gradients
from tests.models.test_transformers import their_kind
from tests.support import as_if_on, exhaustive, primitives

families = pytest.mark.parametrize("family", FAMILIES)
implementations = pytest.mark.parametrize("implementation", ["mosaic_gpu", "portable"])


def default_config(family):
    """With the vision tower's config around it, if the family has one."""
    import transformers

    kinds = transformers.CONFIG_MAPPING
    whole = family.removesuffix("_text")
    if whole not in kinds and family not in kinds:
        pytest.skip("This version of transformers has no config of that name.")
    return kinds[whole if whole in kinds else family]()


def abstract_model(config, folder, **options):
    config.save_pretrained(folder)
    return nnx.eval_shape(lambda: new_model(folder, rngs=nnx.Rngs(0), **options))


def has_kernels(traced):
    names = (x.primitive.name for x in primitives(traced.jaxpr))
    return any(re.search("pallas|mpmd|core_map", name) for name in names)


@pytest.mark.transformers
@families
def test_it_has_the_parameters_of_transformers(tmp_path, family):
    import torch

    config = default_config(family)
    with torch.device("meta"):
        theirs = their_kind(config).from_config(config)
    stored = theirs.state_dict(keep_vars=True)  # A tied matrix is one object under two names.
    sizes = {
        id(x): x.numel()
        for name, x in stored.items()
        if x.is_floating_point() and not re.search("visual|vision|projector|patch_merge", name)
    }
    ours = jax.tree.leaves(abstract_model(config, tmp_path))
    assert sum(x.size for x in ours) == sum(sizes.values())


@pytest.mark.new_jax
@pytest.mark.parametrize("implementation", ["mosaic_gpu", exhaustive("portable")])
@families
def test_the_kernels_take_its_shapes(tmp_path, family, implementation):
    """An implementation that is asked for by name raises where it would decline."""
    options = {"dtype": jnp.bfloat16, "implementation": implementation}
    tokens = jax.ShapeDtypeStruct((1, 8192), jnp.int32)
    with as_if_on(one=1):
        model = abstract_model(default_config(family), tmp_path, **options)
        traced = jax.jit(results_and_gradients).trace(model, tokens, tokens)
    assert has_kernels(traced)


@pytest.mark.new_jax
@pytest.mark.parametrize("implementation", ["portable", exhaustive("mosaic_gpu")])
@families
def test_the_kernels_take_the_shapes_of_its_probes(tmp_path, family, implementation):
    """Or the check on an untried GPU would compare the XLA path with itself, and warn."""
    config = abstract_model(default_config(family), tmp_path).config
    probes = kernel_check._of_model(Sample("bfloat16", 100), config)
    with as_if_on(one=1):
        for probe in {probe.name: probe for probe in probes}.values():
            run = functools.partial(probe.function, implementation=implementation)
            traced = jax.jit(run).trace(**probe.learning, **probe.fixed)
            # XLA serves a block's norm at a width that the kernel's tiles do not divide.
            assert has_kernels(traced) or probe.name == "a block's norm, 2880 wide", probe.name


@pytest.mark.gpu
@implementations
@families
def test_the_kernels_are_right_at_its_widths(
    tmp_path, tmp_path_factory, monkeypatch, family, implementation
):
    """By the check that a run makes on an untried GPU. It remembers widths that passed."""
    monkeypatch.setattr(kernel_check, "kernels_are_untried_here", lambda: True)
    model = abstract_model(
        default_config(family), tmp_path, dtype=jnp.bfloat16, implementation=implementation
    )
    blueprint = types.SimpleNamespace(
        config=model.config,
        options=model.options,
        abstract_model=model,
        settings=types.SimpleNamespace(fp8=False),
    )
    folder = tmp_path_factory.getbasetemp()  # A worker's own lies in that of the whole session.
    cache = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / implementation
    kernel_check.check_untried_kernels(blueprint, cache, print)
    assert list(cache.glob("checked/*"))
