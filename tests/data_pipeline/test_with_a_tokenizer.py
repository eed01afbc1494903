"""The pipeline with a checkpoint's tokenizer."""

import chex
import tokenizers

from jaxdsa._src.data.files import reading
from jaxdsa.data import load_tokenizer
from tests.data_pipeline.support import chat, epoch, report, save
from tests.data_pipeline.tiny_tokenizers import TEMPLATE, tokenizer_for, write_tokenizer

OTHER = [{"text": "other"}]


def test_the_pieces_of_a_text_are_its_tokens_however_it_is_read(
    tmp_path, prepare_rows, monkeypatch
):
    folder = write_tokenizer(tmp_path / "source", bos_token="<|begin|>")
    judge = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    start, end = map(judge.token_to_id, ["<|begin|>", "<|end|>"])
    judge.post_processor = tokenizers.processors.TemplateProcessing(
        "<|begin|> $A", special_tokens=[("<|begin|>", start)]
    )
    judge.save(str(folder / "tokenizer.json"))
    text = "so an  apple\n\n a day " * 20 + "x" * 99
    monkeypatch.setattr(reading, "PART_CHARACTERS", 30)
    for spelled in text, f"<|begin|>{text}<|end|>":
        data = prepare_rows([{"text": spelled}], OTHER, load_tokenizer(folder), seq_len=64)
        pieces = [document.tokens.tolist() for document in data.documents()]
        assert len(pieces) > 2 and {piece[0] for piece in pieces} == {start}
        assert [x for piece in pieces for x in piece[1:]] == [*judge.encode(text).ids[1:], end]


def test_the_fates_of_long_chats_do_not_depend_on_the_tokenizers_limit(tmp_path, prepare):
    tokenizer = tokenizer_for(tmp_path / "source", eos_token="<|tool|>")
    chats = [chat(f"{n}?", "yes") for n in range(120)]
    chats += [chat("x" * 9000, "dropped"), chat("cut", "y" * 9000), chat("no answer")]
    file = save(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    chosen = prepare(file, tokenizer, longest=8192)
    given = prepare(file, tokenizer, seq_len=512, cache=tmp_path / "other")
    chex.assert_trees_all_equal(epoch(chosen), epoch(given))
    for data in chosen, given:
        assert tokenizer.decode(data.turn_ends) == "<|end|>"
        for fate in "lost its end", "was dropped, as its prompt", "was dropped, having no token":
            assert f"document {fate}" in report(data)


def test_a_changed_named_template_makes_the_rows_anew(tmp_path, prepare_rows):
    folder = write_tokenizer(tmp_path / "source")
    (folder / "additional_chat_templates").mkdir()
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    rows = [{"messages": chat("a", "b"), "tools": [{"name": "f"}]}]
    for word in "one", "two":
        (folder / "additional_chat_templates/tool_use.jinja").write_text(word + TEMPLATE)
        tokenizer = load_tokenizer(folder)
        (document,) = prepare_rows(rows, OTHER, tokenizer).documents()
        assert tokenizer.decode(document.tokens).startswith(word)
