"""The programs that read the prompts and write the tokens, on the device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.generation.sampling import Sampler
from jaxdsa._src.layers.common.cache import Appending, Cache
from jaxdsa._src.layers.common.projection import beside_a_copy
from jaxdsa._src.models.decoder import Decoder

COMPILER_OPTIONS = {
    "xla_gpu_enable_triton_gemm": False,  # As in training, products go to cuBLAS,
    "xla_disable_hlo_passes": "dot-strength-reduction",  # those of a single token too.
    "xla_gpu_dot_merger_threshold_mb": 0,  # Joined products copy their weights at each step.
}


class Written(NamedTuple):
    counts: jax.Array  # [B]
    done: jax.Array  # [B]
    tokens: jax.Array  # [B, N]
    log_probs: jax.Array  # [B, N]


class State(NamedTuple):
    step: jax.Array
    logits: jax.Array  # [B, vocabulary], of each row's next token.
    cache: Cache
    written: Written
    choices: dict[str, jax.Array]  # [B, capacity, layers, K], if they are recorded.


@jax.jit
def prepared(model: Any) -> Decoder:
    return Decoder.of(model).cast()


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def first_state(
    decoder: Decoder, unused: jax.Array, capacity: int, room: int, records: bool
) -> State:
    """Rows that are `unused` only fill the batch up."""
    batch, cache = len(unused), decoder.init_cache(len(unused), capacity)
    choices = {}
    if records:
        found = jax.eval_shape(decoder.extend, jnp.zeros((batch, 1), jnp.int32), cache, None)[1]
        for name, x in found._asdict().items():
            if x is not None:
                choices[name] = jnp.full((batch, capacity, x.shape[0], x.shape[3]), -1, jnp.int32)
    tokens, log_probs = (jnp.zeros((batch, room), kind) for kind in (jnp.int32, jnp.float32))
    written = Written(jnp.zeros(batch, jnp.int32), unused, tokens, log_probs)
    logits = jnp.zeros((batch, decoder.config.vocab_size), jnp.float32)
    return State(jnp.int32(0), logits, cache, written, choices)


def _read(decoder: Decoder, state: State, tokens: jax.Array, lengths: jax.Array) -> State:
    """Only each row's last token gets logits."""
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
def write(decoder: Decoder, state: State, sampler: Sampler, stops: jax.Array, until: Any) -> State:
    """Up to step `until`. The last token is read too, so that it has choices like any other."""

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
