"""Tiny checkpoints with a tokenizer, and chats for them."""

import json
import random

from jaxdsa.nnx import save_model
from tests.models.configs import tiny_model

SPECIAL = ["<|start|>", "<|end|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|begin|>"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)


def write_tokenizer(folder, template=TEMPLATE):
    """Bytes, and one merge that can span a prompt's end. Padding is the end token."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), "Ġa"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "a")]))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    config |= {"eos_token": "<|end|>", "pad_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_source(folder, family, changes=None, **options):
    changes = {"vocab_size": 270, "max_position_embeddings": 128} | (changes or {})
    save_model(tiny_model(folder, family, changes, **options), folder / "source")
    write_tokenizer(folder / "source")
    return folder / "source"


def chat(*turns):
    roles = ("user", "assistant") * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def chats(count, seed=0):
    draw = random.Random(seed).randrange
    return [
        {
            "messages": chat(
                *(x for n in range(1 + draw(2)) for x in (f"{draw(9 ** draw(5))}?", "ok" * n + "!"))
            )
        }
        for _ in range(count)
    ]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
