"""`jaxdsa.training`: the trainer as Python calls it."""

import dataclasses
import json
import os
import re
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxdsa._src.commands.cli import main
from jaxdsa._src.training.optimizer import BuiltIn, take_step
from jaxdsa.nnx import generate, load_model, save_model
from jaxdsa.training import Config, Loss, Reporter, next_token, train
from tests.support import assert_close, normal
from tests.training import support
from tests.training.sources import chats, write_rows
from tests.training.support import assert_same_metrics, metrics, without_speed

slow = pytest.mark.slow
TOKENS = np.arange(11)[None]  # An odd length, which the run's own layout would refuse.


@pytest.fixture(scope="module")
def config(llama, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", chats(60))
    sizes = {"seq_len": 64, "batch_size": 4, "steps": 6, "sample_tokens": 0}
    return Config(files=[data], source=llama, lora=2, **sizes)


def changed(config, **options):
    return dataclasses.replace(config, **options)


class StopAfter(Reporter):
    def __init__(self, step):
        self.step = step

    def reason_to_stop(self, step):
        return InterruptedError() if step == self.step else None


def test_a_script_a_file_and_the_flags_give_the_same_losses(config, tmp_path, capsys):
    before, seen = (dict(os.environ), signal.getsignal(signal.SIGINT)), []

    def on_step(line):
        assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == before
        seen.append(line)

    result = train(changed(config, learning_rate=0.01, out=tmp_path / "script"), on_step=on_step)
    shown = capsys.readouterr()
    assert not shown.out and "6/6" in shown.err and "⟦" in shown.err
    assert result.metrics == metrics(tmp_path / "script") and seen == result.metrics[1:-1]
    assert [line["step"] for line in seen] == [1, 2, 3, 4, 5, 6]

    (file := tmp_path / "run.toml").write_text(
        f"files = ['{config.files[0]}']\nsource = '{config.source}'\nlora = 2\nseq_len = 64\n"
        "batch_size = 4\nepochs = 9\nlearning_rate = 5\n"
    )
    support.train("--config", file, "--lr", 0.01, "--steps", 6, "--out", tmp_path / "file")
    flags = "--lora", 2, "--seq-len", 64, "--batch-size", 4, "--steps", 6, "--lr", 0.01
    support.train(*config.files, "--from", config.source, *flags, "--out", tmp_path / "flags")
    for name in "file", "flags":
        assert without_speed(metrics(tmp_path / name)) == without_speed(result.metrics)

    logits = result.model(TOKENS)[0]
    assert_close(load_model(tmp_path / "flags")(TOKENS)[0], logits, 1e-6)
    assert np.abs(logits - load_model(config.source)(TOKENS)[0]).max() > 1e-3


@slow
def test_the_model_of_a_sharded_run_is_used_without_a_mesh(config, tmp_path):
    model = train(changed(config, cp=2, fsdp=2, learning_rate=0.01, out=tmp_path / "run")).model
    save_model(model, tmp_path / "tuned")
    loaded = load_model(tmp_path / "tuned")
    assert_close(model(TOKENS)[0], loaded(TOKENS)[0], 2e-5)
    written = [generate(x, [[1, 2]], max_new_tokens=4)[0].tokens for x in (model, loaded)]
    np.testing.assert_array_equal(*written)

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("fsdp",))
    with jax.set_mesh(mesh):
        sharded = load_model(tmp_path / "run", fsdp_axis="fsdp", param_dtype=jnp.bfloat16)
    assert not sharded.embed_tokens.embedding[...].is_fully_replicated
    assert sharded.embed_tokens.embedding[...].dtype == jnp.bfloat16
    factors = [jax.tree.leaves(nnx.state(x, nnx.LoRAParam)) for x in (sharded, model)]
    assert_close(*factors, 0)
    with pytest.raises(ValueError, match=r"rope_theta .* a run's folder"):
        load_model(tmp_path / "run", rope_theta=1e6)


@slow
def test_an_objective_and_an_optimizer_of_ones_own_shard_accumulate_and_resume(config, tmp_path):
    def doubled(model, batch):
        plain = next_token(model, batch)
        return Loss(2 * plain.per_token, plain.aux, {"plain": plain.per_token})

    want = train(config, optimizer=optax.sgd(1.0, momentum=0.9)).metrics
    assert want[-1]["loss"] < want[0]["loss"] - 0.01
    own = {"objective": doubled, "optimizer": optax.sgd(0.5, momentum=0.9)}
    saved = changed(config, out=tmp_path, fsdp=2, accumulate=2)
    with pytest.raises(InterruptedError):
        train(saved, **own, reporter=StopAfter(3))
    for others, message in (
        ({"objective": None}, "its own objective"),
        ({"optimizer": None}, "its own optimizer"),
        ({"optimizer": optax.adam(1.0)}, "another optimizer"),
        ({"optimizer": optax.sgd(1.0)}, "another optimizer"),
    ):
        with pytest.raises(ValueError, match=message):
            train(saved, **own | others)
    got = train(changed(saved, fsdp=1), **own).metrics
    assert [x["plain"] for x in got] == pytest.approx([x["loss"] for x in want], abs=1e-5)
    assert [x["loss"] for x in got] == pytest.approx([2 * x["loss"] for x in want], abs=2e-5)


def test_muon_is_optaxs_for_each_layers_matrix_and_adamw_for_the_rest():
    shapes = {
        "stacks.0.q.kernel": (2, 5, 7),
        "stacks.0.norm.scale": (2, 5),
        "lm_head.kernel": (5, 3),
    }
    got = want = {name: normal(0, *shape) for name, shape in shapes.items()}
    ours = BuiltIn(uses_muon=True, steps=9, rate=0.1, rising_steps=2, weight_decay=0.1, clip=0)
    rate = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 9, 0.01)
    axes = optax.contrib.MuonDimensionNumbers(1, 2)
    muon = optax.contrib.muon(
        rate, weight_decay=0.1, consistent_rms=0.2, muon_weight_dimension_numbers=axes
    )
    judges = [muon, optax.adam(rate, b2=0.95), optax.adamw(rate, b2=0.95, weight_decay=0.1)]
    state, states = (
        ours.init(got),
        [x.init(want[name]) for x, name in zip(judges, want, strict=True)],
    )
    for seed in 1, 2, 3:
        gradients = {name: normal(seed, *shape) for name, shape in shapes.items()}
        got, state, _ = take_step(ours, got, gradients, state)
        want = dict(want)
        for n, name in enumerate(shapes):
            update, states[n] = judges[n].update(gradients[name], states[n], want[name])
            want[name] = want[name] + update
    assert_close(got, want, 1e-5)


@slow
def test_muon_learns_and_resumes(config, tmp_path):
    config = changed(config, optimizer="muon", learning_rate=0.02)
    want = train(config).metrics
    assert want[-1]["loss"] < want[0]["loss"] - 0.05
    with pytest.raises(InterruptedError):
        train(changed(config, out=tmp_path), reporter=StopAfter(3))
    assert_same_metrics(train(changed(config, out=tmp_path, optimizer=None)).metrics, want, 1e-5)


@slow
def test_accumulating_never_changes_the_default_batch(llama, tmp_path):
    data = write_rows(tmp_path / "chats.jsonl", chats(500))
    config = Config([data], source=llama, lora=2, seq_len=64, epochs=0.05, sample_tokens=0)
    want = train(changed(config, out=tmp_path / "run")).metrics
    saved = json.loads(next(tmp_path.glob("run/checkpoints/*/run/metadata")).read_text())
    assert saved["settings"]["batch_size"] == 3
    for micro_batches in 2, 8:
        assert_same_metrics(train(changed(config, accumulate=micro_batches)).metrics, want, 1e-5)


@pytest.mark.transformers
def test_weights_and_biases_gets_the_metrics_of_a_resumed_run_and_no_data(
    config, tmp_path, monkeypatch
):
    for name in "CONFIG", "CACHE", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    config = changed(config, wandb=True, out=tmp_path / "run")
    train(changed(config, steps=2))
    lines = train(config).metrics
    files = [*tmp_path.glob("run/wandb/offline-run-*/run-*.wandb")]
    assert len({file.name for file in files}) == 1
    sent = b"".join(file.read_bytes() for file in files)
    assert b"train/gradient_norm" in sent and b"held_out/loss" in sent
    assert all(repr(line["loss"]).encode() in sent for line in lines)
    assert "⟦".encode() not in sent


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "--steps must be from 1 to"),
        ({"steps": 1.5}, "--steps must be a whole number"),
        ({"lora": True}, "--lora must be a whole number"),
        ({"learning_rate": "1e-3"}, "--learning-rate must be a number"),
        ({"epochs": float("inf")}, "--epochs must be finite"),
        ({"mix": [1, 0]}, "--mix must be positive"),
        ({"dtype": "int8"}, "--dtype must be one of 'float32'"),
        ({"source": 3}, "--from must be text"),
        ({"tensorboard": "no"}, "--tensorboard must be true or false"),
        ({"wandb": True}, "--wandb needs --out"),
        ({"steps": 1, "epochs": 1}, "not both"),
    ],
)
def test_a_config_checks_its_values(options, message):
    with pytest.raises(ValueError, match=message):
        Config(**options)


def test_a_config_is_frozen_and_takes_one_file_or_several(tmp_path):
    config = Config(files=str(tmp_path), field="text")
    assert config == Config(files=[tmp_path], field=["text"]) and hash(config)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.steps = 1


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"optimizer": optax.sgd(1)}, {"clip": 2}, "--clip would have no effect"),
        ({"optimizer": optax.sgd}, {}, "must be an Optax transformation"),
        ({"objective": lambda model, batch: 1.0}, {}, "must return jaxdsa.training.Loss"),
        (
            {"objective": lambda *given: next_token(*given)._replace(per_token=1.0)},
            {},
            r"per_token must have the tokens' shape \(4, 64\)",
        ),
    ],
)
def test_bad_arguments_are_named(config, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        train(changed(config, **options), **arguments, reporter=Reporter())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from = 'x'", "'from' is no option.*'source'"),
        ("[train]\nlora = 2", "'train' is no option"),
        ("lora = ", "is not a TOML file"),
        ("lora = 1.5", "'1.5' is not a whole number"),
        ("lora = 0", "--lora must be from 1"),
    ],
)
def test_a_bad_file_of_options_gets_one_line(tmp_path, text, message, capsys):
    (file := tmp_path / "run.toml").write_text(text)
    with pytest.raises(SystemExit) as ended:
        main(["train", "--config", str(file)])
    assert re.fullmatch(f"jaxdsa: .*{message}.*\n?", capsys.readouterr().err or ended.value.code)
