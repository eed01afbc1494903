"""Times transformers on the models of `benchmarks/models`, with random weights.

    python -m benchmarks.peers.models qwen3-0.6b|qwen3.5-2b training|decoding ...

Qwen3.5 needs FLA and FlashQLA, as in `peers/operations.py`. Results are checked only to be finite.
"""

import statistics
import sys
import time

import torch
import transformers
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from benchmarks.common.published_configs import MODELS

TOKENS, LOSS_TOKENS, CACHED, STEPS = 32_768, 4096, 4096, 32


def fresh_model(fields, dtype):
    config = transformers.AutoConfig.for_model(**fields)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def milliseconds(function, samples=3):
    """The function has already run once."""
    times = []
    for _ in range(samples):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def summed_loss(states, table, targets):
    return functional.cross_entropy((states @ table.T).float(), targets, reduction="sum")


def time_training(fields):
    """Float32 parameters, bfloat16 products, fused AdamW, cuDNN, and every block recomputed."""
    model = fresh_model(fields, torch.float32).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    row = torch.randint(fields["vocab_size"], (TOKENS + 1,), device="cuda")

    @sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True)
    def step():
        with torch.autocast("cuda", torch.bfloat16):
            states = model.model(row[None, :-1], use_cache=False).last_hidden_state[0]
            table = model.lm_head.weight.bfloat16()
            pieces = zip(states.split(LOSS_TOKENS), row[1:].split(LOSS_TOKENS), strict=True)
            loss = sum(checkpoint(summed_loss, x, table, y, use_reentrant=False) for x, y in pieces)
        (loss / TOKENS).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    if not step().isfinite():
        raise SystemExit("The loss is not finite.")
    return f"{milliseconds(step):.0f} ms, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"


@torch.inference_mode()
@sdpa_kernel(SDPBackend.FLASH_ATTENTION)  # cuDNN would plan anew for every length.
def time_decoding(fields, batch):
    """The model's own steps with its default cache, without the host's work in `generate`."""
    model = fresh_model(fields, torch.bfloat16).eval()
    prompts = torch.randint(fields["vocab_size"], (batch, CACHED), device="cuda")
    found = model(prompts, use_cache=True, logits_to_keep=1)

    def steps():
        nonlocal found
        for _ in range(STEPS):
            found = model(found.logits.argmax(-1), past_key_values=found.past_key_values)
        return found.logits

    if not steps().isfinite().all():
        raise SystemExit("The logits are not finite.")
    return f"batch {batch}: {milliseconds(steps) / STEPS:.1f} ms a step"


JOBS = {
    "training": time_training,
    "decoding": lambda fields: "; ".join(time_decoding(fields, batch) for batch in (1, 32)),
}

if __name__ == "__main__":
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    for job in sys.argv[2:]:
        print(f"transformers {transformers.__version__}, {job}:", JOBS[job](MODELS[sys.argv[1]]))
