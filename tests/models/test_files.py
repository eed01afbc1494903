import functools
import json
import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxdsa._src.checkpoints.saving import shards as sharding
from jaxdsa._src.checkpoints.tensors.entries import Entry
from jaxdsa.nnx import load_model, save_model
from tests.checkpoints.support import stored_model
from tests.models.configs import IDS, TOKENS, fields_of, tiny_model
from tests.support import assert_close, exhaustive
from tests.training.support import finish, free_port


@pytest.fixture
def stored(tmp_path):
    return functools.partial(stored_model, tmp_path)


def assert_same_weights(one, other):
    assert_close(jax.tree.leaves(one), jax.tree.leaves(other), 0)


def test_shards_tokenizer_files_and_tensors_that_are_not_ours(stored, tmp_path, monkeypatch):
    extra = {"mtp.fc.weight": np.ones((2, 3), np.float32), "visual.ids": np.arange(3)}
    derived = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(3, np.float32)}
    model, folder = stored("llama", lambda tensors: tensors | extra | derived)
    (folder / "tokenizer.json").write_bytes(b"\xef\xbb\xbf{}\r\n")
    code = {"auto_map": {"AutoTokenizer": ["own.Tokenizer", "../other.Fast"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(code))
    for file in folder / "own.py", folder / "unused.py", tmp_path / "other.py":
        file.touch()
    monkeypatch.setattr(sharding, "_SHARD_BYTES", 9000)
    save_model(load_model(folder), tmp_path / "new")
    shards = [load_file(x) for x in (tmp_path / "new").glob("*.safetensors")]
    tensors = {name: x for shard in shards for name, x in shard.items()}
    assert len(shards) > 3 and "lm_head.weight" not in tensors
    assert_close({name: tensors[name] for name in extra}, extra, 0)
    assert (tmp_path / "new/tokenizer.json").read_bytes() == b"\xef\xbb\xbf{}\r\n"
    assert [file.name for file in tmp_path.glob("new/*.py")] == ["own.py"]
    assert_same_weights(load_model(tmp_path / "new"), model)


_IN_TWO_PROCESSES = """
import sys, jax
source, target, port, rank = sys.argv[1:]
jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(rank), cluster_detection_method="deactivate")
from jaxdsa.nnx import load_model, save_model
with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("fsdp",))):
    model = load_model(source, fsdp_axis="fsdp")
    assert not model.embed_tokens.embedding[...].is_fully_addressable
    save_model(model, target)
    model.norm.scale[...] *= float("nan")  # Only the first process sees it, and both must raise.
    try:
        save_model(model, target + "-failed")
    except (ValueError, OSError) as error:
        assert ("holds NaN" if rank == "0" else "first process") in str(error)
    else:
        sys.exit("It was saved.")
"""


@pytest.mark.slow
def test_two_processes_load_and_save_their_shards(stored, tmp_path):
    model, folder = stored("llama")
    command = sys.executable, "-c", _IN_TWO_PROCESSES, folder, tmp_path / "new", free_port()
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    finish(*(subprocess.Popen([*command, rank], env=on_cpu) for rank in "01"))
    assert_same_weights(load_model(tmp_path / "new"), model)


def test_threads_load_with_the_callers_device_and_precision(stored):
    model, folder = stored("llama")
    device = jax.devices("cpu")[1]
    with jax.default_device(device), jax.enable_x64():
        loaded = load_model(folder, param_dtype=np.float64)
    assert {(x.dtype.name, x.device) for x in jax.tree.leaves(loaded)} == {("float64", device)}
    assert_same_weights(jax.tree.map(np.float32, jax.device_get(loaded)), model)


def test_a_failure_in_a_reading_thread_reaches_the_caller(stored, monkeypatch):
    _, folder = stored("llama")
    monkeypatch.setattr(Entry, "read", mock.Mock(side_effect=OSError("The disk is gone.")))
    with pytest.raises(OSError, match="The disk is gone"):
        load_model(folder)


def test_experts_stored_as_two_tensors(stored, tmp_path):
    def fuse(tensors):
        def of(kind):
            return np.stack([tensors.pop(f"{owner}{n}.{kind}_proj.weight") for n in range(4)])

        owner = "model.layers.1.mlp.experts."
        both, down = np.concatenate([of("gate"), of("up")], axis=1), of("down")
        return tensors | {f"{owner}gate_up_proj": both, f"{owner}down_proj": down}

    model, folder = stored("qwen3_moe", fuse)
    save_model(load_model(folder), tmp_path / "new")
    assert_same_weights(load_model(tmp_path / "new"), model)


def test_fp4_and_fp8_are_read_and_saved_as_bfloat16(stored, tmp_path):
    codes = np.random.default_rng(0).integers(0, 16, (24, 64), np.uint8)
    scales = np.exp2(np.arange(48.0).reshape(24, 2) % 5 - 3)
    sizes = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    want = np.where(codes < 8, 1, -1) * sizes[codes % 8] * scales.repeat(32, axis=1)

    def quantise(tensors):
        del tensors["model.layers.0.ffn.experts.3.w2.weight"]
        return tensors | {
            "layers.0.ffn.experts.3.w2.weight": (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int8),
            "layers.0.ffn.experts.3.w2.scale": scales.astype(jnp.float8_e8m0fnu),
            "mtp.0.e_proj.weight": np.full((3, 3), 1.5, jnp.float8_e4m3fn),
            "mtp.0.e_proj.scale": np.full((1, 1), 4, jnp.float8_e8m0fnu),
        }

    more = {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}
    _, folder = stored("deepseek_v4", quantise, {"moe_intermediate_size": 64}, **more)
    model = load_model(folder)
    np.testing.assert_array_equal(
        model.stacks[0].blocks[0].mlp.experts.down_proj.kernel[0, 3], want.T
    )
    save_model(model, tmp_path / "new")
    saved = load_file(next((tmp_path / "new").glob("*.safetensors")))
    assert saved["layers.0.ffn.experts.3.w2.weight"].dtype == jnp.bfloat16
    assert (saved["mtp.0.e_proj.weight"] == 6).all() and "mtp.0.e_proj.scale" not in saved
    assert not more.keys() & json.loads((tmp_path / "new/config.json").read_text()).keys()
    assert_same_weights(again := load_model(tmp_path / "new"), model)
    assert again.route_tables == model.route_tables


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"model.layers.1.mlp.up_proj.bias": 10}, r"up_proj\.bias, which the model lacks"),
        ({"model.layers.1.self_attn.sinks": 4}, "sinks, which the model lacks"),
        ({"model.layers.1.mlp.up_proj.scale": 1}, r"up_proj\.weight is stored as|scale, which"),
        ({"model.layers.0.layer_scale": 24}, "layer_scale, which the model lacks"),
        ({"lm_head.bias": 37}, r"lm_head\.bias, which the model lacks"),
        ({"lm_head.weight": (37, 24)}, "differs from the embedding"),
        ({"model.norm.weight": 23}, r"has shape \(23,\); config.json implies \(24,\)"),
    ],
)
def test_a_tensor_that_would_change_the_result_is_refused(stored, extra, message):
    extra = {name: np.ones(shape, np.float32) for name, shape in extra.items()}
    with pytest.raises(ValueError, match=message):
        load_model(stored("llama", lambda tensors: tensors | extra)[1])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic"}}, "rope_type"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"n_group": 3}, "n_group = 3"),
        ("glm_moe_dsa", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("kimi_linear", {"moe_router_activation_func": "softmax"}, "scoring_func"),
        ("deepseek_v4", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_a_field_that_would_change_the_result_is_refused(tmp_path, family, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(fields_of(family, **changes)))
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        load_model(tmp_path)


def test_a_failed_save_leaves_nothing(tmp_path):
    model = tiny_model(tmp_path, "llama")
    model.stacks[0].blocks[0].mlp.up_proj.kernel.get_value()[2, 0, 0] = np.nan
    with pytest.raises(ValueError, match=r"up_proj\.kernel holds NaN"):
        save_model(model, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    with pytest.raises(ValueError, match="is not empty"):
        save_model(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "field", "names"),
    [
        ("qwen3_5_moe_text", "mtp_num_hidden_layers", ["fc.weight", "layers.0.mlp.gate.weight"]),
        exhaustive(
            "deepseek_v4", "num_nextn_predict_layers", ["0.hc_head_fn", "0.ffn.experts.1.w2.weight"]
        ),
    ],
)
@pytest.mark.slow
def test_a_block_for_a_further_token_is_stored_and_learns(tmp_path, family, field, names):
    save_model(model := tiny_model(tmp_path, family, {field: 1}, mtp=True), tmp_path / "saved")
    tensors = load_file(next((tmp_path / "saved").glob("*.safetensors")))
    assert {f"mtp.{name}" for name in names} <= tensors.keys()
    assert_same_weights(load_model(tmp_path / "saved", mtp=True), model)

    def objective(model):
        found = model.log_probs(TOKENS, segment_ids=IDS)[1].mtp_log_probs
        return found.sum(), found

    gradients, found = jax.jit(jax.grad(objective, has_aux=True))(model)
    counted = np.pad((IDS[:, 2:] == IDS[:, :-2]) & (IDS[:, 2:] != 0), ((0, 0), (0, 2)))
    np.testing.assert_array_equal(found[0] < 0, counted)
    assert all(x.any() for x in jax.tree.leaves(gradients.mtp))


def test_a_model_keeps_its_own_source_through_jit(tmp_path):
    unchanged = jax.jit(lambda model: model)
    for name in "first", "second":
        model = tiny_model(tmp_path / name, "llama")
        (tmp_path / name / "llama/LICENSE").write_text(name)
        save_model(unchanged(model), tmp_path / name / "saved")
        assert (tmp_path / name / "saved/LICENSE").read_text() == name
