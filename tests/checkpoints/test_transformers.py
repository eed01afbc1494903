"""Whole models that transformers saves, and loads again."""

import json

import chex
import jax
import numpy as np
import optax
import pytest

from jaxdsa.nnx import load_layer, save_layer
from tests.layers.support import by_name
from tests.support import assert_close

pytestmark = pytest.mark.transformers
LAYERS = [
    *[(family, 2) for family in ("deepseek_v32", "glm_5", "qwen3_next", "qwen3_5_text")],
    *[(family, 1) for family in ("qwen3_5", "kimi_linear", "glm_5_3")],
    *[(family, 3) for family in ("qwen3_next", "qwen3_5", "kimi_linear", "qwen3", "qwen3_moe")],
    *[(family, 1) for family in ("llama", "llama_3", "qwen3", "deepseek_v3")],
    *[("deepseek_v4", number) for number in (1, 2, 3)],
]


@pytest.mark.parametrize(("family", "number"), LAYERS)
def test_load_train_save_and_load_there(tmp_path, family, number):
    from tests.checkpoints.tiny_models import input_and_output, new_model

    model = new_model(family)
    model.save_pretrained(tmp_path / "old", max_shard_size="4KB")
    x, want = input_and_output(model, number)
    layer = load_layer(tmp_path / "old", number)

    @jax.jit
    def step(layer, state):
        def objective(layer):
            y, aux = layer(x)
            return (y**2).mean() + (0 if aux.indexer_loss is None else aux.indexer_loss.mean()), y

        gradients, y = jax.grad(objective, has_aux=True)(layer)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(layer, updates), state, y

    optimizer = optax.adam(0.02)
    layer, state, y = step(layer, optimizer.init(layer))
    assert_close(y, want, 2e-5)
    for _ in range(3):
        saved, (layer, state, y) = layer, step(layer, state)
    assert np.abs(y - want).max() > 0.05 * np.abs(want).max()

    save_layer(saved, tmp_path / "new", number, source=tmp_path / "old")
    again = type(model).from_pretrained(
        tmp_path / "new", attn_implementation="eager", experts_implementation="eager"
    )
    assert_close(input_and_output(again, number), [x, y], 2e-5)


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen3_5"])
def test_a_model_in_bfloat16(tmp_path, family):
    import torch

    from tests.checkpoints.tiny_models import new_model

    model = new_model(family).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "wide")
    assert json.loads((tmp_path / "narrow/config.json").read_text())["dtype"] == "bfloat16"
    chex.assert_trees_all_equal(*(by_name(load_layer(tmp_path / x, 2)) for x in ("narrow", "wide")))
