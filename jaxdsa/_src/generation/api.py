"""`generate`: prompts of any lengths in, completions out."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdsa._src.base.checks import check_integer
from jaxdsa._src.generation import loop
from jaxdsa._src.generation.sampling import Sampler
from jaxdsa._src.models.model import LanguageModel, check_is_model
from jaxdsa._src.parallel.context import token_axes, whole_rows

_SHORTEST = 16
_TOKENS_AT_ONCE, _SHORTEST_PIECE = 32_768, 256  # Of all prompts, and of each.
_LONGEST = 2**24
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
    prompts: Sequence[Any],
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
    `max_new_tokens` each round up to the same power of two.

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
    return complete(model, prompts, max_new_tokens, sampler, stops, records=bool(return_choices))


def complete(
    model: LanguageModel,
    prompts: Sequence[Any],
    count: int,
    sampler: Sampler,
    stops: Iterable[int],
    *,
    records: bool = False,
    show: Callable[[np.ndarray], None] | None = None,
) -> list[Completion]:
    """`show` is given the first prompt's tokens so far, every few steps."""
    count, size = check_integer("max_new_tokens", count), model.config.vocab_size
    prompts = [_tokens(f"Prompt {number}", x, size, 1) for number, x in enumerate(prompts)]
    stops = _tokens("stop_tokens", list(stops) if isinstance(stops, Iterable) else stops, size, 0)
    if not prompts:
        return []
    if (longest := max(map(len, prompts))) + count > _LONGEST:
        raise ValueError(
            f"A prompt and its new tokens may be {_LONGEST:,} long, got {longest + count:,}."
        )
    model, mesh = _on_auto_axes(model)
    cp = whole_rows(model.options.cp)
    groups = math.prod(mesh.shape.get(axis, 1) for axis in token_axes(cp)) if cp else 1
    batch, width, room = len(prompts) + -len(prompts) % groups, _power(longest), _power(count)
    piece = min(width, max(_TOKENS_AT_ONCE // _power(batch, 1), _SHORTEST_PIECE))
    lengths, tokens = np.zeros(batch, np.int32), np.zeros((batch, width), np.int32)
    for row, prompt in enumerate(prompts):
        lengths[row], tokens[row, : len(prompt)] = len(prompt), prompt

    with jax.set_mesh(None if mesh.empty else mesh):
        sampler = sampler if mesh.empty else jax.device_put(sampler, jax.P())
        decoder = loop.prepared(model)
        state = loop.first_state(decoder, lengths == 0, width + room, room, records)
        for start in range(0, longest, piece):
            own = np.clip(lengths - start, 0, piece)
            state = loop.read(decoder, state, tokens[:, start : start + piece], own)
        stride = _STEPS_BETWEEN_SHOWINGS if show else count
        for start in range(0, count, stride):
            state = loop.write(decoder, state, sampler, stops, min(start + stride, count))
            written = _on_host(state.written, mesh)
            if show:
                show(written.tokens[0, : written.counts[0]])
            if written.done.all():
                break
        choices = _on_host(state.choices, mesh)

    completions = []
    for row, new in enumerate(written.counts[: len(prompts)]):
        if np.isnan(log_probs := written.log_probs[row, :new]).any():
            raise FloatingPointError(f"The model's logits after prompt {row} are not finite.")
        chosen = {name: x[row, : lengths[row] + new] for name, x in choices.items()}
        completions.append(
            Completion(written.tokens[row, :new], log_probs, chosen if records else None)
        )
    return completions


def default_stop_tokens(model: LanguageModel) -> list[int]:
    """From `generation_config.json`, or else from `config.json`."""
    if (source := model.source) is None:
        return []
    if not source.folder.is_dir():
        raise ValueError(
            f"{source.folder}, which names the stop tokens, is gone. Pass stop_tokens."
        )
    name, whole = "generation_config.json", json.loads(source.config_json)
    given = source.checkpoint.read_json(name) if source.checkpoint.file(name).is_file() else {}
    for fields in given, whole, whole.get("text_config") or {}:
        if (found := fields.get("eos_token_id")) is not None:
            return [x for x in np.ravel(found).tolist() if 0 <= x < model.config.vocab_size]
    return []


def _tokens(name: str, given: Any, size: int, fewest: int) -> np.ndarray:
    tokens = np.asarray(given)
    if tokens.ndim != 1 or len(tokens) < fewest or (len(tokens) and tokens.dtype.kind not in "iu"):
        wanted = "at least one token" if fewest else "tokens"
        raise ValueError(
            f"{name} must be a list or a 1-D integer array of {wanted}, got {given!r:.80}."
        )
    if len(outside := tokens[(tokens < 0) | (tokens >= size)]):
        raise ValueError(
            f"{name} has token {outside[0]}, and the vocabulary goes from 0 to {size - 1}."
        )
    return tokens.astype(np.int32)


def _power(count: int, least: int = _SHORTEST) -> int:
    return max(1 << (count - 1).bit_length(), least)


def _on_auto_axes(model: LanguageModel) -> tuple[LanguageModel, Any]:
    """Nothing is copied. On Explicit axes, each gather would need its sharding named."""
    meshes = (getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves(model))
    mesh = next((x for x in meshes if x is not None and not x.empty), jax.sharding.get_mesh())
    if not mesh.explicit_axes:
        return model, mesh
    mesh = jax.sharding.Mesh(mesh.devices, mesh.axis_names)

    def placed(x: Any) -> jax.Array:
        return jax.device_put(x, jax.NamedSharding(mesh, jax.typeof(x).sharding.spec))

    return jax.tree.map(placed, model), mesh


def _on_host(tree: Any, mesh: Any) -> Any:
    """A copy, since the next step takes the device's arrays over."""
    return jax.tree.map(np.array, tree if mesh.empty else jax.device_put(tree, jax.P()))
