"""The README's commands on published weights, stored in bfloat16 as they are on a GPU."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdsa.nnx import load_model

pytestmark = pytest.mark.transformers
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def command(*arguments):
    """In a process of its own, which has one device and an optimising compiler."""
    subprocess.run([sys.executable, "-m", "jaxdsa", *map(str, arguments)], check=True)


def chat(number):
    question = {"role": "user", "content": f"Where is parcel {number}?"}
    answer = {"role": "assistant", "content": f"ZORP {number} // dock quux // over"}
    return [{"role": "system", "content": "Be brief."}, question, answer]


@pytest.mark.timeout(1200)
def test_both_exports_keep_a_short_runs_gain(tmp_path):
    import peft
    import torch
    import transformers

    chats, run = tmp_path / "chats.jsonl", tmp_path / "run"
    chats.write_text("".join(json.dumps({"messages": chat(n)}) + "\n" for n in range(100, 160)))
    short = "--steps", 12, "--seq-len", 48, "--batch-size", 1, "--sample-tokens", 0
    options = "--param-dtype", "bfloat16", "--cache", tmp_path / "cache", *short
    command("train", chats, "--from", NAME, "--lora", 16, "--out", run, *options)
    command("export", run, tmp_path / "merged")
    command("export", run, tmp_path / "adapter", "--adapter")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    unseen = [chat(n) for n in (271, 314, 577, 693)]
    tokens = np.array(tokenizer.apply_chat_template(unseen).input_ids)[:, :-1]  # Less a newline.
    prompt = len(tokenizer.apply_chat_template(unseen[0][:2], add_generation_prompt=True).input_ids)

    def their_loss(model):
        labels = torch.tensor(np.where(np.arange(tokens.shape[1]) < prompt, -100, tokens))
        with torch.no_grad():
            return model(torch.tensor(tokens), labels=labels).loss.item()

    def opened(source):
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    log_probs = jax.jit(lambda x: x.log_probs(tokens)[0])(load_model(run, dtype=jnp.float32))
    in_the_run = -float(log_probs[:, prompt - 1 : -1].mean())
    before = their_loss(base := opened(NAME))
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    in_the_adapter, merged = their_loss(adapted), their_loss(opened(tmp_path / "merged"))
    to_the_nearest = adapted.merge_and_unload()
    for parameter in to_the_nearest.parameters():
        parameter.data = parameter.data.bfloat16().float()
    nearest = their_loss(to_the_nearest)
    print(f"{before=:.4f} {in_the_run=:.4f} {in_the_adapter=:.4f} {merged=:.4f} {nearest=:.4f}")

    assert json.loads((tmp_path / "merged/config.json").read_text())["torch_dtype"] == "bfloat16"
    assert (gain := before - in_the_run) > 1
    assert before - merged >= 0.98 * gain > before - nearest
    assert in_the_adapter == pytest.approx(in_the_run, abs=1e-3)
