"""An export holds what it needs and no more, and appears whole or not at all."""

import json
import os
import resource
import shutil
import signal
import threading

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxdsa._src.checkpoints import fingerprint as fingerprints
from jaxdsa._src.checkpoints import model_saving
from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.checkpoints.old_sources import as_old_runs_read
from jaxdsa._src.checkpoints.source import read_config
from jaxdsa.nnx import IndexerConfig, load_layer, load_model, save_adapter, save_layer, save_model
from tests.checkpoints.support import stored_model, tensors_in, with_adapters
from tests.models.configs import tiny_model
from tests.support import assert_close

NORM = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def source(tmp_path):
    return stored_model(tmp_path, "llama", eos_token_id=2, max_position_embeddings=16)[1]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def read(file):
    return json.loads(file.read_text())


def names_in(folder):
    return {str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file()}


def test_named_templates_and_code_come_along_and_stray_tensors_do_not(source, tmp_path):
    code = {"auto_map": {"AutoConfig": "settings.Config", "AutoModel": "other/repo--far.Model"}}
    needed = {
        "config.json": read(source / "config.json") | code,
        "preprocessor_config.json": {"auto_map": {"AutoProcessor": "images.Processor"}},
        "additional_chat_templates/tool_use.jinja": "tools",
        "chat_template.jinja": "plain",
        "settings.py": "from .shared import x\n",
        "shared.py": "from . import settings\n",
        "images.py": "",
    }
    write(source, needed | {"unused.py": ""})
    save_file({"stray": np.ones(3), NORM: np.ones(24)}, source / "backup.safetensors")
    before = os.umask(0o027)
    try:
        save_model(load_model(source), new := tmp_path / "new")
    finally:
        os.umask(before)
    weights = {"model-00001-of-00001.safetensors", "model.safetensors.index.json"}
    assert names_in(new) == needed.keys() | weights
    assert tensors_in(new).keys() == load_file(source / "model.safetensors").keys()
    assert {(new / name).stat().st_mode & 0o777 for name in names_in(new)} == {0o640}


@pytest.mark.parametrize("save", [save_model, save_adapter])
def test_the_trained_templates_and_stop_tokens_are_shipped(source, tmp_path, save):
    model = with_adapters(load_model(source), 2)
    templates = {"default": "trained\r\né", "rag": "documents"}
    model.source = model.source.as_trained(
        row_length=40, chat_templates=templates, stop_tokens=[5, 2]
    )
    edited = {"chat_template.jinja": "edited", "additional_chat_templates/old.jinja": "edited"}
    tokenizer = {"chat_template": "edited", "model_max_length": 16}
    write(source, edited | {"tokenizer_config.json": tokenizer})
    save(model, new := tmp_path / "new")
    assert (new / "chat_template.jinja").read_bytes().decode() == templates["default"]
    assert names_in(new / "additional_chat_templates") == {"rag.jinja"}
    assert read(new / "tokenizer_config.json") == {"model_max_length": 40}
    assert read(new / "generation_config.json") == {"eos_token_id": [2, 5]}
    if save is save_model:
        assert read(new / "config.json")["max_position_embeddings"] == 40


def test_added_indexers_stay_out_of_the_index(source, tmp_path):
    config = IndexerConfig(topk=4, num_heads=2, head_dim=4)
    save_model(tiny_model(tmp_path, "llama", indexer=config), first := tmp_path / "first")
    save_model(model := load_model(first), second := tmp_path / "second")
    for folder in first, second:
        index = read(folder / "model.safetensors.index.json")["weight_map"]
        indexed = {name for file in set(index.values()) for name in load_file(folder / file)}
        assert index.keys() == indexed == tensors_in(source).keys()
    assert_close(jax.tree.leaves(load_model(second)), jax.tree.leaves(model), 0)

    # Earlier exports hold them among the other tensors.
    shutil.copy(first / "config.json", source)
    save_file(tensors_in(first), source / "model.safetensors")
    assert_close(jax.tree.leaves(load_model(source)), jax.tree.leaves(model), 0)


def test_of_two_saves_to_one_folder_one_succeeds(source, tmp_path, monkeypatch):
    model, errors, finish = load_model(source), [], model_saving.write_companions

    def rival():
        with pytest.raises(ValueError, match=r"Another save to .* is under way") as caught:
            save_model(model, tmp_path / "new")
        errors.append(caught)

    def meet_the_rival(*arguments):
        (thread := threading.Thread(target=rival)).start()
        thread.join()
        finish(*arguments)

    monkeypatch.setattr(model_saving, "write_companions", meet_the_rival)
    save_model(model, tmp_path / "new")
    assert errors and not list(tmp_path.glob("new/.*"))
    assert_close(jax.tree.leaves(load_model(tmp_path / "new")), jax.tree.leaves(model), 0)


@pytest.mark.parametrize("save", [save_model, save_adapter])
def test_a_full_disk_names_the_folder_and_leaves_nothing(source, tmp_path, save):
    model = with_adapters(load_model(source), 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    save(model, tmp_path / "fits")  # So that nothing is compiled and cached under the limit.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Nothing was saved to .*new: .*too large"):
            save(model, tmp_path / "new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_an_adapter_is_refused_if_anything_else_changed(source, tmp_path):
    changed = with_adapters(load_model(source), 2)
    changed.norm.scale.set_value(np.ones(24, np.float32))
    pooling = load_model(stored_model(tmp_path / "glm", "glm5_next_text")[1])
    for model, message in [
        (load_model(source), "has no adapters"),
        (changed, r"model\.norm\.weight differs from the source's"),
        (with_adapters(load_model(source, rope_theta=9.0), 2), "rotation"),
        (with_adapters(tiny_model(tmp_path, "llama"), 2), "fresh weights"),
        (with_adapters(pooling, 2, targets=".*indexer.*"), "PEFT cannot adapt both"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_adapter(model, tmp_path / "new")
        assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "adapter_config.json: peft_type"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"lora_alpha": "8"}, {}, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, {}, "alpha_pattern"),
        ({"layer_replication": [[0, 2]]}, {}, "layer_replication"),
        ({"base_model_name_or_path": None}, {}, "base_model_name_or_path must name"),
        ({"base_model_name_or_path": "/gone"}, {}, "does not open: /gone is not a folder"),
        ({}, {"layers.7.mlp.up_proj.lora_A.weight": (2, 24)}, "layers.7.* matches no weight"),
        ({}, {"layers.0.mlp.up_proj.lora_B.weight": (9, 2)}, r"implies \(10, 2\)"),
    ],
)
def test_an_adapter_that_we_would_not_reproduce(source, tmp_path, changes, tensors, message):
    save_adapter(with_adapters(load_model(source), 2), folder := tmp_path / "adapter")
    write(folder, {"adapter_config.json": read(folder / "adapter_config.json") | changes})
    more = {f"base_model.model.model.{x}": np.ones(shape) for x, shape in tensors.items()}
    save_file(tensors_in(folder) | more, folder / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_model(folder)


def test_an_adapter_beside_the_weights(source, tmp_path):
    plain, layer = load_model(source), load_layer(source)
    save_adapter(model := with_adapters(plain, 2), tmp_path / "adapter")
    save_model(model, tmp_path / "merged")
    shutil.copytree(tmp_path / "adapter", source, dirs_exist_ok=True)
    want = jax.tree.leaves(load_model(tmp_path / "merged"))
    assert_close(jax.tree.leaves(load_model(source)), want, 1e-6)
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        save_layer(layer, source)
    old = as_old_runs_read(Checkpoint.in_folder(source))
    assert read_config(old, None, None, False, has_weights=True)[0].checkpoint.adapter is None


@pytest.mark.parametrize("budget", [pytest.param(2**31, marks=pytest.mark.slow), 2**17])
def test_the_fingerprint_notices_every_tensor(tmp_path, monkeypatch, budget):
    def fingerprint(folder):
        return fingerprints.fingerprint(Checkpoint.in_folder(folder))

    monkeypatch.setattr(fingerprints, "_BUDGET", budget)
    _, source = stored_model(tmp_path, "llama", changes={"vocab_size": 5000})
    tensors, first = tensors_in(source), fingerprint(source)
    save_model(model := load_model(source), tmp_path / "resharded")
    shutil.copy(source / "config.json", tmp_path / "resharded")
    assert fingerprint(tmp_path / "resharded") == first

    save_adapter(with_adapters(model, 2), tmp_path / "adapter")
    seen = {first, fingerprint(tmp_path / "adapter")}
    for name, x in tensors.items():
        (changed := x.copy()).flat[-1] += 1
        save_file(tensors | {name: changed}, source / "model.safetensors")
        seen |= {fingerprint(source), fingerprint(tmp_path / "adapter")}
    assert len(seen) == 2 * (1 + len(tensors))
