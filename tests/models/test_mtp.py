"""The blocks that predict further tokens, on several devices."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxdsa
from jaxdsa import ContextParallel
from jaxdsa.nnx import add_lora
from tests.models.configs import IDS, TOKENS, tiny_model
from tests.support import assert_close, cpu_mesh, normal


@pytest.mark.parametrize(("family", "streams"), [("glm4_moe", ()), ("deepseek_v4", (3,))])
def test_split_projections_with_adapters_on_an_explicit_mesh(tmp_path, family, streams):
    changes = {"num_nextn_predict_layers": 1, "compress_ratios": [0, 4, 0]}
    arrays = normal(0, 1, 4, *streams, 24), normal(1, 1, 4, 24)

    def adapted(**options):
        def with_adapters(model):
            add_lora(model, 2, rngs=nnx.Rngs(0), targets=r"mtp\.0\.\w+_proj")
            return model

        model = tiny_model(tmp_path, family, changes, mtp=True, **options)
        random, shapes = np.random.default_rng(0), jax.eval_shape(with_adapters, model)
        return jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32), shapes)

    gradients = jax.jit(jax.grad(lambda depth, *arrays: (depth.join(*arrays) ** 2).sum()))
    want = gradients(adapted().mtp[0], *arrays)
    with jax.set_mesh(cpu_mesh(True, cp=2)):
        model = adapted(cp=ContextParallel("cp"), fsdp_axis="cp")
        depth = jax.device_put(model.mtp[0], model.options.placement.specs(model).mtp[0])
        got = gradients(depth, *jax.device_put(arrays, jax.P(None, "cp")))
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_split_experts_learn_in_a_fresh_block_and_are_frozen_in_its_twin(tmp_path):
    """As under `--lora` with `--mtp-depth`. The two blocks share one trace."""
    changes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_group": 1}

    @jax.jit
    def gradients(model, tokens, ids):
        def loss(fresh, embedding):
            copy = jax.tree.map(lambda x: x, model)
            copy.stacks[1], copy.embed_tokens = fresh, embedding
            return copy.log_probs(tokens, segment_ids=ids)[1].mtp_log_probs.sum()

        return jax.tree.leaves(jax.grad(loss, (0, 1))(model.stacks[1], model.embed_tokens))

    want = gradients(tiny_model(tmp_path, "glm4_moe", changes, mtp=True), TOKENS, IDS)
    with jax.set_mesh(cpu_mesh(cp=2)):
        cp = ContextParallel("cp", expert_axis="cp")
        model = tiny_model(tmp_path, "glm4_moe", changes, mtp=True, cp=cp, fsdp_axis="cp")
        got = gradients(model, *jaxdsa.to_layout((TOKENS, IDS), 2))
    assert_close(got, want, 1e-4)
