"""Adapters out to PEFT and in from it, with PEFT's logits as the judge."""

import json
import shutil
import warnings

import jax
import numpy as np
import pytest
from flax import nnx

from jaxdsa.nnx import load_layer, load_model, save_adapter, save_model
from tests.checkpoints.support import with_adapters
from tests.models.configs import EACH_FAMILY
from tests.models.test_transformers import (
    EAGER,
    assert_near,
    our_logits,
    saved_by_transformers,
    their_logits,
    theirs_from,
)

pytestmark = pytest.mark.transformers


def in_peft(base, adapter):
    """PEFT warns of a module that it adapts but finds no weights for."""
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys.*")
        return peft.PeftModel.from_pretrained(base, adapter).eval()


def saved_by_peft(base, folder, **options):
    import peft
    import torch

    model = peft.get_peft_model(theirs_from(base), peft.LoraConfig(r=3, lora_alpha=5, **options))
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def assert_differs(got, plain):
    assert np.linalg.norm(got - plain) > 0.05 * np.linalg.norm(plain)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_every_projection_goes_out_and_comes_in(tmp_path, family):
    import torch

    base = tmp_path / "base"
    plain = their_logits(theirs := saved_by_transformers(base, family))
    model = load_model(base)
    save_adapter(
        model := with_adapters(model, 2, targets=".*(?<!pool_gate)", alpha=3), tmp_path / "ours"
    )
    assert json.loads((tmp_path / "ours/adapter_config.json").read_text())["r"] == 2
    assert_differs(got := our_logits(model), plain)
    assert_near(their_logits(in_peft(theirs_from(base), tmp_path / "ours")), got, 1e-4)

    modules = [name for name, x in theirs.named_modules() if type(x) is torch.nn.Linear]
    bare = "experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight", "o_a_proj.weight"
    bare += ("mlp.router.weight",)
    parameters = [name for name, _ in theirs.named_parameters() if name.endswith(bare)]
    adapted = saved_by_peft(
        base, tmp_path / "theirs", target_modules=modules, target_parameters=parameters or None
    )
    assert_differs(want := their_logits(adapted), plain)
    assert_near(our_logits(load_model(tmp_path / "theirs")), want, 1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_next", {"fuse": False}),
        ("deepseek_v3", {}),
        ("qwen3_moe", {"targets": r"self_attn\.q_proj|mlp\.experts\.up_proj"}),
        ("qwen3_moe", {"targets": r"mlp\.experts\.down_proj"}),
    ],
)
def test_separate_usual_and_partial_adapters_go_out(tmp_path, family, options):
    import transformers

    saved_by_transformers(tmp_path / "base", family)
    model = load_model(tmp_path / "base")
    save_adapter(model := with_adapters(model, 2, **options), tmp_path / "ours")
    got = our_logits(model)
    assert_near(their_logits(in_peft(theirs_from(tmp_path / "base"), tmp_path / "ours")), got, 1e-4)
    alone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", **EAGER)
    assert_near(their_logits(alone), got, 1e-4)
    assert_near(our_logits(load_model(tmp_path / "ours")), got, 1e-4)


@pytest.mark.parametrize("family", ["qwen3_5_text", "minimax_m3_vl_text"])
def test_a_model_with_a_vision_tower(tmp_path, family):
    import transformers

    base = tmp_path / "base"
    saved_by_transformers(base, family, nested=True)
    model = load_model(base)
    save_adapter(model := with_adapters(model, 2), tmp_path / "ours")
    got = our_logits(model)
    assert_near(their_logits(in_peft(theirs_from(base), tmp_path / "ours")), got, 1e-4)
    if family == "qwen3_5_text":
        text_only = transformers.AutoModelForCausalLM.from_pretrained(base)
        assert_near(their_logits(in_peft(text_only, tmp_path / "ours")), got, 1e-4)
        alone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
        assert_near(their_logits(alone), got, 1e-4)

        adapted = saved_by_peft(base, tmp_path / "theirs", target_modules="all-linear")
        save_model(load_model(tmp_path / "theirs"), tmp_path / "merged")
        merged = theirs_from(tmp_path / "merged").state_dict()
        for name, want in adapted.merge_and_unload().state_dict().items():
            np.testing.assert_allclose(merged[name], want, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"1.mlp.up_proj": 5}, "alpha_pattern": {"o_proj": 9}},
        {"use_dora": True, "layers_to_transform": [0, 2]},
        {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    ],
)
def test_pefts_options_come_in(tmp_path, options):
    saved_by_transformers(tmp_path / "base", "llama")  # Its head is tied.
    options = {"target_modules": ["q_proj", "o_proj", "up_proj"]} | options
    want = their_logits(saved_by_peft(tmp_path / "base", tmp_path / "adapter", **options))
    assert_near(our_logits(model := load_model(tmp_path / "adapter")), want, 1e-4)
    save_model(model, tmp_path / "merged")
    assert_near(their_logits(theirs_from(tmp_path / "merged")), want, 1e-4)


def test_an_adapter_beside_the_weights_and_another_on_top(tmp_path):
    import transformers

    base, both = tmp_path / "base", tmp_path / "both"
    saved_by_transformers(base, "qwen3")
    saved_by_peft(base, tmp_path / "first", target_modules=["q_proj", "down_proj"])
    shutil.copytree(base, both)
    shutil.copytree(tmp_path / "first", both, dirs_exist_ok=True)
    want = their_logits(transformers.AutoModelForCausalLM.from_pretrained(both))
    assert_near(our_logits(model := load_model(both)), want, 1e-4)
    stacked = model.stacks[0].blocks[0].self_attn.q_proj.kernel
    np.testing.assert_array_equal(load_layer(both, 1).q_proj.kernel[...], stacked[1])

    for source in both, tmp_path / "first":
        model, second = load_model(source), tmp_path / f"on_{source.name}"
        save_adapter(model := with_adapters(model, 2, alpha=7), second)
        got = our_logits(model)
        assert_near(their_logits(in_peft(theirs_from(base), second)), got, 1e-4)
        assert_near(our_logits(load_model(second)), got, 1e-4)


def test_a_fused_tensors_adapter_has_pefts_parameters(tmp_path):
    saved_by_transformers(tmp_path / "base", "qwen3_next")
    targets = ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "k_proj", "v_proj", "o_proj"]
    adapted = saved_by_peft(tmp_path / "base", tmp_path / "adapter", target_modules=targets)
    model = load_model(tmp_path / "base")
    model = with_adapters(model, 3, targets=r"self_attn\.\w+")
    count = sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))
    assert count == adapted.get_nb_trainable_parameters()[0]
