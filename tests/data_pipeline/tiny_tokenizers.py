"""Tiny tokenizers, and documents as text that a test can compare."""

import itertools
import json

from jaxdsa._src.data.checkpoint_tokenizer import load_tokenizer

SPECIAL = ["<|start|>", "<|end|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|begin|>"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)


def write_tokenizer(folder, template=TEMPLATE, *, special=SPECIAL, added=(), **config):
    """Bytes, and two merges that can span a prompt's end: " a", and two line breaks."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), "Ġa", "ĊĊ"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "a"), ("Ċ", "Ċ")]))
    words = tokenizers.Regex(r" ?\w+| ?[^\s\w]+|\s*\n|\s+(?!\S)|\s+")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(words, "isolated"),
            ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    fields = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    fields |= {"chat_template": template} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def tokenizer_for(folder, template=TEMPLATE, **options):
    return load_tokenizer(write_tokenizer(folder, template, **options))


def marked(tokenizer, example, limit=None):
    """Each document as text, with «» round what is trained on."""
    texts = []
    for document in tokenizer.encode([example], limit)[0]:
        text = ""
        pairs = zip(document.tokens, document.trained, strict=True)
        for is_trained, run in itertools.groupby(pairs, lambda pair: pair[1]):
            words = tokenizer.decode([token for token, _ in run])
            text += f"«{words}»" if is_trained else words
        texts.append(text)
    return texts


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def assistant(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def result(content):
    return {"role": "tool", "content": content}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def turns(*texts):
    """The user and the assistant, by turns."""
    speakers = itertools.cycle([user, assistant])
    return [speaker(text) for speaker, text in zip(speakers, texts, strict=False)]
