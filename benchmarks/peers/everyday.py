"""Times PyTorch on the jobs of `benchmarks.models.steps`, with random weights.

    python -m benchmarks.peers.everyday lora|full|experts|dense compiled|liger|unsloth [TOKENIZER]

It needs PEFT, and Liger-Kernel or Unsloth for those engines. Unsloth loads only whole checkpoints,
so give it the folder or the name of any Qwen3 tokenizer. Each engine is timed with every block
recomputed and with none. Results are checked only to be finite.
"""

import importlib
import sys
import tempfile

if "unsloth" in sys.argv:
    importlib.import_module("unsloth")  # It patches transformers, and so must come before it.

import peft
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from benchmarks.common.published_configs import MODELS
from benchmarks.peers.models import LOSS_TOKENS, fresh_model, milliseconds, summed_loss

RANK = 16
JOBS = {  # A model, the rows and their length, and any changes of its config.
    "lora": ("qwen3-8b", (4, 2048), {}),
    "full": ("qwen3-1.7b", (8, 2048), {}),
    "experts": ("qwen3-30b-a3b", (4, 2048), {"num_hidden_layers": 12}),
    "dense": ("qwen3-0.6b", (1, 32_768), {}),
}
ADAPTED = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
ATTENTIONS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


def plain_model(fields, adapts):
    """Adapters over bfloat16, or all weights in float32."""
    model = fresh_model(fields, torch.bfloat16 if adapts else torch.float32)
    if adapts:
        model.requires_grad_(False)
        targets = ADAPTED[:4] if "num_experts" in fields else ADAPTED  # No routed expert has one.
        peft.inject_adapter_in_model(peft.LoraConfig(r=RANK, target_modules=targets), model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def own_loss(model):
    return lambda tokens: model(input_ids=tokens, labels=tokens, use_cache=False).loss


def with_compiled_blocks(fields, adapts):
    model, piece_loss = plain_model(fields, adapts), torch.compile(summed_loss)
    for block in model.model.layers:
        block.forward = torch.compile(block.forward)

    def loss_of(tokens):
        states = model.model(tokens, use_cache=False).last_hidden_state.flatten(0, 1)
        table, targets = model.lm_head.weight.bfloat16(), tokens.roll(-1, 1).flatten()
        total = 0
        for x, y in zip(states.split(LOSS_TOKENS), targets.split(LOSS_TOKENS), strict=True):
            if model.is_gradient_checkpointing:
                total += checkpoint(piece_loss, x, table, y, use_reentrant=False)
            else:
                total += piece_loss(x, table, y)
        return total / len(targets)

    return model, loss_of


def with_liger(fields, adapts):
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    apply_liger_kernel_to_qwen3()
    model = plain_model(fields, adapts)
    return model, own_loss(model)


def with_unsloth(fields, adapts, tokenizer, length):
    from unsloth import FastLanguageModel

    with tempfile.TemporaryDirectory() as folder:
        fresh_model(fields, torch.bfloat16).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        torch.cuda.empty_cache()
        model, _ = FastLanguageModel.from_pretrained(
            folder,
            max_seq_length=length,
            dtype=torch.bfloat16,
            load_in_4bit=False,
            full_finetuning=not adapts,
        )
    if adapts:
        model = FastLanguageModel.get_peft_model(
            model, r=RANK, target_modules=ADAPTED, use_gradient_checkpointing=True
        )
    model.for_training()
    return model, own_loss(model)


ENGINES = {"compiled": with_compiled_blocks, "liger": with_liger, "unsloth": with_unsloth}


def stop_recomputing(model):
    model.gradient_checkpointing_disable()
    for module in model.modules():  # Unsloth keeps flags of its own.
        if hasattr(module, "gradient_checkpointing"):
            module.gradient_checkpointing = False


def main(job, engine, *tokenizer):
    name, shape, changes = JOBS[job]
    adapts, extra = job in ("lora", "experts"), (*tokenizer, shape[1]) if tokenizer else ()
    model, loss_of = ENGINES[engine](MODELS[name] | changes, adapts, *extra)
    learning = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(learning, 1e-5, fused=True)
    tokens = torch.randint(100_000, shape, device="cuda")

    @sdpa_kernel(ATTENTIONS, set_priority=True)
    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    for recomputed in "every block", "nothing":
        if recomputed == "nothing":
            stop_recomputing(model)
        torch.cuda.reset_peak_memory_stats()
        # The second step is the first that finds the optimiser's state.
        if not all(step().isfinite() for _ in range(2)):
            raise SystemExit("The loss is not finite.")
        elapsed, peak = milliseconds(step, samples=5), torch.cuda.max_memory_allocated() / 1e9
        # As `benchmarks.models.command` times them. A GPU slows down under a lasting load.
        sustained = milliseconds(lambda: [step() for _ in range(10)], samples=1) / 10
        times = f"{elapsed:.0f} ms, {sustained:.0f} in ten steps without a pause"
        print(f"{engine}, {name}, {recomputed} recomputed: {times}, {peak:.1f} GB")


if __name__ == "__main__":
    words = sys.argv[1:]
    wanted = 3 if "unsloth" in words else 2
    if len(words) != wanted or words[0] not in JOBS or words[1] not in ENGINES:
        raise SystemExit(__doc__)
    main(*words)
