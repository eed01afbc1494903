"""`load_layer` by name, through huggingface_hub, against a hub on this machine."""

import hashlib
import http.server
import json
import re
import shutil
import threading
import time

import chex
import jax
import pytest
from huggingface_hub import constants

from jaxdsa.nnx import load_layer, load_model, save_adapter, save_layer, save_model
from tests.checkpoints.support import save, stored_model, with_adapters, write_index
from tests.layers.support import by_name
from tests.support import DATA

COMMITS = {"main": "a" * 40, "tuned": "b" * 40}


@pytest.fixture
def failing(tmp_path, monkeypatch):
    """Serves two revisions. The test fills this with an HTTP status for some files."""
    statuses = {}
    for (revision, commit), case in zip(COMMITS.items(), ["v32", "glm_dsa"], strict=True):
        (tmp_path / commit).mkdir()
        write_index(save(tmp_path / commit, case))
        (tmp_path / revision).symlink_to(commit)

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            revision, name = re.search(r"/(?:resolve|tree)/(\w+)/([^?]*)", self.path).groups()
            file = tmp_path / revision / name
            status = statuses.get(name, 200 if file.exists() else 404)
            content = b""
            if status == 200 and file.is_dir():
                entry = {"type": "file", "size": 1, "oid": "0"}
                listed = [entry | {"path": f"{name}/{x.name}"} for x in file.iterdir()]
                content = json.dumps(listed).encode()
            elif status == 200:
                content = file.read_bytes()
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMITS.get(revision, revision))
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            if status == 404:
                missing = "Entry" if file.parent.exists() else "Revision"
                self.send_header("X-Error-Code", f"{missing}NotFound")
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # Between its retries.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield statuses
        server.shutdown()


def test_a_revision(failing):
    for revision, case in (None, "v32"), ("tuned", "glm_dsa"):
        got = load_layer("someone/model", revision=revision)
        chex.assert_trees_all_equal(by_name(got), by_name(load_layer(DATA / case)))
    with pytest.raises(ValueError, match="Revision Not Found"):
        load_layer("someone/model", revision="other")
    with pytest.raises(ValueError, match="revision is for a model on the hub"):
        load_layer(DATA / "v32", revision="main")


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "model-1.safetensors"]
)
def test_a_refusal_is_not_taken_for_a_missing_file(failing, name, status):
    failing[name] = status
    with pytest.raises(ValueError, match=rf"^.*hub did not give.*\b{status} .*$"):
        load_layer("someone/model")


def test_offline_mode_reads_the_cache_and_is_named(failing, tmp_path, monkeypatch):
    failing["model.safetensors"] = 503  # So the cache does not learn that there is none.
    want = by_name(load_layer("someone/model"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    chex.assert_trees_all_equal(by_name(load_layer("someone/model")), want)
    next(tmp_path.glob("cache/*/snapshots/*/model-1.safetensors")).unlink()
    with pytest.raises(ValueError, match=r"model-1\.safetensors: .*offline mode is on"):
        load_layer("someone/model")


@pytest.mark.filterwarnings("error")
def test_a_model_and_its_adapter_by_name_and_then_offline(failing, tmp_path, monkeypatch):
    """The cache has no record of the files that are absent, as after `snapshot_download`."""
    _, folder = stored_model(tmp_path / "local", "llama")
    for commit in COMMITS.values():
        shutil.rmtree(tmp_path / commit)
    shutil.copytree(folder, tmp_path / COMMITS["main"])
    (tmp_path / "main/tokenizer.json").write_text("{}")
    (tmp_path / "main/additional_chat_templates").mkdir()
    (tmp_path / "main/additional_chat_templates/rag.jinja").write_text("documents")
    adapted = with_adapters(load_model("someone/model"), 2)
    save_adapter(adapted, tmp_path / COMMITS["tuned"])
    assert (tmp_path / "tuned/additional_chat_templates/rag.jinja").read_text() == "documents"
    config = json.loads((tmp_path / "tuned/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/model", "a" * 40)
    want = jax.tree.leaves(load_model("someone/adapter", revision="tuned"))

    for records in tmp_path.glob("cache/*/.no_exist"):
        shutil.rmtree(records)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = load_model("someone/adapter", revision="tuned")
    chex.assert_trees_all_equal(jax.tree.leaves(offline), want)
    assert not offline.source.checkpoint.file("generation_config.json").exists()
    save_model(offline, tmp_path / "merged")
    assert (tmp_path / "merged/tokenizer.json").exists()


def test_the_cache_is_never_changed(failing, tmp_path):
    layer, snapshot = load_layer("someone/model"), next(tmp_path.glob("cache/*/snapshots/*"))
    (tmp_path / "link").symlink_to(snapshot)
    for folder in snapshot, tmp_path / "link":
        with pytest.raises(ValueError, match="is in the Hugging Face cache"):
            save_layer(layer, folder)
    save_layer(layer, tmp_path / "own", source=snapshot)
    chex.assert_trees_all_equal(by_name(load_layer(tmp_path / "own")), by_name(layer))
