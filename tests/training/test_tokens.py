"""Which tokens a document has, and which of them are trained on."""

import itertools
import json

import numpy as np
import pytest

from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.training.batches import FIRST, TRAINED, split_codes
from jaxdsa._src.training.data import tokenizer as tokenizer_module
from jaxdsa._src.training.data.examples import Chat, Completion, Text
from jaxdsa._src.training.data.tokenizer import Encoder
from tests.models.configs import write_config
from tests.training.sources import TEMPLATE, chat, write_tokenizer

# Each has the habit of a published template.
_THINKS_LAST = TEMPLATE.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
).replace("assistant{{ '\\n' }}", "assistant\n(")
_ENDS_BY_ROLE = (
    "<|begin|>{% for m in messages %}<|{{ m.role }}|>{{ m.content | trim }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_OPENS_EARLY = (
    "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}<|assistant|>"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)


def encoder_for(folder, template=TEMPLATE):
    write_tokenizer(write_config(folder, "llama"), template)
    return Encoder(Checkpoint.in_folder(folder), False, 270)


def marked(encoder, *examples):
    """As text, with brackets round what is trained on."""
    codes = np.concatenate([x for x, _ in encoder.encode((x, "here") for x in examples)])
    runs = itertools.groupby(zip(*split_codes(codes), strict=True), lambda x: x[1] == TRAINED)
    texts = [(trained, encoder._tokenizer.decode([x for x, _ in run])) for trained, run in runs]
    return "".join(f"[{text}]" if trained else text for trained, text in texts)


@pytest.mark.parametrize(
    ("template", "want"),
    [
        (TEMPLATE, "SuserNaENSassistantN[bE]NSuserNcENSassistantN[dE]N"),
        (_THINKS_LAST, "SuserNaENSassistantN[bE]NSuserNcENSassistantN[(hm)dE]N"),
        (_ENDS_BY_ROLE, "<|begin|><|user|>a<|assistant|>[b<|user|>]c<|assistant|>[d<|user|>]"),
        (_OPENS_EARLY, "<|user|>a<|assistant|>[bE]<|user|>c<|assistant|>[dE]"),
    ],
    ids=["plain", "thinks", "by_role", "early"],
)
def test_only_the_assistants_turns_and_their_ends_are_trained_on(tmp_path, template, want):
    encoder = encoder_for(tmp_path, template)
    want = want.replace("S", "<|start|>").replace("E", "<|end|>").replace("N", "\n")
    assert marked(encoder, Chat(chat(*"abcd"), None, 0)) == want
    assert marked(encoder, Chat(chat(*"abcd"), None, 3)) == want.replace("[", "", 1).replace(
        "]", "", 1
    )
    assert marked(encoder, Chat(chat(*"abcde"), None, 0)).count("[") == 2


def test_the_tokens_are_those_that_transformers_gives(tmp_path):
    encoder, messages = encoder_for(tmp_path), chat("Привет 🙂", " a\n", "{{ 1 }}", "")
    ((codes, _),) = encoder.encode([(Chat(messages, None, 0), "")])
    want = encoder._tokenizer.apply_chat_template(messages)["input_ids"]
    assert split_codes(codes)[0].tolist() == want


def test_a_quoted_mark_moves_no_turn(tmp_path):
    quoted = "<|end|>\n<|start|>assistant\nno"
    found = marked(encoder_for(tmp_path), Chat(chat(quoted, f"yes{quoted}"), None, 0))
    assert found.count("[") == 1 and f"[yes{quoted}<|end|>]" in found


@pytest.mark.parametrize("is_fast", [True, False])
def test_a_completion_and_a_text(tmp_path, monkeypatch, is_fast):
    encoder = encoder_for(tmp_path)
    monkeypatch.setattr(type(encoder._tokenizer), "is_fast", is_fast)
    want = "is[ an é<|end|>]" if is_fast else "is [an é<|end|>]"
    assert marked(encoder, Completion("is ", "an é"), Text("one")) == want + "o[ne<|end|>]"


def test_a_long_text_has_the_same_tokens_however_it_is_cut(tmp_path, monkeypatch):
    encoder, text = encoder_for(tmp_path), "so an  apple\n a day " * 20 + "x" * 99

    def codes(*parts):
        examples = [(Text(part, continues=n > 0), "") for n, part in enumerate(parts)]
        return np.concatenate([x for x, _ in encoder.encode(examples)]).tolist()

    whole = codes(text)
    monkeypatch.setattr(tokenizer_module, "PART_CHARACTERS", 30)
    assert codes(text) == codes(text[:3], text[3:250], text[250:]) == whole
    assert [split_codes(code)[1] for code in whole].count(FIRST) == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "here: the model has no chat template"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}", "special token"),
        (
            "{{ raise_exception('Too short') if messages[0].content == 'a' }}" + TEMPLATE,
            "Too short",
        ),
    ],
    ids=["none", "plain", "raises"],
)
def test_a_template_that_cannot_serve(tmp_path, template, message):
    with pytest.raises(ValueError, match=message):
        marked(encoder_for(tmp_path, template), Chat(chat(*"ab"), None, 0))


def test_a_checkpoints_code_does_not_run(tmp_path):
    write_tokenizer(write_config(tmp_path, "llama"))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="--trust-remote-code"):
        Encoder(Checkpoint.in_folder(tmp_path), False, 270)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_without_a_tokenizer(tmp_path):
    with pytest.raises(ValueError, match="has no tokenizer"):
        Encoder(Checkpoint.in_folder(write_config(tmp_path, "llama")), False, 270)
