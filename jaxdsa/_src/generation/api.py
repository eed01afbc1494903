"""`generate`: prompts of any lengths in, completions out."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxdsa._src.base.checks import check_integer
from jaxdsa._src.generation import loop
from jaxdsa._src.generation.defaults import context_of, default_stop_tokens
from jaxdsa._src.generation.sampling import Sampler
from jaxdsa._src.models.model import LanguageModel, check_is_model
from jaxdsa._src.parallel.context import token_axes, whole_rows

Tree = TypeVar("Tree")

_SHORTEST, _LONGEST = 16, 2**24
# Prompts are read in pieces, to bound the memory. These are the most tokens in a piece of the whole
# batch, and the fewest in a piece of one prompt.
_TOKENS_AT_ONCE, _SHORTEST_PIECE = 32_768, 256
_STEPS_BETWEEN_SHOWINGS = 4


@dataclasses.dataclass(frozen=True)
class Completion:
    """What the model wrote after one prompt, as NumPy arrays.

    Attributes:
      tokens: int32 [N]: the new ones, with the stop token if one came.
      log_probs: float32 [N], as `model.log_probs` gives them: before any temperature or cut.
      choices: With `return_choices`, the model's `"indices"` and `"routes"`, where it has any. Each
        is int32 [prompt + N, layers, K]. Pack them with the tokens, and pass them as `replay`.
    """

    tokens: np.ndarray
    log_probs: np.ndarray
    choices: dict[str, np.ndarray] | None = None


def generate(
    model: LanguageModel,
    prompts: Sequence[ArrayLike],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_tokens: Iterable[int] | None = None,
    key: jax.Array | None = None,
    return_choices: bool = False,
) -> list[Completion]:
    """Continues all prompts as one batch. Call it outside `jit`; the loop runs on the device.

    Calls share their programs if they have as many prompts, and the longest prompt and
    `max_new_tokens` each round up to the same power of two. There is a warning if a completion
    ends past the model's context.

    Args:
      model: It may be sharded, and have adapters. A copy in its `dtype` is held during the call.
      prompts: Each a list or a 1-D array of at least one token.
      max_new_tokens: For each prompt.
      temperature: Divides the logits. With 0, the likeliest token is taken.
      top_k: Draw only among so many of the likeliest.
      top_p: And of those, only among the fewest whose probabilities reach this sum.
      stop_tokens: Each ends a completion. By default, the checkpoint's `eos_token_id`.
      key: From `jax.random.key`. A temperature needs it.
      return_choices: Also record each token's selections and routes.
    """
    check_is_model(model)
    sampler = Sampler.of(temperature, top_k, top_p, key)
    stops = default_stop_tokens(model) if stop_tokens is None else stop_tokens
    prompts = list(prompts)
    written = complete(model, prompts, max_new_tokens, sampler, stops, records=bool(return_choices))
    lengths = [np.size(x) + len(new.tokens) for x, new in zip(prompts, written, strict=True)]
    _warn_past_context(model, lengths)
    return written


def complete(
    model: LanguageModel,
    prompts: Sequence[ArrayLike],
    count: int,
    sampler: Sampler,
    stops: Iterable[int],
    *,
    records: bool = False,
    show: Callable[[np.ndarray], None] | None = None,
) -> list[Completion]:
    """`generate`, with a ready sampler.

    Args:
      records: Whether to record the model's choices.
      show: Every few steps, it is given the tokens written so far after the first prompt.
    """
    count, vocabulary = check_integer("max_new_tokens", count), model.config.vocab_size
    checked = [_checked_prompt(number, x, vocabulary) for number, x in enumerate(prompts)]
    stop_tokens = _checked_stop_tokens(stops, vocabulary)
    if not checked:
        return []
    longest = max(map(len, checked))
    if longest + count > _LONGEST:
        raise ValueError(
            f"A prompt and its new tokens may be {_LONGEST:,} long, got {longest + count:,}."
        )
    model, mesh = _on_auto_axes(model)
    tokens, lengths = _padded(checked, _batch_shards(model, mesh))
    (batch, width), room = tokens.shape, _rounded_up(count)
    piece = min(width, max(_TOKENS_AT_ONCE // _rounded_up(batch, 1), _SHORTEST_PIECE))

    with jax.set_mesh(None if mesh.empty else mesh):
        sampler = _replicated(sampler, mesh)
        decoder = loop.prepared(model)
        state = loop.first_state(decoder, lengths == 0, width + room, room, records)
        for start in range(0, longest, piece):
            lengths_in_piece = np.clip(lengths - start, 0, piece)
            state = loop.read(decoder, state, tokens[:, start : start + piece], lengths_in_piece)
        stride = _STEPS_BETWEEN_SHOWINGS if show else count
        for start in range(0, count, stride):
            state = loop.write(decoder, state, sampler, stop_tokens, min(start + stride, count))
            written = _on_host(state.written, mesh)
            if show:
                show(written.tokens[0, : written.counts[0]])
            if written.done.all():
                break
        choices = _on_host(state.choices, mesh)

    completions = []
    for row, prompt in enumerate(checked):
        new = written.counts[row]
        log_probs = written.log_probs[row, :new]
        if np.isnan(log_probs).any():
            raise FloatingPointError(f"The model's logits after prompt {row} are not finite.")
        chosen = {name: x[row, : len(prompt) + new] for name, x in choices.items()}
        completions.append(
            Completion(written.tokens[row, :new], log_probs, chosen if records else None)
        )
    return completions


def _warn_past_context(model: LanguageModel, lengths: list[int]) -> None:
    context = context_of(model)
    if context is not None and max(lengths, default=0) > context:
        warnings.warn(
            f"A prompt and its completion have {max(lengths):,} tokens, and the model's context "
            f"is {context:,}. What it wrote past that may be poor.",
            stacklevel=3,
        )


def _checked_prompt(number: int, prompt: ArrayLike, vocabulary: int) -> np.ndarray:
    tokens = np.asarray(prompt)
    if tokens.ndim != 1 or not len(tokens) or tokens.dtype.kind not in "iu":
        raise ValueError(
            f"Prompt {number} must be a list or a 1-D integer array of at least one token, got "
            f"{prompt!r:.80}."
        )
    return _in_vocabulary(f"Prompt {number}", tokens, vocabulary)


def _checked_stop_tokens(stops: Iterable[int], vocabulary: int) -> np.ndarray:
    tokens = np.asarray(list(stops) if isinstance(stops, Iterable) else stops)
    if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
        raise ValueError(
            f"stop_tokens must be a list or a 1-D integer array of tokens, got {stops!r:.80}."
        )
    return _in_vocabulary("stop_tokens", tokens, vocabulary)


def _in_vocabulary(name: str, tokens: np.ndarray, vocabulary: int) -> np.ndarray:
    outside = tokens[(tokens < 0) | (tokens >= vocabulary)]
    if len(outside):
        raise ValueError(
            f"{name} has token {outside[0]}, and the vocabulary goes from 0 to {vocabulary - 1}."
        )
    return tokens.astype(np.int32)


def _padded(prompts: list[np.ndarray], shards: int) -> tuple[np.ndarray, np.ndarray]:
    """The prompts as rows, and their lengths. Empty rows let the shards divide the batch."""
    batch = math.ceil(len(prompts) / shards) * shards
    tokens = np.zeros((batch, _rounded_up(max(map(len, prompts)))), np.int32)
    lengths = np.zeros(batch, np.int32)
    for row, prompt in enumerate(prompts):
        tokens[row, : len(prompt)] = prompt
        lengths[row] = len(prompt)
    return tokens, lengths


def _batch_shards(model: LanguageModel, mesh: Mesh) -> int:
    cp = whole_rows(model.options.cp)
    return math.prod(mesh.shape.get(axis, 1) for axis in token_axes(cp)) if cp else 1


def _rounded_up(count: int, least: int = _SHORTEST) -> int:
    """To a power of two, so that calls of similar sizes share their compiled programs."""
    return max(1 << (count - 1).bit_length(), least)


def _on_auto_axes(model: LanguageModel) -> tuple[LanguageModel, Mesh]:
    """The same arrays on a mesh of Auto axes. On Explicit ones, each gather needs a sharding."""
    mesh = _mesh_of(model)
    if not mesh.explicit_axes:
        return model, mesh
    mesh = Mesh(mesh.devices, mesh.axis_names)

    def placed(x: jax.Array) -> jax.Array:
        return jax.device_put(x, jax.NamedSharding(mesh, jax.typeof(x).sharding.spec))

    return jax.tree.map(placed, model), mesh


def _mesh_of(model: LanguageModel) -> Mesh:
    """The mesh of the weights, or else the current one, which may be empty."""
    for weight in jax.tree.leaves(model):
        mesh = getattr(getattr(weight, "sharding", None), "mesh", None)
        if mesh is not None and not mesh.empty:
            return mesh
    return jax.sharding.get_mesh()


def _replicated(tree: Tree, mesh: Mesh) -> Tree:
    return tree if mesh.empty else jax.device_put(tree, jax.P())


def _on_host(tree: Tree, mesh: Mesh) -> Tree:
    """A copy, since the device's arrays are donated to the next step."""
    return jax.tree.map(np.array, _replicated(tree, mesh))
