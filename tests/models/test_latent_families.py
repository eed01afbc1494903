"""Mistral Large 4, A.X-K2 and Ling 3: their published files, and what their layers share."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jaxdsa
from jaxdsa import ContextParallel
from jaxdsa._src.models.arrays import arrays_of
from jaxdsa._src.models.families import family_and_fields
from jaxdsa.nnx import Yarn, load_layer, load_model, new_model, save_adapter, save_model
from tests.checkpoints.support import tensors_in, with_adapters
from tests.models.configs import (
    DOCUMENTS,
    FAMILIES,
    fields_of,
    results_and_gradients,
    tiny_model,
    write_config,
)
from tests.models.test_transformers import (
    assert_near,
    our_logits,
    saved_by_transformers,
    their_kind,
    their_logits,
    theirs_from,
)
from tests.support import assert_close, cpu_mesh, exhaustive

MISTRAL, LING = "mistral_large4_text", "bailing_hybrid"
INDEX = "consolidated.safetensors.index.json"
run = jax.jit(results_and_gradients)


def config_of(fields):
    family, fields = family_and_fields(fields)
    return family.model_config(fields, mtp=False)


def test_mistrals_published_layers_share_keys_within_few_scans():
    sources = [35 if n >= 39 and n % 4 == 3 else n for n in range(72)]
    config = config_of(
        {"model_type": "mistral_large4", "text_config": {"kv_source_layers": sources}}
    )
    sharing = [block.latent_sharing for block in config.blocks]
    assert sharing[35] == "lends" and set(sharing[39::4]) == {"borrows"}
    assert sharing.count(None) == 62 and config.logit_cap == 30
    assert config.learned_rotary.stretch == Yarn(factor=2048, original_length=512)
    assert sum(len(run.period) for run in config.runs) <= 9


def test_lings_published_limits():
    limits = {"expert_swiglu_limit_list": [0] * 35 + [4] * 7}
    limits["share_expert_swiglu_limit_list"] = [0] * 34 + [5] * 6 + [7] * 2
    blocks = config_of({"model_type": LING, "rope_scaling": None} | limits).blocks
    found = [(x.mlp.expert.swiglu_limit, x.mlp.shared_swiglu_limit) for x in blocks[33:]]
    assert found == [(None, None), (None, 5), *[(4, 5)] * 5, (4, 7), (4, 7)]
    assert blocks[0].attention.head_dim == 128 and blocks[5].attention.rope_theta == 6e6


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (MISTRAL, {"kv_source_layers": [0, 1, 2, 2]}, "either all must rotate"),
        (MISTRAL, {"kv_source_layers": [0, 1, 0, 1]}, "nearest earlier layer"),
        (MISTRAL, {"kv_source_layers": [0, 2, 2, 3]}, "An entry of kv_source_layers"),
        (MISTRAL, {"rope_parameters": None}, "rope_parameters"),
        (MISTRAL, {"attention_bias": True}, "attention_bias"),
        ("axk2", {"n_group": None}, "n_group and topk_group"),
        ("axk2", {"q_lora_rank": None}, "q_lora_rank"),
        (LING, {"no_kda_lora": False}, "no_kda_lora"),
        (LING, {"use_mla_nope": True}, "use_mla_nope"),
        (LING, {"gated_attention_proj_granularity_type": "element_wise"}, "granularity"),
        (LING, {"expert_swiglu_limit_list": [0, -1]}, "expert_swiglu_limit_list"),
    ],
)
def test_what_we_would_not_reproduce_is_refused(family, changes, message):
    with pytest.raises(ValueError, match=message):
        config_of(fields_of(family, **changes))


@pytest.fixture(scope="module")
def consolidated(tmp_path_factory):
    """A model, and a folder laid out as Mistral's, with FP8 and a part that we do not run."""
    tmp_path = tmp_path_factory.mktemp("mistral")
    save_model(model := tiny_model(tmp_path, MISTRAL), tmp_path / "plain")
    changes = {"self_attn": "attention", "q_proj": "wq", "softmax_scaling.scale": "ssmax_scaling.s"}
    changes |= {"embed_tokens": "tok_embeddings", "rotary_emb": "lerope", "lm_head": "output"}
    tensors = {"mtp_dspark.head.weight": np.ones((2, 3), np.float32)}
    for name, x in tensors_in(tmp_path / "plain").items():
        for old, new in changes.items():
            name = name.removeprefix("model.").replace(old, new)
        tensors[name] = x
    query = "layers.0.attention.wq"
    tensors[f"{query}.weight"] = (8 * tensors[f"{query}.weight"]).astype(jnp.float8_e4m3fn)
    tensors[f"{query}.qscale_weight"] = np.full((1, 1), 1 / 8, np.float32)
    rounded = tensors[f"{query}.weight"].astype(np.float32).T[None] / 8
    model.stacks[0].blocks[0].self_attn.q_proj.kernel.set_value(rounded)

    (folder := tmp_path / "published").mkdir()
    save_file(tensors, folder / "consolidated-00001.safetensors")
    save_file({"norm.weight": tensors["norm.weight"]}, folder / "model.safetensors")  # A stray.
    places = dict.fromkeys(tensors, "consolidated-00001.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    config = {"model_type": "mistral_large4", "text_config": fields_of(MISTRAL)}
    config |= {"transformers_weights": INDEX, "quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    return model, folder


def test_mistrals_published_folder_opens_and_is_saved(tmp_path, consolidated):
    model, folder = consolidated
    save_model(loaded := load_model(folder), tmp_path / "saved")
    assert "transformers_weights" not in (tmp_path / "saved/config.json").read_text()
    assert {"mtp_dspark.head.weight", "lerope.alpha"} < tensors_in(tmp_path / "saved").keys()
    for found in loaded, load_model(tmp_path / "saved"):
        assert_close(arrays_of(found), arrays_of(model), 0)

    save_adapter(adapted := with_adapters(loaded, 2, targets=r"mlp\..*"), tmp_path / "adapter")
    mlp, merged = (x.stacks[1].blocks[0].mlp for x in (adapted, load_model(tmp_path / "adapter")))
    for part in lambda x: x.gate, lambda x: x.experts.down_proj, lambda x: x.shared_experts.up_proj:
        factors = part(mlp).lora_a[...], part(mlp).lora_b[...]
        want = part(mlp).base_module.kernel[...] + np.matmul(*factors)
        assert_close(part(merged).kernel[...], want, 1e-6)


@pytest.mark.parametrize("name", ["../other.safetensors", "absent.safetensors", 3])
def test_a_bad_name_for_the_weights_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="transformers_weights"):
        load_model(write_config(tmp_path, "llama", transformers_weights=name))


def test_a_layer_alone_asks_for_what_its_model_would_give(consolidated):
    rotating, lender, _, borrower = (load_layer(consolidated[1], n) for n in range(4))
    x, angles = np.zeros((1, 5, 24), np.float32), np.zeros((1, 5, 2), np.float32)
    latents = jax.eval_shape(lender.latents, x)
    assert jax.eval_shape(lambda rows: borrower(x, latents=rows), latents)[0].shape == x.shape
    for call, message in [
        (lambda: rotating(x), "Pass angles"),
        (lambda: rotating(x, angles=angles[:, 1:]), "angles must have shape"),
        (lambda: rotating.latents(x, angles=angles), "Only a layer"),
        (lambda: borrower(x), "makes no latents"),
        (lambda: lender(x, angles=angles), "takes no angles"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


# Layers 0 to 3 fill one scan, and so do the four that borrow. Both fetch their weights ahead.
LONG = {"num_hidden_layers": 9, "first_k_dense_replace": 9, "no_rope_layers": [1] * 9}
LONG |= {"kv_source_layers": [0, 1, 2, 3] + [4] * 5, "indexer_types": ["full"] * 5 + ["shared"] * 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "explicit", "head_axis", "remat"),
    [
        exhaustive(MISTRAL, LONG, False, None, "mlp"),
        exhaustive(MISTRAL, LONG, True, "other", "all"),
        exhaustive("axk2", {}, True, "other", "elementwise"),
        exhaustive(LING, {}, False, "other", False),
    ],
)
def test_a_split_model_equals_one_device(tmp_path, family, changes, explicit, head_axis, remat):
    layout = "zigzag_per_document"
    tokens, ids, offsets = jaxdsa.pack_documents(DOCUMENTS, 32, num_shards=2, layout=layout)
    packing = {"layout": layout, "document_offsets": offsets}
    want, _, wanted = run(tiny_model(tmp_path, family, changes), tokens, ids)
    cp = ContextParallel("cp", layout=layout, head_axis=head_axis)
    with jax.set_mesh(cpu_mesh(explicit, cp=2, **({head_axis: 2} if head_axis else {}))):
        model = tiny_model(tmp_path, family, changes, cp=cp, fsdp_axis="cp")
        model.remat = remat
        model = jax.tree.map(jax.device_put, model, model.options.placement.specs(model))
        stored = jax.device_put(jaxdsa.to_layout((tokens, ids), 2, **packing), jax.P(None, "cp"))
        log_probs, _, gradients = run(model, *stored, document_offsets=offsets)
    got = jaxdsa.from_layout(np.asarray(log_probs), 2, **packing), jax.tree.leaves(gradients)
    assert_close(got, (want, jax.tree.leaves(wanted)), 1e-4)


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
_VARIANTS = {
    # Layers that rotate share keys, and YaRN scales the logits even of the layer that does not.
    MISTRAL: {"kv_source_layers": [0, 1, 0, 3], "no_rope_layers": [1, 0, 1, 1]}
    | {"rope_parameters": _YARN | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "axk2": {"n_group": None, "topk_group": None, "moe_layer_freq": 2, "first_k_dense_replace": 0},
    LING: {"q_lora_rank": 12, "kda_safe_gate": False, "partial_rotary_factor": 0.5},
}


@pytest.mark.transformers
@pytest.mark.parametrize("family", [MISTRAL, exhaustive("axk2"), LING])
def test_other_settings_and_then_a_longer_context(tmp_path, monkeypatch, family):
    monkeypatch.setitem(FAMILIES, family, FAMILIES[family] | _VARIANTS[family])
    want = their_logits(theirs := saved_by_transformers(tmp_path / "old", family))
    assert_near(our_logits(load_model(tmp_path / "old")), want, 1e-4)
    model = load_model(tmp_path / "old", rope_theta=70.0, yarn=Yarn(factor=9, original_length=8))
    save_model(model, tmp_path / "new")
    again = theirs_from(tmp_path / "new")
    assert_near(their_logits(again), got := our_logits(model), 1e-4)
    assert np.linalg.norm(got - want) > 1e-3 * np.linalg.norm(want)
    for name, tensor in theirs.state_dict().items():  # With any vision tower.
        np.testing.assert_array_equal(again.state_dict()[name], tensor, name)


@pytest.mark.transformers
@pytest.mark.parametrize("family", [MISTRAL, "axk2", LING])
def test_transformers_opens_a_fresh_model(tmp_path, family):
    import transformers

    theirs = saved_by_transformers(tmp_path / "old", family)
    shapes = nnx.eval_shape(lambda: new_model(tmp_path / "old", rngs=nnx.Rngs(0)))
    weights = jax.tree.leaves(load_model(tmp_path / "old"))
    save_model(jax.tree.unflatten(jax.tree.structure(shapes), weights), tmp_path / "new")
    kind = their_kind(transformers.AutoConfig.from_pretrained(tmp_path / "new"))
    again = kind.from_pretrained(tmp_path / "new").state_dict()
    for name, tensor in theirs.state_dict().items():
        if "vision" not in name and "projector" not in name:
            np.testing.assert_array_equal(again[name], tensor, name)
