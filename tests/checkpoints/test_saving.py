import json
import pathlib
import shutil
import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxdsa.nnx import load_layer, save_layer
from tests.checkpoints.support import as_layer, save
from tests.layers.support import adapted, by_name, small_delta, small_layer
from tests.support import DATA, assert_close


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def doubled(layer):
    return jax.tree.map(lambda x: 2 * np.asarray(x), layer)


@pytest.mark.parametrize("case", ["v32", "v4_csa", "gdn_layer_qwen3_next", "kda_layer_glm5_next"])
def test_only_the_layers_tensors_change(tmp_path, case):
    old, new = tmp_path / "old", tmp_path / "a" / "new"
    old.mkdir()
    before = contents(save(old, case, lambda tensors: tensors | as_layer(1)(tensors)))
    save_layer(doubled(load_layer(old)), new, source=old)
    assert contents(old) == before and contents(new).keys() == before.keys()
    for shard in old.glob("*.safetensors"):
        want = {name: x * (1 + (".0." in name)) for name, x in load_file(shard).items()}
        chex.assert_trees_all_equal(load_file(new / shard.name), want, strict=True)
    save_layer(load_layer(old), new)
    assert contents(new) == before


def test_a_refused_or_failed_save_changes_nothing(tmp_path, monkeypatch):
    before, layer = contents(save(tmp_path)), doubled(load_layer(tmp_path))
    for module, options, message in [
        (small_layer(), {}, "The layer has hidden_size = 20, but layer 0 of"),
        (small_delta("gdn"), {}, "has a GatedDeltaNetConfig"),
        ({}, {}, "module must be a layer"),
        (layer, {"source": DATA / "v32"}, "is not empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_layer(module, tmp_path, **options)
    with pytest.raises(ValueError, match="Pass source="):
        save_layer(layer, tmp_path / "new")

    def copy_until_full(source, target, copy=shutil.copyfile):
        copy(source, target)
        if "model-1" in source.name:
            raise OSError("No space left on device")

    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    with pytest.raises(OSError, match="No space"):
        save_layer(layer, tmp_path)
    assert contents(tmp_path) == before


def test_adapters_are_merged(tmp_path):
    layer, merged, _ = adapted(lambda: load_layer(DATA / "v4_csa"))
    save_layer(layer, tmp_path, source=DATA / "v4_csa")
    assert_close(by_name(load_layer(tmp_path)), by_name(merged), 1e-6)


@pytest.mark.parametrize(("value", "stored"), [(np.nan, "float32"), (1e5, "float16")])
def test_weights_that_are_not_finite_are_refused(tmp_path, value, stored):
    save(tmp_path, "v4_csa", lambda tensors: {x: y.astype(stored) for x, y in tensors.items()})
    layer = load_layer(tmp_path)
    layer.sinks[0] = -np.inf  # No sink.
    save_layer(layer, tmp_path)
    before, layer.kv_proj.kernel[0, 0] = contents(tmp_path), value
    with pytest.raises(ValueError, match=f"kv_proj.kernel holds NaN or is infinite in {stored}"):
        save_layer(layer, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("destination", [".", "../link", "../old/inside"])
def test_destinations_and_modes(tmp_path, monkeypatch, destination):
    old, empty = tmp_path / "old", tmp_path / "empty"
    for folder in old, empty:
        folder.mkdir()
    (tmp_path / "link").symlink_to(empty)
    modes = {"config.json": 0o640, "model-0.safetensors": 0o600, "model-1.safetensors": 0o660}
    save(old)
    for name, mode in modes.items():
        (old / name).chmod(mode)
    monkeypatch.chdir(empty)
    layer = doubled(load_layer(old))
    for source in old, None:
        save_layer(layer, destination, source=source)
        found = pathlib.Path(destination).iterdir()
        assert {path.name: path.stat().st_mode & 0o777 for path in found} == modes
    chex.assert_trees_all_equal(by_name(load_layer(destination)), by_name(layer))


def test_an_interruption_between_shards_leaves_no_mixed_layer(tmp_path, monkeypatch):
    folder, killed, replace = tmp_path / "model", tmp_path / "killed", pathlib.Path.replace
    folder.mkdir()
    layer = doubled(load_layer(save(folder)))

    def interrupted(draft, target):
        if "model-1" in draft.name and not killed.exists():
            shutil.copytree(folder, killed)  # What SIGKILL would leave.
            raise KeyboardInterrupt
        return replace(draft, target)

    monkeypatch.setattr(pathlib.Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save_layer(layer, folder)
    chex.assert_trees_all_equal(by_name(load_layer(folder)), by_name(layer))
    assert not (killed / "config.json").exists()  # So transformers refuses it too.
    with pytest.raises(ValueError, match="was killed as it swapped its files"):
        load_layer(killed)
    save_layer(layer, killed)
    assert contents(killed) == contents(folder)


@pytest.mark.parametrize("in_place", [False, True])
def test_sigterm_leaves_no_hidden_copy(tmp_path, monkeypatch, in_place):
    before, layer, copy = contents(save(tmp_path)), doubled(load_layer(tmp_path)), shutil.copyfile

    def terminated(source, target):
        copy(source, target)
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(shutil, "copyfile", terminated)
    with pytest.raises(SystemExit, match="143"):
        save_layer(layer, tmp_path) if in_place else save_layer(
            layer, tmp_path / "new", source=tmp_path
        )
    assert contents(tmp_path) == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def fp8_checkpoint(folder, suffix, scale_type, block=(7, 5)):
    """Written by hand, with blocks that divide no matrix. Returns what it means."""
    random, meant, stored = np.random.default_rng(0), {}, {}
    for name, tensor in load_file(DATA / "v32" / "weights.safetensors").items():
        meant[name] = stored[name] = tensor
        if tensor.ndim == 2:
            stored[name] = (100 * tensor).clip(-448, 448).astype(jnp.float8_e4m3fn)
            blocks = -(-np.array(tensor.shape) // (7, 5))
            scales = random.uniform(0.001, 0.1, blocks).astype(scale_type)
            stored[name.removesuffix("weight") + suffix] = scales
            spread = np.kron(np.float32(scales), np.ones((7, 5), np.float32))
            meant[name] = np.float32(stored[name]) * spread[tuple(map(slice, tensor.shape))]
    header, data = {}, b""
    for name, tensor in stored.items():
        kind = {"float32": "F32", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"}
        span = [len(data), len(data := data + tensor.tobytes())]
        header[name] = {
            "dtype": kind[str(tensor.dtype)],
            "shape": tensor.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    config = json.loads((DATA / "v32" / "config.json").read_text())
    config["quantization_config"] = block and {"quant_method": "fp8", "weight_block_size": block}
    (folder / "config.json").write_text(json.dumps(config))
    return meant


@pytest.mark.parametrize(
    ("suffix", "scale_type"), [("weight_scale_inv", np.float32), ("scale", jnp.float8_e8m0fnu)]
)
def test_fp8_with_block_scales(tmp_path, suffix, scale_type):
    meant = fp8_checkpoint(tmp_path / "fp8", suffix, scale_type)
    layer = load_layer(tmp_path / "fp8")
    chex.assert_trees_all_equal(
        by_name(layer), by_name(load_layer(save(tmp_path, edit=lambda _: meant)))
    )
    changed = jax.tree.map(lambda x: -300.3 * np.asarray(x), layer)  # Beyond the old scales.
    with pytest.warns(UserWarning, match="stores FP8"):
        save_layer(changed, tmp_path / "fp8")
    got = by_name(load_layer(tmp_path / "fp8"))
    chex.assert_trees_all_close(got, by_name(changed), rtol=2**-4, atol=0.02)


@pytest.mark.parametrize(
    ("suffix", "block", "message"),
    [
        ("other", (7, 5), "with scales in .*weight_scale_inv"),
        ("weight_scale_inv", None, "a quantization_config"),
        ("weight_scale_inv", (128, 128), "weight_block_size implies"),
    ],
)
def test_fp8_that_cannot_be_read(tmp_path, suffix, block, message):
    fp8_checkpoint(tmp_path / "fp8", suffix, np.float32, block)
    with pytest.raises(ValueError, match=message):
        load_layer(tmp_path / "fp8")
