"""Texts and completions as tokens, and opening a checkpoint's tokenizer."""

import base64
import json

import numpy as np
import pytest

from jaxdsa._src.data import text_encoder
from jaxdsa._src.data.checkpoint_tokenizer import load_tokenizer
from jaxdsa._src.data.examples import Chat, PromptCompletion, Text
from jaxdsa._src.data.tokenizer import START, ByteTokenizer
from jaxdsa._src.data.transformers_tokenizer import KIMI_PATTERN
from tests.data_pipeline.tiny_tokenizers import (
    TEMPLATE,
    marked,
    tokenizer_for,
    turns,
    write_tokenizer,
)


def tokens_of(tokenizer, *examples):
    return np.concatenate([x.tokens for (x,) in tokenizer.encode(examples)]).tolist()


@pytest.fixture(scope="module")
def with_start(tmp_path_factory):
    """In SentencePiece's manner, as Llama 2's: a start token, and a space before the text."""
    import tokenizers

    folder = write_tokenizer(tmp_path_factory.mktemp("start"), bos_token="<|begin|>")
    letters = ["▁", "\n", *"abcdefghijklmnopqrstuvwxyz<|>", "▁a"]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(letters)}, [("▁", "a")])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["<|begin|>", "<|start|>", "<|end|>"])
    start = [("<|begin|>", tokenizer.token_to_id("<|begin|>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<|begin|> $A", None, start)
    tokenizer.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


def test_bytes():
    tokenizer = ByteTokenizer()
    parts = Text("é", closes=False), Text("\x1b", opens=False)
    assert tokens_of(tokenizer, *parts) == [START, 0xC3, 0xA9, 0x1B]
    assert tokenizer.decode(tokens_of(tokenizer, *parts)) == "<start>é\\x1b"
    assert tokenizer.prompt("a")[:2] == ([START, ord("a")], False)
    with pytest.raises(ValueError, match=r"here: chats .* --from"):
        tokenizer.encode([PromptCompletion("a", "b", "here")])


@pytest.mark.parametrize("is_fast", [True, False])
def test_a_completion_and_a_text(tmp_path, monkeypatch, is_fast):
    tokenizer = tokenizer_for(tmp_path)
    monkeypatch.setattr(type(tokenizer._tokenizer), "is_fast", is_fast)
    want = "is« an é<|end|>»" if is_fast else "is «an é<|end|>»"
    assert marked(tokenizer, PromptCompletion("is ", "an é")) == [want]
    assert marked(tokenizer, Text("one")) == ["«one<|end|>»"]


def test_a_batch_of_all_kinds_keeps_its_order(tmp_path):
    tokenizer = tokenizer_for(tmp_path)
    examples = [Chat(turns("a", "b")), Text("c"), PromptCompletion("d", "e"), Chat(turns("f", "g"))]
    alone = [token for example in examples for token in tokens_of(tokenizer, example)]
    assert tokens_of(tokenizer, *examples) == alone and tokenizer.encode([]) == []


def test_start_and_end_tokens_come_once(with_start):
    assert with_start.decode(with_start.start_tokens) == "<|begin|>"
    for text in "b", "<|begin|>b", "b<|end|>", "<|begin|>b<|end|>":
        assert with_start.decode(tokens_of(with_start, Text(text))).replace(" ", "") == (
            "<|begin|>b<|end|>"
        )
    spelled = PromptCompletion("<|begin|>b", "c<|end|>\n")
    assert marked(with_start, spelled) == ["<|begin|>b«c<|end|>»"]
    assert marked(with_start, PromptCompletion("b<|end|>", "")) == ["<|begin|> b<|end|>«<|end|>»"]
    assert with_start.prompt("<|begin|>b", raw=True).tokens.count(*with_start.start_tokens) == 1


def test_no_space_slips_into_a_chat(with_start):
    messages = turns("a<|end|>b", "c a", "d", "e")
    ((document,),) = with_start.encode([Chat(messages)])
    want = with_start._tokenizer.apply_chat_template(messages, tokenize=False)
    assert with_start.decode(document.tokens) + "\n" == want


@pytest.mark.parametrize("adds_space", [False, True])
def test_a_long_text_has_the_same_tokens_however_it_is_cut(
    tmp_path, monkeypatch, with_start, adds_space
):
    tokenizer = with_start if adds_space else tokenizer_for(tmp_path)
    text = "so an  apple\n a day " * 20 + "x" * 99
    examples = Text(text), PromptCompletion(text, text), Chat(turns(text, text))
    whole = [marked(tokenizer, example) for example in examples], tokens_of(tokenizer, *examples)
    monkeypatch.setattr(text_encoder, "PIECE_CHARACTERS", 30)
    assert whole == ([marked(tokenizer, x) for x in examples], tokens_of(tokenizer, *examples))
    parts = [
        Text(text[:2], closes=False),
        Text(text[2:450], opens=False, closes=False),
        Text(text[450:], opens=False, closes=False),
        Text("", opens=False),
    ]
    assert tokens_of(tokenizer, *parts) == tokens_of(tokenizer, Text(text))

    for example in examples[1:]:
        ((want,),) = tokenizer.encode([example])
        for limit in 50, 600:
            ((got,),) = tokenizer.encode([example], limit)
            assert got.tokens[:limit].tolist() == want.tokens[:limit].tolist()
            assert got.trained.tolist() == [*want.trained[:limit], True]


def test_a_prompt_says_whether_it_is_a_chat(tmp_path):
    tokenizer = tokenizer_for(tmp_path)
    chat, raw = tokenizer.prompt("a"), tokenizer.prompt("a", raw=True)
    assert tokenizer.decode(chat.tokens) == "<|start|>user\na<|end|>\n<|start|>assistant\n"
    assert (chat.is_chat, raw.is_chat, tokenizer.decode(raw.tokens)) == (True, False, "a")
    assert load_tokenizer(tmp_path, chat_template={}).prompt("a") == raw
    in_words = load_tokenizer(tmp_path, chat_template={"default": "Q: {{ messages[0].content }}"})
    assert in_words.decode(in_words.prompt("a").tokens) == "Q: a"
    with pytest.raises(ValueError, match="surrogate"):
        tokenizer.prompt("\ud800")


def test_stop_tokens(tmp_path):
    (end,) = tokenizer_for(tmp_path).stop_tokens
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, end]}))
    assert load_tokenizer(tmp_path).stop_tokens == (end, 7)


def test_a_template_from_elsewhere(tmp_path):
    own, other = write_tokenizer(tmp_path / "own", None), write_tokenizer(tmp_path / "other")
    (tmp_path / "plain.jinja").write_bytes(
        b"\xef\xbb\xbf" + TEMPLATE.replace("\n", "\r\n").encode()
    )
    for source in tmp_path / "plain.jinja", other, str(other / "tokenizer_config.json"):
        assert load_tokenizer(own, chat_template=source).chat_templates == {"default": TEMPLATE}

    (other / "chat_template.jinja").write_text("1")
    (other / "additional_chat_templates").mkdir()
    (other / "additional_chat_templates/tool_use.jinja").write_text("2")
    want = {"default": "1", "tool_use": "2"}
    assert load_tokenizer(own, chat_template=other).chat_templates == want
    assert load_tokenizer(other).chat_templates == want
    with pytest.raises(ValueError, match="own has no chat template"):
        load_tokenizer(other, chat_template=own)
    with pytest.raises(ValueError, match=r"no file some/typo\.jinja"):
        load_tokenizer(own, chat_template="some/typo.jinja")


def test_an_adapter_has_its_bases_tokenizer_and_its_own_template(tmp_path):
    base, adapter = write_tokenizer(tmp_path / "base"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    assert load_tokenizer(adapter).fingerprint == load_tokenizer(base).fingerprint
    (adapter / "chat_template.jinja").write_text("1")
    assert load_tokenizer(adapter).chat_templates == {"default": "1"}


def test_the_fingerprint_follows_all_that_decides_the_tokens(tmp_path):
    first = tokenizer_for(tmp_path / "a")
    stored = json.loads(json.dumps(first.chat_templates))
    edited = write_tokenizer(tmp_path / "b", TEMPLATE + " ")
    assert load_tokenizer(edited, chat_template=stored).fingerprint == first.fingerprint
    others = [
        load_tokenizer(edited),
        load_tokenizer(edited, chat_template=stored | {"tool_use": "1"}),
        load_tokenizer(edited, chat_template=stored | {"tool_use": "2"}),
        tokenizer_for(tmp_path / "c", added=["word"]),
        tokenizer_for(tmp_path / "d", eos_token="<|tool|>"),
    ]
    assert len({tokenizer.fingerprint for tokenizer in [first, *others]}) == 6


def test_a_checkpoints_code_does_not_run(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="--trust-remote-code"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_kimis_tokenizer_needs_no_code(tmp_path, monkeypatch):
    """Its files are a tiktoken vocabulary, and code that holds the pattern. tiktoken judges."""
    import tiktoken

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    text = "camelCase HTTPServer's 12345 中文and日本語です é\n\n  x/y\r\n"
    pairs = sorted({text.encode()[n : n + 2] for n in range(len(text.encode()) - 1)})
    ranks = {x: n for n, x in enumerate([bytes([n]) for n in range(256)] + pairs)}
    lines = (f"{base64.b64encode(x).decode()} {n}\n" for x, n in ranks.items())
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    special = {"<|start|>": len(ranks), "<|end|>": len(ranks) + 2}
    config = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "<|end|>"}
    config["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    config["added_tokens_decoder"] = {n: {"content": x} for x, n in special.items()}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("{{ tools | tojson }}" + TEMPLATE)
    (tmp_path / "config.json").write_text('{"model_type": "kimi_linear"}')

    tokenizer = load_tokenizer(tmp_path)
    judge = tiktoken.Encoding(
        "", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    assert tokens_of(tokenizer, Text(text)) == [*judge.encode(text), special["<|end|>"]]
    assert ranks[b"lC"] not in tokens_of(tokenizer, Text(text))  # Llama's pattern would join them.
    (chat,) = marked(tokenizer, Chat(turns("a", "b"), [{"z": 1, "a": 2}]))
    assert chat.startswith('[{"a": 2, "z": 1}]<|start|>') and chat.endswith("«b<|end|>»")

    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    with pytest.raises(ValueError, match="--trust-remote-code"):
        load_tokenizer(tmp_path)


def test_a_checkpoint_without_a_tokenizer(tmp_path):
    (write_tokenizer(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match="has no tokenizer"):
        load_tokenizer(tmp_path)
