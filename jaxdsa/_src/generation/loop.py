"""The programs that read the prompts and write the tokens, on the device."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.generation.sampling import Sampler
from jaxdsa._src.layers.common.cache import Appending, Cache
from jaxdsa._src.layers.common.projection import beside_a_copy
from jaxdsa._src.models.decoder import Decoder
from jaxdsa._src.models.model import LanguageModel

COMPILER_OPTIONS = {
    # As in training, every product goes to cuBLAS, even that of a single token.
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "dot-strength-reduction",
    "xla_gpu_dot_merger_threshold_mb": 0,  # Joined products copy their weights at each step.
}


class Written(NamedTuple):
    """What each row has written so far. Entries past its count mean nothing."""

    counts: jax.Array  # [B]
    done: jax.Array  # [B]
    tokens: jax.Array  # [B, N]
    log_probs: jax.Array  # [B, N]


class State(NamedTuple):
    """What one step hands to the next."""

    step: jax.Array
    logits: jax.Array  # [B, vocabulary], of each row's next token.
    cache: Cache
    written: Written
    choices: dict[str, jax.Array]  # [B, capacity, layers, K], if they are recorded.


@jax.jit
def prepared(model: LanguageModel) -> Decoder:
    """The model with its weights cast once, so that no step casts them again."""
    return Decoder.of(model).cast()


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def first_state(
    decoder: Decoder, unused: jax.Array, capacity: int, room: int, records: bool
) -> State:
    """An empty cache. Rows that are `unused` only pad the batch, so they start as done."""
    batch, cache = len(unused), decoder.init_cache(len(unused), capacity)
    choices = {}
    if records:
        one_token = jnp.zeros((batch, 1), jnp.int32)
        _, found, _ = jax.eval_shape(decoder.extend, one_token, cache, None)
        for name, x in found._asdict().items():
            if x is not None:
                layers, _, _, width = x.shape
                choices[name] = jnp.full((batch, capacity, layers, width), -1, jnp.int32)
    tokens = jnp.zeros((batch, room), jnp.int32)
    log_probs = jnp.zeros((batch, room), jnp.float32)
    written = Written(jnp.zeros(batch, jnp.int32), unused, tokens, log_probs)
    logits = jnp.zeros((batch, decoder.config.vocab_size), jnp.float32)
    return State(jnp.int32(0), logits, cache, written, choices)


def _read(decoder: Decoder, state: State, tokens: jax.Array, lengths: jax.Array) -> State:
    """Appends each row's first `lengths` tokens to the cache, and keeps the last one's logits."""
    states, found, cache = decoder.extend(tokens, state.cache, lengths)
    last = jnp.take_along_axis(states, jnp.maximum(lengths - 1, 0)[:, None, None], axis=1)
    logits = beside_a_copy(decoder.logits, last)
    logits = logits[:, 0].astype(jnp.float32)
    new = Appending.to(state.cache, lengths, tokens.shape[1])
    choices = {
        name: new.written(so_far, jnp.moveaxis(getattr(found, name), 0, 2))
        for name, so_far in state.choices.items()
    }
    logits = jnp.where(lengths[:, None] > 0, logits, state.logits)
    return state._replace(logits=logits, cache=cache, choices=choices)


read = jax.jit(_read, donate_argnums=1, compiler_options=COMPILER_OPTIONS)


@functools.partial(jax.jit, donate_argnums=1, compiler_options=COMPILER_OPTIONS)
def write(decoder: Decoder, state: State, sampler: Sampler, stops: jax.Array, until: int) -> State:
    """Samples up to step `until`, or until every row has stopped.

    A row's last token is read too, so that it has choices like any other.
    """

    def goes_on(state: State) -> jax.Array:
        return (state.step < until) & ~state.written.done.all()

    def one_token(state: State) -> State:
        (counts, done, tokens, log_probs), step = state.written, state.step
        token = sampler(state.logits, step)[:, None]
        log_prob = jnp.take_along_axis(jax.nn.log_softmax(state.logits), token, axis=1)
        active = (~done).astype(jnp.int32)
        written = Written(
            counts + active,
            done | (token == stops[None]).any(axis=1),
            lax.dynamic_update_slice_in_dim(tokens, token, step, 1),
            lax.dynamic_update_slice_in_dim(log_probs, log_prob, step, 1),
        )
        return _read(decoder, state._replace(step=step + 1, written=written), token, active)

    return lax.while_loop(goes_on, one_token, state)
