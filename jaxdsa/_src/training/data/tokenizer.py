"""Examples as coded tokens, by the checkpoint's own tokenizer."""

import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdsa._src.checkpoints.files import VOCABULARY_FILES, Checkpoint
from jaxdsa._src.training.batches import FIRST, READ, TRAINED, coded
from jaxdsa._src.training.data.chats import ChatTemplate, Spans
from jaxdsa._src.training.data.examples import Completion, Example, Text, as_utf8
from jaxdsa._src.training.origin import check_installed

# A tokenizer takes hundreds of bytes for each token that it holds.
PART_CHARACTERS = 2**18
_MOST_AT_ONCE = 1024


class Part(NamedTuple):
    text: str
    spans: Spans | None  # What is trained on. None in a plain text, which may be split anywhere.
    opens: bool = True
    adds_start: bool = True
    adds_end: bool = True


def load_tokenizer(checkpoint: Checkpoint, trusts_code: bool) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would ask for PyTorch.
    check_installed("A checkpoint's tokenizer", "tune", "transformers", "jinja2")
    import transformers

    # Without these, transformers makes an empty tokenizer.
    if not any(checkpoint.file(name).is_file() for name in VOCABULARY_FILES):
        raise ValueError(f"{checkpoint.name} has no tokenizer: no {' or '.join(VOCABULARY_FILES)}.")
    try:
        return transformers.AutoTokenizer.from_pretrained(
            checkpoint.name, revision=checkpoint.commit, trust_remote_code=trusts_code
        )
    except Exception as error:  # The tokenizers library raises `Exception` itself.
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = "It is code in the checkpoint, which runs only with --trust-remote-code."
        raise ValueError(f"{checkpoint.name}: its tokenizer cannot be loaded. {reason}") from None


def stop_tokens(checkpoint: Checkpoint, tokenizer: Any) -> list[int]:
    name = "generation_config.json"
    listed = checkpoint.file(name).is_file() and checkpoint.read_json(name).get("eos_token_id", [])
    found = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in dict.fromkeys(found) if type(token) is int]


class Encoder:
    def __init__(self, checkpoint: Checkpoint, trusts_code: bool, vocabulary: int) -> None:
        self._tokenizer = tokenizer = load_tokenizer(checkpoint, trusts_code)
        self._stops, self._vocabulary = stop_tokens(checkpoint, tokenizer), vocabulary
        if not self._stops:
            raise ValueError(f"{checkpoint.name}: its tokenizer has no end token.")
        first = tokenizer("a").input_ids[:1]
        self._start = first if first == [tokenizer.bos_token_id] else []

    def encode(self, examples: Iterable[tuple[Example, str]]) -> Iterator[tuple[np.ndarray, bool]]:
        """Each part's codes, and whether it is plain text. A document opens with role `FIRST`."""
        waiting: list[Part] = []
        size = 0
        for part in self._parts(examples):
            waiting.append(part)
            if (size := size + len(part.text)) >= PART_CHARACTERS or len(waiting) == _MOST_AT_ONCE:
                yield from self._encoded(waiting)
                waiting, size = [], 0
        if waiting:
            yield from self._encoded(waiting)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        stops = self._tokenizer.convert_ids_to_tokens(self._stops)
        return ChatTemplate(self._tokenizer, filter(None, stops))

    def _parts(self, examples: Iterable[tuple[Example, str]]) -> Iterator[Part]:
        rest: Part | None = None
        for example, where in examples:
            if rest is not None and not (isinstance(example, Text) and example.continues):
                yield rest
                rest = None
            if not isinstance(example, Text):
                yield self._with_prompt(example, where)
                continue
            as_utf8(example.content, where)
            text, _, opens, *_ = rest or Part("", None)
            text, start = text + example.content, 0
            while len(text) - start > PART_CHARACTERS:
                # Before a space between two words, where a tokenizer starts anew anyway.
                last = start + PART_CHARACTERS
                cut = text.rfind(" ", last - PART_CHARACTERS // 2, last)
                cut = start + len(text[start:cut].rstrip()) if cut > 0 else last
                cut = cut if cut > start else last
                yield Part(text[start:cut], None, opens, opens, adds_end=False)
                start, opens = cut, False
            rest = Part(text[start:], None, opens, opens)
        if rest is not None:
            yield rest

    def _with_prompt(self, example: Any, where: str) -> Part:
        if isinstance(example, Completion):
            text = example.prompt + example.completion
            part = Part(text, [(len(example.prompt), len(text))])
        else:
            try:
                part = Part(*self._template.written(example), adds_start=False, adds_end=False)
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
        as_utf8(part.text, where)
        return part

    def _encoded(self, parts: list[Part]) -> Iterator[tuple[np.ndarray, bool]]:
        for part, (own, trained) in zip(parts, self._tokens(parts), strict=True):
            start, end = self._start * part.adds_start, self._stops[: part.adds_end]
            tokens = np.array(start + own + end, np.int32)
            trained = np.r_[[True] * len(start), trained, [True] * len(end)]
            if tokens.max(initial=0) >= self._vocabulary:
                raise ValueError(
                    f"The tokenizer gives token {tokens.max()}, and the model's vocabulary has "
                    f"only {self._vocabulary}."
                )
            roles = np.where(trained, TRAINED, READ)
            roles[: part.opens] = FIRST
            yield coded(tokens, roles), part.spans is None

    def _tokens(self, parts: list[Part]) -> Iterator[tuple[list[int], np.ndarray]]:
        """And for each token, whether it is trained on."""
        encode = functools.partial(self._tokenizer, add_special_tokens=False, verbose=False)
        edges = [np.ravel([(0, len(x.text))] if x.spans is None else x.spans) for x in parts]
        if not self._tokenizer.is_fast:  # It tells no offsets, so each stretch goes by itself.
            for part, own in zip(parts, edges, strict=True):
                ends = zip([0, *own], [*own, None], strict=True)
                found = encode([part.text[first:last] for first, last in ends]).input_ids
                odd = np.repeat(np.arange(len(found)) % 2, [*map(len, found)])
                yield [token for stretch in found for token in stretch], odd
            return
        found = encode([part.text for part in parts], return_offsets_mapping=True)
        for tokens, offsets, own in zip(found.input_ids, found.offset_mapping, edges, strict=True):
            # By its last character: a token that joins a prompt's space to a word is the answer's.
            yield tokens, np.searchsorted(own, [max(end, 1) for _, end in offsets]) % 2
