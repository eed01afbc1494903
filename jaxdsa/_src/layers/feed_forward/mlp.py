"""The MLP."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import fold_batch, wide_type
from jaxdsa._src.layers.common.layer import AttentionAux, Layer, Parts
from jaxdsa._src.layers.common.projection import project
from jaxdsa._src.layers.feed_forward.config import MlpConfig
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.parallel.shards import Shards

_MOST_HIDDEN_ENTRIES = 2**28  # The backward pass holds about ten arrays of this size.


def swiglu(gate: jax.Array, up: jax.Array, config: MlpConfig) -> jax.Array:
    gate, up = (x.astype(wide_type(x.dtype)) for x in (gate, up))
    if (limit := config.swiglu_limit) is not None:
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    if config.swiglu_alpha is not None:
        return gate * jax.nn.sigmoid(config.swiglu_alpha * gate) * (up + 1)
    return jax.nn.silu(gate) * up


class Mlp(Layer):
    """A head axis splits its channels."""

    config: MlpConfig
    _CONFIG = MlpConfig
    _SPLIT_BY_HEAD: ClassVar = {"gate_proj": "_ H", "up_proj": "_ H", "down_proj": "H"}

    def __init__(self, config: MlpConfig, parts: Parts, cp: ContextParallel | None) -> None:
        super().__init__(config, parts.dtype, cp, None)
        sizes = config.hidden_size, config.intermediate_size
        if config.gated:
            self.gate_proj = parts.linear("gate_proj", *sizes)
        self.up_proj = parts.linear("up_proj", *sizes)
        self.down_proj = parts.linear("down_proj", *sizes[::-1])

    def __call__(self, x: jax.Array, segment_ids: jax.Array, document_offsets: Any) -> jax.Array:
        return self._on_all_ranks(x, segment_ids, None, document_offsets, lambda _: None)[0]

    def _on_one_rank(
        self, shards: Shards, x: jax.Array, segment_ids: jax.Array, per_token: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux]:
        tokens = fold_batch(x)
        pieces = -(-len(tokens) * self.config.intermediate_size // _MOST_HIDDEN_ENTRIES)
        if pieces == 1:
            return self._apply(x), AttentionAux()
        padded = jnp.pad(tokens, ((0, -len(tokens) % pieces), (0, 0)))
        y = jax.lax.map(jax.checkpoint(self._apply), padded.reshape(pieces, -1, x.shape[2]))
        return fold_batch(y)[: len(tokens)].reshape(x.shape), AttentionAux()

    def _apply(self, x: jax.Array) -> jax.Array:
        if not self.config.gated:
            return project(self.down_proj, jax.nn.gelu(project(self.up_proj, x)))

        @functools.partial(jax.checkpoint, prevent_cse=False)  # Else its float32 steps are kept.
        def activate(gate: jax.Array, up: jax.Array) -> jax.Array:
            return swiglu(gate, up, self.config).astype(x.dtype)

        hidden = activate(project(self.gate_proj, x), project(self.up_proj, x))
        return project(self.down_proj, hidden)
