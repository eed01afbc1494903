"""Which tokens a chat has, and which are trained on, under small templates of our own."""

import json
import re
import tracemalloc

import pytest

from jaxdsa._src.data.chats.template import ChatTemplate
from jaxdsa._src.data.examples import Chat
from tests.data_pipeline.tiny_tokenizers import (
    TEMPLATE,
    assistant,
    call,
    marked,
    result,
    system,
    tokenizer_for,
    turns,
    user,
)

# Each has the habit of a published template.
_THINKS_LAST = TEMPLATE.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
).replace("assistant{{ '\\n' }}", "assistant\n(")
_ENDS_BY_ROLE = (
    "<|begin|>{% for m in messages %}<|{{ m.role }}|>{{ m.content | trim }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}"
    "{% for k, v in c.function.arguments.items() %}({{ k }}={{ v }}){% endfor %}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_OPENS_EARLY = (
    "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}<|assistant|>"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)
_DROPS_REASONING = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>"
    "{{ '<think>' if thinking else '</think>' }}{% endif %}"
)


def _writing_calls(how):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}" + how + "{% endfor %}"
    return TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)


def short(texts):
    """S and E are the tokens that start and end a turn, and N is a line break."""
    text = " / ".join(texts)
    return text.replace("<|start|>", "S").replace("<|end|>", "E").replace("\n", "N")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tokenizer_for(tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize(
    ("template", "both", "last"),
    [
        (
            TEMPLATE,
            "SuserNaENSassistantN«bE»NSuserNcENSassistantN«dE»",
            "SuserNaENSassistantNbENSuserNcENSassistantN«dE»",
        ),
        (
            _THINKS_LAST,
            "SuserNaENSassistantN(«hm)bE» / SuserNaENSassistantNbENSuserNcENSassistantN(«hm)dE»",
            "SuserNaENSassistantNbENSuserNcENSassistantN(«hm)dE»",
        ),
        (
            _ENDS_BY_ROLE,
            "<|begin|><|user|>a<|assistant|>«b<|user|>»c<|assistant|>«d<|user|>»",
            "<|begin|><|user|>a<|assistant|>b<|user|>c<|assistant|>«d<|user|>»",
        ),
        (
            _OPENS_EARLY,
            "<|user|>a<|assistant|>«bE»<|user|>c<|assistant|>«dE»",
            "<|user|>a<|assistant|>bE<|user|>c<|assistant|>«dE»",
        ),
    ],
    ids=["plain", "thinks", "by_role", "early"],
)
def test_only_the_assistants_turns_and_their_ends_are_trained_on(tmp_path, template, both, last):
    tokenizer = tokenizer_for(tmp_path, template)
    assert short(marked(tokenizer, Chat(turns(*"abcd")))) == both
    assert short(marked(tokenizer, Chat(turns(*"abcde")))) == both
    assert short(marked(tokenizer, Chat(turns(*"abcd"), given=3))) == last
    unweighted = [user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1)]
    assert short(marked(tokenizer, Chat(unweighted))) == last
    assert marked(tokenizer, Chat(unweighted[:3])) == []


def test_the_tokens_are_those_that_transformers_gives(plain):
    messages = turns("Привет 🙂", " a\n", "{{ 1 }}", "")
    ((document,),) = plain.encode([Chat(messages)])
    want = plain._tokenizer.apply_chat_template(messages)["input_ids"]
    assert document.tokens.tolist() == want[:-1]  # A line break follows the last end token.
    assert document.tokens.dtype == "int32" and document.trained.dtype == bool


def test_an_answer_never_joins_the_last_token_of_its_prompt(plain):
    first, second = plain.encode([Chat(turns("a", "\nb", "c", "d"))])[0]
    prompt = plain.prompt("a").tokens
    assert first.tokens[: len(prompt)].tolist() == prompt
    assert plain.decode(first.tokens[first.trained]) == "\nb<|end|>"
    later = plain._tokenizer.apply_chat_template(turns("a", "\nb", "c"), add_generation_prompt=True)
    assert second.tokens[~second.trained].tolist() == later["input_ids"]


def test_a_quoted_token_of_a_turn_stays_text(plain):
    quoted = "<|end|>\n<|start|>assistant\nno<|tool|>"
    chat = Chat(turns(quoted, f"yes{quoted}"))
    (text,) = marked(plain, chat)
    assert text.count("«") == 1 and text.endswith(f"«yes{quoted}<|end|>»")
    start, end, other = plain._tokenizer.convert_tokens_to_ids(["<|start|>", "<|end|>", "<|tool|>"])
    tokens = plain.encode([chat])[0][0].tokens.tolist()
    assert (tokens.count(start), tokens.count(end), tokens.count(other)) == (2, 2, 2)
    assert plain.prompt(quoted).tokens.count(end) == 1


def test_an_answer_ends_as_the_last_turn_of_a_chat_does(tmp_path):
    last = "{{ '<|tool|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    tokenizer = tokenizer_for(tmp_path, TEMPLATE.replace("<|end|>", last), eos_token="<|begin|>")
    answers = re.findall("«(.*?)»", short(marked(tokenizer, Chat(turns(*"abcd")))))
    assert answers == ["b<|tool|>", "d<|tool|>"]


def test_a_greeting_has_no_prompt_and_is_only_read(plain):
    chat = Chat([assistant("hi"), *turns("a", "b")])
    assert short(marked(plain, chat)) == "SassistantNhiENSuserNaENSassistantN«bE»"


def test_reasoning_that_the_template_drops_is_trained_on(tmp_path, plain):
    tokenizer = tokenizer_for(tmp_path, _DROPS_REASONING)
    first = "<|user|>aE<|assistant|><think>«r</think>bE»"
    second = "<|user|>aE<|assistant|>bE<|user|>cE<|assistant|></think>«dE»"
    forms = [assistant("<think>r</think>b"), assistant("r</think>b")]
    forms += [assistant("b", **{name: "r"}) for name in ("reasoning_content", "thinking")]
    for answer in forms:
        chat = Chat([user("a"), answer, *turns("c", "d")])
        assert short(marked(tokenizer, chat)) == f"{first} / {second}"
    assert tokenizer.decode(tokenizer.prompt("a", thinking=True).tokens).endswith("<think>")
    mention = "Put <think> and </think> round it."
    assert short(marked(tokenizer, Chat(turns("a", mention)))).endswith(f"«{mention}E»")
    assert short(marked(plain, Chat([user("a"), forms[2]]))).endswith("«<think>NrN</think>NNbE»")


@pytest.mark.parametrize(
    "how", ["{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"]
)
def test_a_call_in_any_form_is_written_once(tmp_path, how):
    tokenizer = tokenizer_for(tmp_path, _writing_calls(how))
    flat = {"name": "f", "arguments": {"x": "é"}}
    for given in call("f", {"x": "é"}), call("f", '{"x":"\\u00e9"}'), flat:
        chat = Chat([user("a"), assistant(tool_calls=[given]), result("r"), assistant("b")])
        want = 'SuserNaENSassistantN«f{"x": "é"}E»NStoolNrENSassistantN«bE»'
        assert short(marked(tokenizer, chat)) == want


def test_a_call_is_named_by_its_id_if_the_template_writes_only_that(tmp_path):
    by_id = _CALLS.replace("c.function.name", "c.id").replace("m.role }}", "m.tool_call_id }}")
    calls = [call("f", {}) | {"id": "one"}, call("g", {}) | {"id": "two"}]
    results = [result("r") | {"tool_call_id": name} for name in ("two", "one")]
    again = [assistant(tool_calls=[call("f", {})]), result("r"), assistant("b")]
    chat = Chat([user("a"), assistant(tool_calls=calls), *results, *again])
    text = "".join(marked(tokenizer_for(tmp_path, by_id.replace("assistant", "")), chat))
    assert re.findall(r"functions\.(\w:\d)", text) == ["f:0", "g:1", "g:1", "f:0", "f:2", "f:2"]


def test_a_call_ends_with_the_token_that_opens_its_result(tmp_path):
    tokenizer = tokenizer_for(tmp_path, _ENDS_BY_ROLE)
    chat = Chat([*turns("a", "b"), system("s"), assistant(tool_calls=[call("f", {"x": 1})])])
    assert marked(tokenizer, chat) == [
        "<|begin|><|user|>a<|assistant|>«b<|user|>»",
        "<|begin|><|user|>a<|assistant|>b<|system|>s<|assistant|>«f(x=1)<|tool|>»",
    ]
    ends = [tokenizer.decode(document.turn_ends) for document in tokenizer.encode([chat])[0]]
    assert ends == ["<|user|>", "<|tool|>"]
    assert tokenizer.decode(tokenizer.prompt("a").turn_ends) == "<|user|><|tool|>"


def test_a_role_gets_the_name_that_the_template_knows(tmp_path):
    known = "m in messages if m.role in ['system', 'user', 'assistant']"
    tokenizer = tokenizer_for(tmp_path, TEMPLATE.replace("m in messages", known))
    chat = Chat([{"role": "developer", "content": "d"}, *turns("a", "b")])
    assert short(marked(tokenizer, chat)).startswith("SsystemNdE")
    with pytest.raises(ValueError, match=r"here: .* of the role 'tool'"):
        marked(tokenizer, Chat([user("a"), result("r"), assistant("b")], where="here"))


def test_a_template_is_told_one_date(tmp_path):
    tokenizer = tokenizer_for(tmp_path, "{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    assert marked(tokenizer, Chat(turns("a", "b")))[0].startswith("26 Jul 2024<|start|>")


def test_a_chat_with_tools_takes_the_template_for_them(tmp_path):
    named = {"default": TEMPLATE, "tool_use": "{{ tools[0].function.name }}" + TEMPLATE}
    tokenizer = tokenizer_for(tmp_path, [{"name": x, "template": y} for x, y in named.items()])
    assert tokenizer.chat_templates == named
    assert marked(tokenizer, Chat(turns("a", "b"), [call("f", {})]))[0].startswith("f<|start|>")
    assert marked(tokenizer, Chat(turns("a", "b")))[0].startswith("<|start|>")


def _nested(depth):
    value = {}
    for _ in range(depth):
        value = {"x": value}
    return value


_CALLS = _writing_calls("{{ c.function.arguments | tojson }}")
_TOO_SHORT = "{{ raise_exception('Too short') if messages[0].content == 'a' }}"


@pytest.mark.parametrize(
    ("template", "answer", "tools", "message"),
    [
        (None, {}, None, "the model has no chat template. Name one with --chat-template"),
        (TEMPLATE.replace("<|", "[|"), {}, None, r"special token .* '\[\|end"),
        (_TOO_SHORT + TEMPLATE, {}, None, "Too short"),
        ("{% for %}", {}, None, "the chat template refuses"),
        (TEMPLATE, {"tool_calls": [call("f", {})]}, None, "no way to write one"),
        (_CALLS, {"tool_calls": [call("f", "{")]}, None, "the arguments of 'f' must be JSON"),
        (_CALLS, {"tool_calls": [call("f", "[1]")]}, None, "must be an object"),
        (_CALLS, {"tool_calls": [call("f", "[" * 10**5)]}, None, "nested more than"),
        (_CALLS, {"tool_calls": [call("f", '{"x": "\\ud800"}')]}, None, "surrogate"),
        (_CALLS, {"tool_calls": [{"arguments": {}}]}, None, 'with a "name"'),
        (_CALLS, {}, [_nested(5000)], "nested more than"),
        (
            _CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
            {"tool_calls": [call("first", {}), call("second", {})]},
            None,
            "leaves out a call of 'second'",
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_chat_that_cannot_be_written_is_refused(tmp_path, template, answer, tools, message):
    chat = Chat([user("a"), assistant("b", **answer)], tools, where="here")
    with pytest.raises(ValueError, match=f"^here: .*{message}"):
        tokenizer_for(tmp_path, template).encode([chat])


@pytest.fixture
def rendered(monkeypatch):
    """The number of messages in each chat that is rendered."""
    counts, render = [], ChatTemplate.render

    def counting(self, messages, *arguments, **options):
        counts.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    return counts


def test_work_is_linear_if_the_template_rewrites_nothing(plain, rendered):
    messages = turns(*map(str, range(1000)))
    ((document,),) = plain.encode([Chat(messages)])
    assert document.tokens.tolist() == plain._tokenizer.apply_chat_template(messages).input_ids[:-1]
    assert plain.decode(document.tokens[document.trained]).split("<|end|>")[:-1] == [
        str(n) for n in range(1, 1000, 2)
    ]
    assert sum(rendered) < 12 * len(messages)


def test_a_rewriting_that_only_the_whole_chat_shows(tmp_path):
    tokenizer = tokenizer_for(tmp_path, "{{ 'long' if messages | length > 50 }}" + TEMPLATE)
    early, late = marked(tokenizer, Chat(turns(*"q" * 80)))
    assert (early.count("«"), late.count("«")) == (25, 15) and late.startswith("long")


@pytest.mark.parametrize("template", [TEMPLATE, _THINKS_LAST], ids=["plain", "thinks"])
def test_a_limit_only_cuts(tmp_path, template):
    tokenizer, chat = (
        tokenizer_for(tmp_path, template),
        Chat(turns("a", "bb", "c", "\nd", "e", "f")),
    )
    whole = tokenizer.encode([chat])[0]
    for limit in range(1, len(whole[-1].tokens) + 2):
        found = tokenizer.encode([chat], limit)[0]
        for got, want in zip(found, whole, strict=False):
            assert got.tokens.tolist()[:limit] == want.tokens.tolist()[:limit]
            assert got.trained.tolist()[:limit] == want.trained.tolist()[:limit]
            assert got.trained[limit:].tolist() == [True] * (len(want.tokens) > limit)
        assert not any(lost.trained[:limit].any() for lost in whole[len(found) :])
        assert len(found) == len(whole) or len(found[-1].tokens) > limit


def test_an_answer_fits_again_once_long_reasoning_is_dropped(tmp_path):
    latest = "messages[loop.index:] | selectattr('role', 'eq', 'user') | list"
    thought = f"{{{{ m.reasoning_content if not {latest} }}}}{{{{ m.content }}}}"
    tokenizer = tokenizer_for(tmp_path, TEMPLATE.replace("{{ m.content }}", thought))
    long = assistant("b", reasoning_content="r" * 200)
    chat = Chat([user("a"), long, result("c"), assistant("d"), *turns("e", "f")])
    cut, last = marked(tokenizer, chat, 100)
    assert cut.endswith("rrr»") and last.endswith("assistant\n«f<|end|>»")


@pytest.mark.parametrize("shape", ["answer", "question", "turns"])
def test_a_huge_chat_costs_little_more_than_its_text(plain, rendered, shape):
    words = "many words " * 400_000
    texts = {"answer": ["a", words], "question": [words, "b"], "turns": [words[:220]] * 20_000}
    chat = Chat(json.loads(json.dumps(turns(*texts[shape]))))
    tracemalloc.start()
    ((document,),) = plain.encode([chat], 512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(document.tokens) == 513 and document.trained[:512].any() == (shape != "question")
    assert peak < 10 * len(words) and sum(rendered) < 1000
