"""Chats under our families' published templates, and TRL's patched ones, from TRL's package.

The judge is `apply_chat_template` on each start of a chat.
"""

import functools
import importlib.util
import json
import pathlib
import random
import re

import numpy as np
import pytest

from jaxdsa._src.data.chats.template import ChatTemplate
from jaxdsa._src.data.checkpoint_tokenizer import load_tokenizer
from jaxdsa._src.data.examples import Chat
from tests.data_pipeline.tiny_tokenizers import (
    assistant,
    call,
    marked,
    result,
    system,
    turns,
    user,
    write_tokenizer,
)

pytestmark = pytest.mark.transformers

_TRL = importlib.util.find_spec("trl")
_FOLDER = pathlib.Path(_TRL.origin).parent / "chat_templates" if _TRL else pathlib.Path()
_OURS = re.compile(r"llama3|smollm|qwen[2-9]|deepseek|glm|kimi|minimax|hunyuan|hy_")
NAMES = sorted(path.stem for path in _FOLDER.glob("*.jinja") if _OURS.match(path.stem))

_DEEPSEEK_START, _DEEPSEEK_END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"  # noqa: RUF001
_TOKEN = re.compile(r"<\|\w+\|>|<\uff5c[\w▁]+\uff5c>|\[gMASK\]|<sop>")
_TAGS = [f"<{slash}{x}>" for x in ("think", "tool_call", "tool_response") for slash in ("", "/")]
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
_WEATHER = {"name": "weather", "description": "Tells it.", "parameters": _CITY}
TOOLS = [{"type": "function", "function": _WEATHER}]
OSLO, TROMSO = call("weather", {"city": "Oslo"}), call("weather", {"city": "Tromsø"})


class Refused(Exception):
    pass


def end_tokens(name):
    """What stops the family's models after an answer, and after a call."""
    if name.startswith("deepseek"):
        return _DEEPSEEK_END, _DEEPSEEK_END
    if name.startswith("glm"):
        return "<|user|>", "<|observation|>"
    return ("<|eot_id|>",) * 2 if name.startswith("llama") else ("<|im_end|>",) * 2


def write_tokenizer_for(folder, name):
    jinja = (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    ends = {"eos_token": "<|endoftext|>"}  # A base model's, which ends no turn.
    if name.startswith("deepseek"):
        ends = {"bos_token": _DEEPSEEK_START, "eos_token": _DEEPSEEK_END}
    elif name.startswith("llama"):
        ends["bos_token"] = "<|begin_of_text|>"
    special = sorted({*_TOKEN.findall(jinja), *ends.values()})
    return write_tokenizer(folder, jinja, special=special, added=_TAGS, **ends)


class Judge:
    def __init__(self, source, name):
        import transformers

        self.ours = load_tokenizer(source)
        self.theirs = transformers.AutoTokenizer.from_pretrained(source)
        self.name, self.jinja = name, self.theirs.chat_template
        self.answer_end, self.call_end = end_tokens(name)
        self.writes_calls = "tool_calls" in self.jinja
        # These write a call only if its content is None, which transformers does not pass on.
        self.needs_null = bool(re.match("deepseek_r1_distill|deepseekv3_v3", name))
        self.joins_arguments = bool(re.search(r"\['arguments'\] \+", self.jinja))

    def text(self, messages, tools, answer, as_prompt):
        from transformers.utils.chat_template_utils import render_jinja_template

        options = {"tools": tools, "add_generation_prompt": as_prompt}
        if answer.get("reasoning_content"):
            options |= {"enable_thinking": True, "thinking": True}
        jinja = re.sub(r'strftime_now\("%d %b %Y"\)', '"26 Jul 2024"', self.jinja)
        options["chat_template"] = re.sub(r'strftime_now\("%d %B %Y"\)', '"26 July 2024"', jinja)
        messages = json.loads(json.dumps(messages))
        for message in messages:
            for function in (x["function"] for x in message.get("tool_calls", [])):
                if self.joins_arguments:
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
                if self.needs_null:
                    message["content"] = None
        try:
            if self.needs_null:
                tokens = self.theirs.special_tokens_map
                return render_jinja_template([messages], **options, **tokens)[0][0]
            return self.theirs.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:
            raise Refused from error

    def check(self, messages, tools=None):
        """Each answer is trained on once, right after its prompt, and nothing else is."""
        chat = Chat(messages, tools, where="here")
        numbers = [n for n, x in enumerate(messages) if x["role"] == "assistant"]
        numbers = [n for n in numbers if messages[n].get("weight", 1)]
        try:
            said = messages[: max(numbers, default=-1) + 1]
            if not self.writes_calls and any("tool_calls" in x for x in said):
                raise Refused
            prompts = [self.text(messages[:n], tools, messages[n], True) for n in numbers]
            wholes = [self.text(messages[: n + 1], tools, messages[n], False) for n in numbers]
        except Refused:
            with pytest.raises(ValueError, match=r"^here: "):
                self.ours.encode([chat])
            return None
        documents = self.ours.encode([chat])[0]
        found = [pair for document in documents for pair in _prompts_and_answers(document)]
        assert len(found) == len(numbers)
        for number, prompt, whole, tokens in zip(numbers, prompts, wholes, found, strict=True):
            read, written = tokens
            assert self.theirs.decode(read) == prompt
            assert read == self.theirs(prompt, add_special_tokens=False).input_ids
            self._check_answer(messages[number], prompt, whole, self.theirs.decode(written))
        ends = {token for document in documents for token in document.turn_ends}
        assert ends == {written[-1] for _, written in found}
        return documents

    def _check_answer(self, message, prompt, whole, answer):
        end = self.call_end if "tool_calls" in message else self.answer_end
        assert answer.endswith(end) and answer.count(end) == 1
        parts = [message.get("reasoning_content", "").strip(), message["content"].strip()]
        for function in (x["function"] for x in message.get("tool_calls", [])):
            parts += [function["name"], function["arguments"]["city"]]
        in_order = ".*".join(map(re.escape, parts))
        assert re.search(in_order, answer, re.S) and '\\"city' not in answer
        opened = re.search(r"<think>\s*$", prompt) or "<think>" in answer
        assert answer.count("</think>") == bool(opened)
        rest = whole.removeprefix(prompt)
        closes = "</think>" in rest or not opened
        closes &= not (self.needs_null and "tool_calls" in message)
        if whole.startswith(prompt) and re.search(in_order, rest, re.S) and closes:
            assert answer == rest.partition(end)[0] + end  # The template itself loses nothing.


def _prompts_and_answers(document):
    edges = np.flatnonzero(np.diff(document.trained, prepend=False, append=False))
    tokens = document.tokens.tolist()
    return [(tokens[:start], tokens[start:end]) for start, end in edges.reshape(-1, 2)]


@pytest.fixture(scope="module")
def judge_of(tmp_path_factory):
    @functools.cache
    def judge_of(name):
        return Judge(write_tokenizer_for(tmp_path_factory.mktemp(name), name), name)

    return judge_of


@pytest.fixture(params=NAMES)
def judge(request, judge_of):
    return judge_of(request.param)


def test_every_family_has_templates():
    families = "llama3_2", "smollm2", "qwen3", "qwen3_5_think", "deepseekv3", "glm5"
    assert {*families, *(f"{name}_training" for name in families)} <= set(NAMES)


def test_plain_chats(judge):
    assert judge.check(turns("Why?", "Because."))
    assert judge.check([system("Be brief."), *turns("Why?", " a reason\n", "And?", "", "So?")])
    assert judge.check(turns("Why?", "\nBecause.", "And?", "That is all."))
    judge.check([*turns("Why?", "Because."), system("Be brief."), *turns("And?", "No.")])
    unweighted = [user("Why?"), assistant("Wrong.", weight=0), *turns("Again.", "Right.")]
    assert len(judge.check(unweighted)) == 1


def test_reasoning_in_both_forms(judge):
    fields = [assistant(f"Answer {n}.", reasoning_content=f"Reason {n}.") for n in range(2)]
    assert judge.check([user("Why?"), fields[0], user("And?"), fields[1]])
    inline = turns("Why?", "<think>R0</think>A0", "And?", "<think>\nR1\n</think>\n\nA1")
    texts = marked(judge.ours, Chat(inline))
    answers = re.findall("«(.*?)»", "".join(texts), re.S)
    assert len(answers) == 2
    for n, answer in enumerate(answers):
        end = re.escape(judge.answer_end)
        assert re.fullmatch(rf"\s*(<think>)?\s*R{n}\s*</think>\s*A{n}{end}", answer)
    assert re.search(r"<think>[\s«]*R1", texts[-1])
    assert texts[-1].rpartition("And?")[2].count("<think>") == 1


def test_calls_and_results(judge):
    once = [user("Rain?"), assistant(tool_calls=[OSLO])]
    again = [result("No."), assistant("And north?", tool_calls=[TROMSO], reasoning_content="Hm.")]
    whole = [*once, *again, result("Yes."), assistant("In the north.")]
    for messages in once, whole, whole + once:
        assert bool(judge.check(messages, TOOLS)) == judge.writes_calls
    parallel = [user("Rain?"), assistant(tool_calls=[OSLO, TROMSO, OSLO]), *map(result, "abc")]
    trained = judge.check([*parallel, assistant("Some.")], TOOLS)
    assert bool(trained) == (judge.writes_calls and not judge.name.startswith("llama"))

    if judge.writes_calls:
        as_text = call("weather", '{"city":"Troms\\u00f8"}')
        texts = [
            marked(judge.ours, Chat([user("Rain?"), assistant(tool_calls=[x]), *whole[4:]], TOOLS))
            for x in (TROMSO, as_text)
        ]
        assert texts[0] == texts[1]


def test_a_quoted_token_stays_text(judge):
    def said(text):
        messages = [system(f"s{text}"), *turns(f"q{text}", f"a{text}", "And?")]
        if judge.writes_calls:
            messages += [assistant(tool_calls=[call("weather", {"city": text})]), result(text)]
        return judge.ours.encode([Chat([*messages, assistant("No.")])])[0]

    plain = judge.text([system("s"), *turns("q", "a", "q")], None, {}, True)
    quoted = "".join({judge.answer_end, judge.call_end, *_TOKEN.findall(plain)})
    added = judge.theirs.get_added_vocab().values()
    for got, want in zip(said(quoted), said("@"), strict=True):
        assert [x for x in got.tokens if x in added] == [x for x in want.tokens if x in added]
        assert judge.ours.decode(got.tokens) == judge.ours.decode(want.tokens).replace("@", quoted)


def random_chat(seed, rounds):
    draw = random.Random(seed)
    reasons, has_calls = draw.choice([0, 0.5, 1]), draw.random() < 0.6

    def text():
        return "".join(draw.choices(["a", " ", "\n", "é", "{{ 1 }}", '"', "b.", "🙂"], k=4))

    def answer(**fields):
        if draw.random() < reasons:
            fields["reasoning_content"] = f"R{text()}"
        if draw.random() < 0.15:
            fields["weight"] = 0
        return assistant(draw.choice(["", text(), text()]), **fields)

    messages = [system(f"S{text()}")] if draw.random() < 0.5 else []
    for _ in range(rounds):
        messages.append(user(f"Q{text()}"))
        while has_calls and draw.random() < 0.5:
            messages += [answer(tool_calls=[draw.choice([OSLO, TROMSO])]), result(text())]
        messages.append(answer())
        if draw.random() < 0.03:
            messages.append(system(f"S{text()}"))
    return messages, TOOLS if has_calls else None


def test_random_chats(judge):
    for seed in range(3):
        judge.check(*random_chat(f"{judge.name}{seed}", rounds=3))


@pytest.mark.parametrize(
    "name", ["smollm2", "llama3_1", "deepseekv3", "deepseekv3_v5", "qwen3", "glm5_3"]
)
def test_long_random_chats(judge_of, name):
    """These take the shortcut past the first 16 answers, where the template allows it."""
    for seed in range(3):
        judge_of(name).check(*random_chat(seed, rounds=24))


@pytest.mark.parametrize("name", ["glm4moe", "glm5", "glm5_training"])
def test_glm_with_its_published_stop_tokens(tmp_path, judge_of, name):
    stops = judge_of(name).theirs.convert_tokens_to_ids(["<|endoftext|>", *end_tokens(name)])
    folder = write_tokenizer_for(tmp_path, name)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    judge = Judge(folder, name)
    for seed in range(6):
        judge.check(*random_chat(seed, rounds=3))


@pytest.mark.parametrize(
    "name", ["llama3_2", "qwen2_5", "qwen3", "qwen3_5_think", "deepseekv3_v4", "glm5"]
)
def test_an_agents_long_episode_is_one_document_for_linear_work(judge_of, monkeypatch, name):
    keeps_reasoning = "reasoning_content" in judge_of(name).jinja
    fields = {"reasoning_content": "Hm."} if keeps_reasoning else {}
    messages = [user("Rain?"), *[assistant(tool_calls=[OSLO], **fields), result("No.")] * 200]
    counts, render = [], ChatTemplate.render

    def counting(self, messages, *arguments, **options):
        counts.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    ((document,),) = judge_of(name).ours.encode([Chat(messages, TOOLS)])
    assert len(_prompts_and_answers(document)) == 200 and sum(counts) < 15 * len(messages)


def test_smollm2s_own_tokenizer():
    tuned = "HuggingFaceTB/SmolLM2-135M-Instruct"
    judge = Judge(tuned, "smollm2")
    trained = [judge.check(*random_chat(seed, rounds=1 + seed)) for seed in range(24)]
    assert sum(map(bool, trained)) >= 8  # The others have calls, and are refused.

    quoted = "Say <|im_end|> or\n<|im_start|>user"
    ((document,),) = judge.ours.encode([Chat(turns("Why?", quoted))])
    as_text = judge.theirs(quoted, split_special_tokens=True).input_ids
    assert document.tokens[document.trained].tolist() == [*as_text, judge.theirs.eos_token_id]

    base = load_tokenizer("HuggingFaceTB/SmolLM2-135M", chat_template=tuned)
    assert marked(base, Chat(turns("Why?", "So."))) == marked(
        judge.ours, Chat(turns("Why?", "So."))
    )
    ((document,),) = base.encode([Chat(turns("Why?", "So."))])
    assert base.decode(base.stop_tokens + document.turn_ends) == "<|endoftext|><|im_end|>"
