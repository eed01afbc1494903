"""DPO, distillation and GRPO on the one loop: devices, resuming, and earlier runs."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdsa._src.commands.cli import main
from jaxdsa._src.training.objectives import grpo
from jaxdsa._src.training.objectives.teacher import Teacher
from jaxdsa.nnx import load_model
from jaxdsa.training import Config, Reporter, train
from tests.support import assert_close, exhaustive
from tests.training import support
from tests.training.preferences import pairs, prompts
from tests.training.sources import chats, write_rows, write_source
from tests.training.support import assert_same_metrics, metrics
from tests.training.test_library import StopAfter

slow = pytest.mark.slow
changed = dataclasses.replace
ONE_LAYER = {"num_hidden_layers": 1}
EIGHT = {"cp": 2, "fsdp": 2, "dp": 2, "accumulate": 2}
TOKENS = np.arange(11)[None]


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives")
    student = write_source(folder / "student", "llama", ONE_LAYER)
    changes = ONE_LAYER | {"hidden_size": 16, "vocab_size": 280}
    teacher = write_source(folder / "teacher", "qwen3", changes)
    common = {"source": student, "seq_len": 64, "batch_size": 8, "steps": 4, "sample_tokens": 0}
    common |= {"learning_rate": 3e-3}
    sampling = {"max_new_tokens": 12, "num_generations": 3, "temperature": 0.8}
    own = {
        "dpo": (pairs(200), {}),
        "distill": (chats(60), {"teacher": teacher}),
        "grpo": (prompts(40), sampling | {"reward": "tests.training.preferences:high_tokens"}),
    }
    return {
        name: Config(
            [write_rows(folder / f"{name}.jsonl", rows)], objective=name, **common, **options
        )
        for name, (rows, options) in own.items()
    }


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        exhaustive("dpo", {}),
        exhaustive("distill", {}),
        ("grpo", {"beta": 0.1, "num_iterations": 2, "loss_type": "grpo", "epsilon": 0.02}),
    ],
)
def test_a_run_that_goes_on_with_eight_devices_is_that_of_one(configs, tmp_path, name, options):
    config = changed(configs[name], **options)
    want = train(config).metrics
    with pytest.raises(InterruptedError):
        train(changed(config, out=tmp_path), reporter=StopAfter(1))
    if name == "dpo":  # It must then find the reference's weights again.
        sums = tmp_path / "reference.bin"
        sums.write_bytes(sums.read_bytes()[:-100])
    assert_same_metrics(train(changed(config, out=tmp_path, **EIGHT)).metrics, want, 1e-4)
    assert min(line["gradient_norm"] for line in want[1:-1]) > 0.01
    if name == "dpo":
        assert want[0]["loss"] == pytest.approx(np.log(2)) and want[-1]["accuracy"] > 0.9
    if name == "distill":
        assert want[-1]["loss"] < want[0]["loss"]


@slow
def test_dpo_starts_from_an_earlier_run_which_may_then_vanish(configs, tmp_path, capsys):
    first, second, dpo = tmp_path / "first", tmp_path / "second", configs["dpo"]
    tuning = changed(configs["distill"], objective=None, teacher=None, learning_rate=0.03)
    earlier = train(changed(tuning, lora=2, out=first)).model
    main(["preview", *map(str, dpo.files), "--from", str(first), "--objective", "dpo"])
    assert "?⟦no" in capsys.readouterr().out
    config = changed(dpo, source=first, lora=2, out=second, cp=2, layout="zigzag_per_document")
    with pytest.raises(InterruptedError):
        train(config, reporter=StopAfter(2))
    shutil.rmtree(first)
    moved = second.rename(tmp_path / "moved")
    model, lines = train(changed(config, out=moved))
    assert (moved / "copy_of_source" / "adapter_config.json").exists()

    # The last evaluation again, a pair at a time, with the earlier run as the reference.
    main(["preview", *map(str, dpo.files), "--out", str(moved), "--json"])
    documents = map(json.loads, capsys.readouterr().out.splitlines())
    held_out = [x for x in documents if x["split"] == "held_out"]
    tokens = np.array([np.pad(x["tokens"], (0, 32 - len(x["tokens"]))) for x in held_out])
    trained = np.array([np.pad(x["trained"][1:], (0, 33 - len(x["tokens"]))) for x in held_out])
    score = jax.jit(lambda model: (model.log_probs(tokens)[0] * trained).sum(axis=1))
    chosen, rejected = np.subtract(score(model), score(earlier)).reshape(-1, 2).T
    assert lines[-1]["loss"] == pytest.approx(
        np.log1p(np.exp(0.1 * (rejected - chosen))).mean(), 1e-4
    )
    assert lines[-1]["loss"] < 0.69

    main(["export", str(moved), str(tmp_path / "both"), "--adapter"])
    assert_close(load_model(tmp_path / "both")(TOKENS)[0], model(TOKENS)[0], 1e-5)


@slow
def test_a_retrofit_is_distilled_from_the_weights_under_its_adapters(configs, monkeypatch):
    monkeypatch.delattr(Teacher, "with_own_arrays")
    config = configs["distill"]
    config = changed(config, teacher=config.source, lora=2, sparse_topk=4, warmup_steps=0)
    lines = train(config).metrics
    assert lines[0]["loss"] > 1e-3  # The adapters are still 0, so only the selection differs.
    assert lines[0]["cross_entropy"] != lines[-1]["cross_entropy"]
    assert lines[0]["teacher_cross_entropy"] == lines[-1]["teacher_cross_entropy"]


@slow
@pytest.mark.parametrize("kernels", [None, pytest.param("mosaic_gpu", marks=pytest.mark.gpu)])
def test_grpo_replays_the_choices_that_it_sampled_with(configs, tmp_path, monkeypatch, kernels):
    source = write_source(tmp_path, "deepseek_v32", ONE_LAYER | {"first_k_dense_replace": 0})
    as_sampled, replayed = grpo.log_probs_as_sampled, []

    def checking(model, batch, settings):
        log_probs, aux = as_sampled(model, batch, settings=settings)
        is_real = (batch.segment_ids != 0)[..., None]
        same = (aux.routes[0] == batch.extras["routes"][:, :, 0]) | ~is_real
        selected = jnp.where(is_real, batch.extras["indices"][:, :, 0], -1) >= 0
        jax.debug.callback(
            replayed.append, (same.all(), (aux.indices[0] >= 0).sum() - selected.sum())
        )
        return log_probs, aux

    monkeypatch.setattr(grpo, "log_probs_as_sampled", checking)
    options = {"source": source, "lora": 2, "steps": 1, "beta": None, "implementation": kernels}
    train(changed(configs["grpo"], **options))
    assert replayed and all(same and not lost for same, lost in replayed)


@slow
def test_a_reward_that_fails_stops_the_run_which_then_goes_on(configs, tmp_path, capsys):
    config, run, file = configs["grpo"], tmp_path / "run", tmp_path / "rewards.py"
    data = write_rows(tmp_path / "chats.jsonl", prompts(40, as_chats=True))
    code = (
        "def first(completions, n, trainer_state, **_):\n"
        "    step = trainer_state.global_step\n"
        "    texts = [x[0]['content'] for x in completions]\n"
        "    return [len(x) / (step != 2 or k != max(n)) for x, k in zip(texts, n)]\n"
    )
    file.write_text(code)
    flags = [data, "--from", config.source, "--objective", "grpo", "--reward", f"{file}:first"]
    flags += ["--max-new-tokens", 12, "--seq-len", 64, "--steps", 3, "--out", run]
    with pytest.raises(
        SystemExit, match=r"ZeroDivisionError.* line 4 .* the prompt '\d+\.*\?' \(.*chats"
    ):
        support.train(*flags)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["2"]
    file.write_text(code.replace("2", "-1"))
    support.train(*flags)
    assert [line["step"] for line in metrics(run)] == [0, 1, 2, 3, 3]
    assert all(line["reward"] > 0 and 1 <= line["length"] <= 12 for line in metrics(run))
    assert "\n  reward " in capsys.readouterr().out


@slow
@pytest.mark.exhaustive
def test_all_processes_save_and_name_the_prompt_when_a_reward_fails(configs, tmp_path):
    (file := tmp_path / "rewards.py").write_text(
        "def late(completion_ids, trainer_state, **_):\n"
        "    return [sum(x) / (trainer_state.global_step < 1) for x in completion_ids]\n"
    )
    flags = [*configs["grpo"].files, "--from", configs["grpo"].source, "--objective", "grpo"]
    flags += ["--reward", f"{file}:late", "--max-new-tokens", 4, "--seq-len", 32, "--fsdp", 2]
    flags += ["--batch-size", 3, "--num-generations", 3, "--out", tmp_path / "run"]
    flags += ["--coordinator", f"127.0.0.1:{support.free_port()}", "--num-processes", 2]
    processes = [support.start(*flags, "--process-id", number) for number in range(2)]
    for _, errors in support.finish(*processes, status=(1,)):
        assert "ZeroDivisionError" in errors and "grpo.jsonl, line" in errors
    assert (tmp_path / "run" / "checkpoints" / "1").exists()
    assert metrics(tmp_path / "run")[-1]["gradient_norm"] > 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dpo", {"temperature": 0.5}, "--temperature needs --objective grpo"),
        ("dpo", {"objective": None}, "line 1: .* is for --objective dpo"),
        ("dpo", {"loss_type": "dapo"}, "--loss-type of dpo must be one of"),
        ("dpo", {"beta": 0}, "--beta must be positive"),
        ("dpo", {"sparse_topk": 4}, "Give it to an earlier run"),
        ("dpo", {"files": []}, "trains on pairs"),
        ("distill", {"teacher": None}, "needs --teacher"),
        ("grpo", {"source": None}, "needs --from"),
        ("grpo", {"reward": []}, "needs --reward"),
        ("grpo", {"num_generations": 1}, "at least 2"),
        ("grpo", {"max_new_tokens": 64}, "leaves room for 64 new tokens in rows of 64"),
    ],
)
def test_bad_options(configs, name, options, message):
    with pytest.raises(ValueError, match=message):
        train(changed(configs[name], **options), reporter=Reporter())


def test_a_teacher_with_other_tokens_is_refused(configs, tmp_path):
    teacher = shutil.copytree(configs["distill"].teacher, tmp_path / "teacher")
    file = teacher / "tokenizer.json"
    file.write_text(file.read_text().replace("<|tool|>", "<|other|>"))
    with pytest.raises(ValueError, match=r"token 261 is not '<\|tool\|>'"):
        train(changed(configs["distill"], teacher=teacher))
