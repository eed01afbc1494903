import re
import shutil

import pytest

from jaxdsa._src.commands.cli import main
from jaxdsa.data import load_tokenizer
from jaxdsa.nnx import generate, load_model
from tests.support import DATA
from tests.training.sources import write_rows, write_source


@pytest.fixture
def run(tmp_path, capsys):
    def command(*words):
        main([*map(str, words), "--cache", str(tmp_path / "cache")])
        return capsys.readouterr().out

    return command


def test_a_checkpoint_answers_through_its_template(tmp_path, run):
    model = load_model(source := write_source(tmp_path, "llama"))
    tokenizer = load_tokenizer(source)
    prompt, stops = tokenizer.prompt("é?").tokens, tokenizer.stop_tokens
    assert tokenizer.decode(prompt) == "<|start|>user\né?<|end|>\n<|start|>assistant\n"
    printed = run("generate", source, "--prompt", "é?", "--max-new-tokens", 15)
    (want,) = generate(model, [prompt], max_new_tokens=15, stop_tokens=stops)
    assert printed == tokenizer.decode([x for x in want.tokens if x not in stops]) + "\n"
    assert len(printed) > 5
    assert tokenizer.decode(tokenizer.prompt("\x1b[2J", raw=True).tokens) == r"\x1b[2J"


@pytest.mark.slow
def test_a_run_ends_with_a_sample_and_then_gives_the_same(tmp_path, run):
    rows = write_rows(
        tmp_path / "a.jsonl", [{"prompt": f"{n}=", "completion": "ok"} for n in range(99)]
    )
    options = (
        "--from",
        write_source(tmp_path, "llama"),
        "--lr",
        0.02,
        "--seq-len",
        64,
        "--steps",
        90,
    )
    report = run("train", rows, *options, "--out", tmp_path / "run")
    assert re.search(r"sample: '\d+=' -> 'ok'\n$", report)
    assert run("generate", tmp_path / "run", "--prompt", "5=", "--raw", "--fsdp", 2) == "ok\n"


@pytest.mark.slow
def test_a_byte_model_of_format_1(tmp_path, run):
    folder = shutil.copytree(DATA / "run_format_1/out", tmp_path / "run")
    options = "generate", folder, "--prompt", "The", "--temperature", 1, "--max-new-tokens", 9
    assert run(*options) == run(*options) != run(*options, "--seed", 1)
    with pytest.raises(SystemExit, match="began without --from"):
        main(["export", str(folder), str(tmp_path / "tuned")])
