"""`jaxdsa train --from` and `jaxdsa export`, on tiny checkpoints."""

import json
import re
import shutil
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxdsa import plot
from jaxdsa._src.commands.cli import main
from jaxdsa._src.models import auto_remat
from jaxdsa._src.training import trainer
from jaxdsa._src.training.costs import memory
from jaxdsa._src.training.optimizer import _rounded_at_random
from jaxdsa.data import load_tokenizer, prepare_data
from jaxdsa.nnx import IndexerConfig, load_model
from tests.models.configs import write_config
from tests.support import assert_close
from tests.training.sources import TEMPLATE, chat, chats, write_rows, write_source, write_tokenizer
from tests.training.support import assert_same_metrics, finish, free_port, metrics, start, train

slow = pytest.mark.slow
SIZES = "--seq-len", 64, "--batch-size", 8, "--lr", 0.01, "--weight-decay", 0.1


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", chats(90))


@pytest.fixture(scope="module")
def alone(data, llama, tmp_path_factory):
    train(
        data, "--from", llama, *SIZES, "--steps", 12, "--out", out := tmp_path_factory.mktemp("run")
    )
    return metrics(out)


def exported(run, *options):
    main(["export", str(run), str(folder := run.with_name("tuned")), *map(str, options)])
    return folder


def tensors(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def changed(before, after):
    before, after = tensors(before), tensors(after)
    assert before.keys() == after.keys()
    return {name for name in before if not np.array_equal(before[name], after[name])}


def stored_names(run, step, tree):
    described = json.loads((run / f"checkpoints/{step}/arrays/_METADATA").read_text())
    keys = ([key["key"] for key in x["key_metadata"]] for x in described["tree_metadata"].values())
    return [path[1] for path in keys if path[0] == tree]


def test_adapters_learn_are_all_that_is_stored_and_merge(data, llama, tmp_path, capsys):
    source, run = shutil.copytree(llama, tmp_path / "source"), tmp_path / "run"
    options = "--lora", 2, "--epochs", 2, "--eval-every", 10, "--tensorboard", "--out", run
    train(data, "--from", source, *SIZES, *options)
    report, lines = capsys.readouterr(), metrics(run)
    assert "% full" in report.out and "memory: " in report.out and "norm=" in report.err
    held_out = [(x["step"], x["loss"]) for x in lines if x["stage"] == "held_out"]
    last, loss = held_out[-1]
    assert [step for step, _ in held_out] == [0, 10, last] and loss < held_out[0][1] - 0.3
    assert {"gradient_norm", "tokens_per_second", "learning_rate"} < lines[1].keys()
    assert b"held_out/loss" in next(run.glob("tensorboard/*")).read_bytes()
    assert [len(x.get_xdata()) for x in plot.run(run).lines] == [3, last]
    for tree in "parameters", "first_moments":
        assert {name.split(".")[-1] for name in stored_names(run, last, tree)} == {
            "lora_a",
            "lora_b",
        }

    moved = source.rename(tmp_path / "moved")
    tuned = exported(run, "--from", moved)
    assert changed(llama, tuned) == {name for name in tensors(llama) if "_proj" in name}
    assert (tuned / "tokenizer.json").is_file()
    with pytest.raises(SystemExit, match="Give the same weights with --from"):
        train(data, "--from", tuned, "--out", run)


@slow
@pytest.mark.parametrize(
    "options",
    [("--accumulate", 4, "--remat", "all"), ("--fsdp", 2, "--cp", 4, "--accumulate", 2)],
    ids=["accumulated", "sharded"],
)
def test_micro_batches_and_devices_change_no_update(data, llama, alone, tmp_path, options):
    train(data, "--from", llama, *SIZES, "--steps", 12, "--out", tmp_path, *options)
    assert_same_metrics(metrics(tmp_path), alone, 1e-4)


@slow
def test_auto_remat_says_what_it_chose_and_a_restart_does_not_search(
    data, llama, alone, tmp_path, monkeypatch, capsys
):
    plans = []

    def planned_bytes(_):
        plans.append(10**9 if not plans else 10**7)
        return plans[-1]

    monkeypatch.setattr(auto_remat, "_WIDEST_WITHOUT_GAIN", 0)
    monkeypatch.setattr(auto_remat, "planned_bytes", planned_bytes)
    monkeypatch.setattr(memory, "memory_limit", lambda _: int((10**9 - 1) / 0.85))
    for steps, compiled in (12, 2), (13, 3):
        train(data, "--from", llama, *SIZES, "--steps", steps, "--out", tmp_path, "--remat", "auto")
        printed = capsys.readouterr().out
        assert ", with --remat mlp" in printed and len(plans) == compiled
        assert ("compiling it with --remat mlp" in printed) == (steps == 12)
        if steps == 12:
            assert_same_metrics(metrics(tmp_path), alone, 1e-4)


@slow
def test_two_processes_are_killed_and_one_goes_on_with_another_mesh(data, llama, alone, tmp_path):
    options = data, "--from", llama, *SIZES, "--steps", 12, "--out", tmp_path / "run"
    cluster = "--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", 2, "--save-every", 3
    processes = [
        start(*options, *cluster, "--fsdp", 2, "--cp", 2, "--process-id", n) for n in range(2)
    ]
    while not (tmp_path / "run/checkpoints/3").exists():
        assert all(process.poll() is None for process in processes), finish(*processes)
        time.sleep(0.001)
    for process in processes:
        process.kill()
    finish(*processes, status=(-9,))
    assert not (tmp_path / "run/checkpoints/12").exists()
    train(*options, "--cp", 2)
    assert_same_metrics(metrics(tmp_path / "run"), alone, 1e-4)


@slow
def test_the_warm_up_moves_only_indexers_and_no_bias_decays(data, tmp_path):
    changes = {"num_nextn_predict_layers": 1, "num_hidden_layers": 1}
    source = write_source(tmp_path, "deepseek_v32", changes, mtp=True)
    options = data, "--from", source, *SIZES, "--warmup-steps", 2, "--steps", 1, "--mtp-depth", 1
    train(*options, "--out", run := tmp_path / "run", "--ep", 2, "--bias-speed", 0)
    every = tensors(source).keys()
    assert every - changed(source, exported(run)) == {x for x in every if "correction_bias" in x}
    assert all(".indexer." in name for name in stored_names(run, 2, "first_moments"))
    for folder in run / "checkpoints/3", tmp_path / "tuned":
        shutil.rmtree(folder)
    assert changed(source, exported(run)) == {name for name in every if ".indexer." in name}


@slow
def test_a_dense_model_becomes_sparse_and_is_saved_so(data, tmp_path, capsys):
    source = write_source(tmp_path, "llama", {"num_hidden_layers": 1})
    options = "--sparse-topk", 8, "--sparse-block", 2, "--warmup-steps", 12, "--steps", 1
    train(
        data,
        "--from",
        source,
        *SIZES,
        *options,
        "--lora",
        2,
        "--indexer-learning-rate",
        0.02,
        "--out",
        run := tmp_path / "run",
    )
    said, warned = capsys.readouterr()
    assert "beats dense attention only from about" in warned
    before, after, _ = (float(x) for x in re.findall(r"captured share [^:]*: ([\d.]+)", said))
    losses = re.findall(r"warm-up: ([\d.]+) sparse, ([\d.]+) dense", said)
    assert after > before and losses[0][1] == losses[1][1] != losses[1][0]
    model = load_model(tuned := exported(run))
    assert model.config.blocks[0].attention.indexer == IndexerConfig(topk=8, block_size=2)
    wider = load_model(tuned, indexer=IndexerConfig(topk=16))
    assert_close(jax.tree.leaves(wider), jax.tree.leaves(model), 0)
    with pytest.raises(ValueError, match="has indexers of its own"):
        load_model(write_config(tmp_path / "sparse", "hy_v4"), indexer=IndexerConfig(topk=8))


@slow
def test_fresh_weights_a_fresh_depth_and_a_longer_context(data, llama, tmp_path):
    options = "--random-weights", "--mtp-depth", 1, "--yarn", 2, "--param-dtype", "bfloat16"
    train(data, "--from", llama, *SIZES, *options, "--steps", 9, "--out", run := tmp_path / "run")
    first, *_, last = metrics(run)
    assert (
        first["loss"] == pytest.approx(np.log(270), abs=0.1) and last["mtp1"] < first["mtp1"] - 0.5
    )
    tuned = exported(run)
    assert changed(llama, tuned) == tensors(llama).keys()
    config = json.loads((tuned / "config.json").read_text())
    assert (config["max_position_embeddings"], config["dtype"]) == (256, "bfloat16")


@slow
def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint_whole(data, llama, tmp_path):
    options = data, "--from", llama, *SIZES[:4], "--steps", 99, "--save-every", 1, "--lr", 1e9
    with pytest.raises(SystemExit, match="is not finite"):
        train(*options, "--weight-decay", 1, "--out", run := tmp_path / "run")
    assert all(np.isfinite(x).all() for x in tensors(exported(run)).values())


@slow
def test_the_share_of_the_peak_counts_what_a_transformer_needs(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "peak_flops", lambda _: 1e9)
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": f"{n:031}"} for n in range(40)])
    train(texts, "--from", llama, *SIZES, "--steps", 1, "--out", tmp_path / "run")
    weights = sum(x.size for x in tensors(llama).values() if x.ndim == 2)
    attention = 3 * 2 * 24 * np.arange(1, 33).mean()  # Layers, products, width, keys.
    line = metrics(tmp_path / "run")[1]
    assert 1e9 * line["peak_share"] / line["tokens_per_second"] == pytest.approx(
        6 * (weights + attention)
    )


@slow
def test_a_base_model_keeps_its_template_and_stops_at_the_end_of_a_turn(llama, tmp_path, capsys):
    base, template = shutil.copytree(llama, tmp_path / "base"), tmp_path / "template.jinja"
    write_tokenizer(base, template=None)
    template.write_text(written := TEMPLATE.replace("<|end|>", "<|tool|>"))
    rows = write_rows(tmp_path / "a.jsonl", [{"messages": chat(f"{n}?", "ok")} for n in range(99)])
    run = tmp_path / "run"
    options = rows, "--from", base, "--seq-len", 64, "--lr", 0.02, "--out", run
    with pytest.raises(SystemExit, match="--chat-template"):
        train(*options)
    train(*options, "--chat-template", template, "--steps", 60)
    template.unlink()
    write_tokenizer(base)  # The source gains another template after the run began.
    train(*options, "--steps", 90)

    tuned, end = exported(run), load_tokenizer(base).prompt("<|tool|>", raw=True).tokens[-1]
    assert load_tokenizer(tuned).chat_templates == {"default": written}
    assert end in json.loads((tuned / "generation_config.json").read_text())["eos_token_id"]
    capsys.readouterr()
    for model in run, tuned:
        main(["generate", str(model), "--prompt", "5?"])
        assert capsys.readouterr().out == "ok\n"


@slow
def test_chosen_and_scaled_adapters_go_out_and_come_in(data, llama, tmp_path):
    options = "--lora", 2, "--lora-alpha", 6, "--lora-targets", r"self_attn\.[qv]_proj"
    train(data, "--from", llama, *SIZES, *options, "--steps", 4, "--out", run := tmp_path / "run")
    adapter = exported(run, "--adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (2, 6)
    assert {name.split(".")[-3] for name in tensors(adapter)} == {"q_proj", "v_proj"}
    train(data, "--from", adapter, *SIZES, "--lora", 2, "--steps", 1, "--out", tmp_path / "next")
    assert metrics(tmp_path / "next")[0]["loss"] == pytest.approx(
        metrics(run)[-1]["loss"], abs=1e-5
    )


def test_updates_below_the_last_bit_of_bfloat16_count_on_average():
    rounded = _rounded_at_random(jnp.full(100_000, -1.0005), jax.random.key(0))
    assert np.asarray(rounded, np.float64).mean() == pytest.approx(-1.0005, abs=3e-5)


@pytest.mark.parametrize(
    ("room", "message"),
    [
        (10**5, "Weights, gradients and the optimiser need .* --fsdp .* --lora"),
        pytest.param(10**6, "A step needs .* Try --accumulate 8, or more devices", marks=slow),
    ],
)
def test_a_run_that_cannot_fit_is_refused(data, llama, monkeypatch, room, message):
    monkeypatch.setattr(memory, "capacity", lambda _: room)
    with pytest.raises(SystemExit, match=message):
        train(data, "--from", llama, *SIZES)


def test_what_the_host_cannot_hold_is_refused(monkeypatch):
    def check(gibibytes):
        plan = types.SimpleNamespace(
            host_argument_size_in_bytes=2**30, host_temp_size_in_bytes=(gibibytes - 1) * 2**30
        )
        memory.check_offloaded_fits(types.SimpleNamespace(memory_analysis=lambda: plan), None)

    monkeypatch.setattr(memory, "_share_of_the_host", lambda _: 100 * 2**30)
    monkeypatch.delenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", raising=False)
    with pytest.raises(ValueError, match="Set XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=100"):
        check(65)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "500")
    check(65)
    with pytest.raises(ValueError, match=r"whose share is 107\.4 GB"):
        check(101)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--warmup-steps", 1], "this has none. .* --lr-warmup-steps"),
        (["--ep", 2], "--ep 2 must divide the model's 0 experts"),
        (["--preset", "tiny"], "--preset does not go with --from"),
        (["--batch-size", 6, "--accumulate", 4], "multiple of 4 .*try 8"),
    ],
)
def test_bad_options_get_one_line(llama, options, message):
    with pytest.raises(SystemExit, match=f"^jaxdsa: .*{message}.*$"):
        train("--from", llama, *options)


def test_a_missing_extra_is_named(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r"needs transformers\. .* pip install '\.\[tune\]'$"):
        train("--from", llama)


@pytest.mark.transformers
def test_pytorch_takes_the_same_steps_and_gives_the_exported_loss(data, llama, tmp_path):
    from tests.training.pytorch_loop import held_out_loss, losses_of

    held_out = write_rows(tmp_path / "held.jsonl", chats(9, seed=1))
    options = data, "--from", llama, *SIZES[2:], "--seq-len", 128, "--held-out", held_out
    train(*options, "--steps", 20, "--out", run := tmp_path / "run", "--cache", tmp_path)
    lines = metrics(run)
    rows = prepare_data([data], load_tokenizer(llama), held_out=[held_out], seq_len=128)
    want = losses_of(llama, rows.training(), 8, lines[1:-1], weight_decay=0.1)
    assert [line["loss"] for line in lines[1:-1]] == pytest.approx(want, rel=1e-3)
    assert lines[-1]["loss"] == pytest.approx(held_out_loss(exported(run), held_out), abs=1e-4)
