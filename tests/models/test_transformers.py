"""Whole models against transformers: logits, every gradient, and the way back."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdsa
from jaxdsa import ContextParallel
from jaxdsa.nnx import IndexerConfig, Yarn, generate, load_model, new_model, save_model
from tests.models.configs import (
    DOCUMENTS,
    EACH_FAMILY,
    FAMILIES,
    IDS,
    TOKENS,
    fields_of,
    results_and_gradients,
    tiny_model,
    write_config,
)
from tests.support import cpu_mesh

pytestmark = pytest.mark.transformers
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
_VISION = {"depth": 1, "num_hidden_layers": 1, "num_heads": 2, "num_attention_heads": 2}
_VISION |= dict.fromkeys(["hidden_size", "intermediate_size", "projection_intermediate_size"], 24)
_VISION |= {"out_hidden_size": 24, "patch_size": 2}


def their_kind(config):
    import transformers

    is_nested = hasattr(config, "vision_config")
    return (
        transformers.AutoModelForImageTextToText if is_nested else transformers.AutoModelForCausalLM
    )


def theirs_from(folder):
    import transformers

    kind = their_kind(transformers.AutoConfig.from_pretrained(folder))
    model, report = kind.from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval()


def saved_by_transformers(folder, family, nested=False):
    import transformers

    from tests.checkpoints.tiny_models import randomised

    config = transformers.AutoConfig.for_model(**fields_of(family))
    # It has no class for the text alone of these two.
    if nested or family in ("glm5_next_text", "mistral_large4_text"):
        parts = {
            "text_config": config.to_dict(),
            "vision_config": _VISION,
            "projector_hidden_size": 8,
        }
        config = transformers.AutoConfig.for_model(family.removesuffix("_text"), **parts)
    model = randomised(their_kind(config).from_config(config, **EAGER))
    model.save_pretrained(folder, max_shard_size="20KB")
    return model


def their_logits(model, backward=False):
    """Of each document alone, end to end."""
    import torch

    parts = []
    for tokens in map(torch.tensor, DOCUMENTS):
        logits = model(input_ids=tokens[None], use_cache=False).logits[0]
        if backward:
            torch.nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="sum").backward()
        parts.append(logits.detach().numpy())
    return np.concatenate(parts)


def their_continuation(model, prompt, count):
    import torch

    written = model.generate(torch.tensor(prompt)[None], max_new_tokens=count, do_sample=False)
    return written[0, len(prompt) :].tolist()


@jax.jit
def our_logits(model):
    return model(TOKENS, segment_ids=IDS)[0][IDS != 0]


def assert_near(got, want, tolerance, name=""):
    assert np.linalg.norm(np.subtract(got, want)) <= tolerance * np.linalg.norm(want), name


def their_gradients(theirs, folder):
    """Saved as weights, they come back in the shape of ours. This overwrites the model."""
    import torch

    with torch.no_grad():
        for x in *theirs.parameters(), *(x for n, x in theirs.named_buffers() if "bias" in n):
            x.copy_(0 * x if x.grad is None else x.grad)
    theirs.save_pretrained(folder)
    return load_model(folder)


def assert_same_gradients(gradients, wanted):
    pairs = zip(jax.tree.leaves_with_path(gradients), jax.tree.leaves(wanted), strict=True)
    for (name, got), exact in pairs:
        stacked = np.shape(got)[: "stacks" in str(name)]
        for layer in np.ndindex(stacked):
            assert_near(np.asarray(got)[layer], np.asarray(exact)[layer], 1e-3, str(name))


def on_two_ranks(folder):
    """Logits and gradients, with the tokens, weights and any experts split between the ranks."""
    has_target = np.pad((IDS[:, 1:] == IDS[:, :-1]) & (IDS[:, 1:] != 0), ((0, 0), (0, 1)))

    def loss(model, tokens, ids, targets, has_target):
        logits, _ = model(tokens, segment_ids=ids)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return (losses * has_target).sum(), logits

    with jax.set_mesh(cpu_mesh(cp=2)):
        model = load_model(folder, cp=ContextParallel("cp", expert_axis="cp"), fsdp_axis="cp")
        arrays = jaxdsa.to_layout((TOKENS, IDS, np.roll(TOKENS, -1, 1), has_target), 2)
        gradients, logits = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(model, *arrays))
    return jaxdsa.from_layout(logits, 2)[IDS != 0], gradients


@pytest.mark.parametrize("family", FAMILIES)
def test_load_differentiate_step_and_save(tmp_path, family):
    theirs = saved_by_transformers(tmp_path / "old", family)
    model = load_model(tmp_path / "old")
    assert_near(our_logits(model), want := their_logits(theirs, backward=True), 1e-4)

    for prompt, ours in zip(DOCUMENTS, generate(model, DOCUMENTS, max_new_tokens=9), strict=True):
        assert ours.tokens.tolist() == their_continuation(theirs, prompt, 9)

    *_, gradients = jax.jit(results_and_gradients, static_argnums=3)(model, TOKENS, IDS, False)
    assert_same_gradients(gradients, their_gradients(theirs, tmp_path / "gradients"))

    model = jax.tree.map(lambda x, d: np.asarray(x) - 0.01 * np.sign(d), model, gradients)
    save_model(model, tmp_path / "new")
    assert np.linalg.norm(our_logits(model) - want) > 0.02 * np.linalg.norm(want)
    assert_near(their_logits(theirs_from(tmp_path / "new")), our_logits(model), 1e-4)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_two_ranks_give_their_logits_and_gradients(tmp_path, family):
    theirs = saved_by_transformers(tmp_path / "old", family)
    logits, gradients = on_two_ranks(tmp_path / "old")
    assert_near(logits, their_logits(theirs, backward=True), 1e-4)
    assert_same_gradients(gradients, their_gradients(theirs, tmp_path / "gradients"))


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen4_text", "minimax_m3_vl_text"])
def test_a_vision_tower_is_carried_over(tmp_path, family):
    theirs = saved_by_transformers(tmp_path / "old", family, nested=True)
    save_model(model := load_model(tmp_path / "old"), tmp_path / "new")
    again = theirs_from(tmp_path / "new")
    assert_near(their_logits(again), our_logits(model), 1e-4)
    for name, tensor in theirs.state_dict().items():
        np.testing.assert_array_equal(again.state_dict()[name], tensor, name)


@pytest.mark.parametrize("family", ["qwen4_text", "hy_v4", "minimax_m3_vl_text", "deepseek_v4"])
def test_a_fresh_model_with_a_longer_context(tmp_path, family):
    source = write_config(tmp_path / "old", family)
    longer = {"rope_theta": 70.0, "yarn": Yarn(factor=4, original_length=8)}
    model = new_model(source, rngs=nnx.Rngs(0), **longer)
    save_model(model, tmp_path / "new")
    assert_near(their_logits(theirs_from(tmp_path / "new")), our_logits(model), 1e-4)
    plain = nnx.eval_shape(lambda: new_model(source, rngs=nnx.Rngs(0))).config
    assert load_model(tmp_path / "new").config == model.config != plain


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "glm_moe_dsa"])
def test_rope_scaling_beside_rope_parameters_and_then_changed(tmp_path, family):
    saved_by_transformers(tmp_path / "old", family)
    file = tmp_path / "old/config.json"
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    added = {"rope_theta": 500.0, "rope_scaling": scaling | {"mscale": 1.0, "mscale_all_dim": 1.0}}
    file.write_text(json.dumps(json.loads(file.read_text()) | added))
    want = their_logits(theirs_from(tmp_path / "old"))
    assert_near(our_logits(load_model(tmp_path / "old")), want, 1e-4)
    yarn = Yarn(factor=9, original_length=8, mscale_all_dim=family == "deepseek_v3")
    save_model(model := load_model(tmp_path / "old", rope_theta=70.0, yarn=yarn), tmp_path / "new")
    assert_near(their_logits(theirs_from(tmp_path / "new")), our_logits(model), 1e-4)


def test_a_model_with_added_indexers_opens_as_the_dense_one(tmp_path):
    want = their_logits(saved_by_transformers(tmp_path / "old", "qwen3"))
    save_model(load_model(tmp_path / "old", indexer=IndexerConfig(topk=4)), tmp_path / "new")
    assert_near(their_logits(theirs_from(tmp_path / "new")), want, 0)


def test_a_published_model(tmp_path):
    import torch
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M"
    model = load_model(name)
    save_model(model, tmp_path)
    texts = "The ring passes keys from one device to the next.", "def add(a, b):\n    return a + b"
    documents = transformers.AutoTokenizer.from_pretrained(tmp_path)(list(texts)).input_ids
    ids = np.repeat([1, 2], [*map(len, documents)])[None]
    got = jax.jit(lambda model, x: model.log_probs(x, segment_ids=ids)[0])(
        model, np.concatenate(documents)[None]
    )
    for source in name, tmp_path:
        theirs, want = (
            transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32"),
            [],
        )
        for tokens in map(torch.tensor, documents):
            log_probs = theirs(tokens[None]).logits[0, :-1].log_softmax(-1)
            want += [*log_probs.gather(1, tokens[1:, None])[:, 0].tolist(), 0]
        np.testing.assert_allclose(got[0], want, rtol=0, atol=1e-3)
    for prompt, ours in zip(documents, generate(model, documents, max_new_tokens=16), strict=True):
        assert ours.tokens.tolist() == their_continuation(theirs, prompt, 16)


def test_the_block_that_predicts_a_further_token(tmp_path):
    import torch
    from transformers.modeling_layers import MtpModel

    # transformers looks for this block only under the published model's number.
    changes = {"num_hidden_layers": 61, "first_k_dense_replace": 60, "num_nextn_predict_layers": 1}
    save_model(tiny_model(tmp_path, "deepseek_v3", changes, mtp=True), tmp_path / "saved")
    tokens, theirs = torch.tensor(DOCUMENTS[0])[None], theirs_from(tmp_path / "saved")
    states = theirs.model(tokens, use_cache=False).last_hidden_state[:, :-2]
    further = MtpModel.from_pretrained(theirs)
    states = further.forward_layer(
        0, states, torch.arange(15)[None], None, input_ids=tokens[:, 1:-1]
    )
    want = theirs.lm_head(states)[0].log_softmax(-1).gather(1, tokens[0, 2:, None])[:, 0]
    got = jax.jit(lambda model: model.log_probs(TOKENS, segment_ids=IDS)[1].mtp_log_probs)
    assert_near(
        got(load_model(tmp_path / "saved", mtp=True))[0, 0, :17], [*want.tolist(), 0, 0], 1e-4
    )
