"""The one language model, which every family configures."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdsa._src.base.arrays import fold_batch, wide_type
from jaxdsa._src.base.checks import Shapes, as_indices, check_choice, check_values
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.layers.common.cache import Cache
from jaxdsa._src.layers.common.layer import Parts
from jaxdsa._src.layers.common.projection import merged_kernel
from jaxdsa._src.layers.common.streams import read_residual
from jaxdsa._src.models.blocks import Block, Choices, Packing, Remat, Stack, new_norm
from jaxdsa._src.models.choices import choices_by_layer, in_layer_order, random_tables, replayed
from jaxdsa._src.models.config import BlockConfig, ModelConfig
from jaxdsa._src.models.decoder import Decoder
from jaxdsa._src.models.mtp import MtpDepth
from jaxdsa._src.models.sharding import ParameterAxes
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.log_probs import target_log_probs
from jaxdsa._src.ops.positions import positions_to_rows
from jaxdsa._src.ops.roll import mtp_roll
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.shards import Shards


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModelAux:
    """Each array has a first axis for the layers that give it, in order. With none, it is None.

    Attributes:
      indices: As in `AttentionAux`, of the layers that select.
      indexer_loss: The same.
      captured: The same.
      routes: int32 [layers, B, T, k]: each token's experts, and -1 on padding.
      expert_counts: int32 [layers, E]: how many tokens chose each expert.
      balance_loss: float32 [layers], with no coefficient: E times the sum, over experts, of an
        expert's share of the choices times its mean share of the scores. Even routing gives 1.
      mtp_log_probs: float32 [depths, B, T], with `mtp=True`: as `log_probs`, for the token that is
        1, 2, ... further on. Those depths' blocks are the last layers of the other fields.
    """

    indices: jax.Array | None
    indexer_loss: jax.Array | None
    captured: jax.Array | None
    routes: jax.Array | None
    expert_counts: jax.Array | None
    balance_loss: jax.Array | None
    mtp_log_probs: jax.Array | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    dtype: Any
    param_dtype: Any
    cp: ContextParallel | None
    implementation: Implementation | None
    fsdp_axes: tuple[str, ...]

    @property
    def placement(self) -> ParameterAxes:
        return ParameterAxes(self.fsdp_axes, None if self.cp is None else self.cp.expert_axis)


class LanguageModel(nnx.Module):
    """Tokens to logits. `load_model` and `new_model` make one.

    Attributes:
      remat: You may change it. If True, the backward pass recomputes each block from its input,
        under `remat_policy`. If `"all"`, it attends again too, and keeps half as much.
    """

    def __init__(self, config: ModelConfig, options: ModelOptions, *, rngs: nnx.Rngs) -> None:
        self.config, self.options = config, options
        self.remat: Remat = True
        self.source: Any = None
        self.route_tables: Any = nnx.static(random_tables(config))
        parts = Parts(options.dtype, options.param_dtype, rngs, {}, config.rms_norm_eps)

        def new_block(block: BlockConfig, key: jax.Array) -> Block:
            own = dataclasses.replace(parts, rngs=nnx.Rngs(key))
            return Block(config, block, own, options.cp, options.implementation)

        self.embed_tokens = nnx.Embed(
            config.vocab_size,
            config.hidden_size,
            embedding_init=nnx.initializers.normal(0.02),
            param_dtype=options.param_dtype,
            rngs=rngs,
        )
        self.stacks = nnx.List(Stack(run, new_block, rngs.params()) for run in config.runs)
        self.hc_head: Any = config.streams and config.streams.new(parts, only_reads=True)
        self.norm = new_norm(config, parts)
        tied, sizes = config.tie_word_embeddings, (config.hidden_size, config.vocab_size)
        self.lm_head = None if tied else parts.linear("lm_head", *sizes, "matrix")
        self.head_bias = parts.zeros(config.vocab_size) if config.head_bias else None
        self.mtp = nnx.List(MtpDepth(config, parts) for _ in range(config.mtp_depth))

    def __call__(
        self,
        tokens: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        indices: jax.Array | None = None,
        routes: jax.Array | None = None,
        replay: Mapping[str, jax.Array] | None = None,
        document_offsets: jax.Array | None = None,
    ) -> tuple[jax.Array, ModelAux]:
        """Returns float32 logits [B, T, vocabulary], which are 0 on padding, and a `ModelAux`.

        Args:
          tokens: Integers [B, T]. Under `cp`, all token arrays are stored in its layout.
          segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
          positions: [B, T], for the rotation alone. By default they restart with each document.
          indices: As in `ModelAux`, in place of the layers' own selections.
          routes: As in `ModelAux`, in place of the routers' own choices.
          replay: In place of both: the `choices` from `generate`, packed as the tokens are.
          document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
        """
        given = self._given(Choices(indices, routes), replay, segment_ids, document_offsets)
        x, _, aux = self._run(tokens, segment_ids, positions, given, document_offsets)
        return self._logits_of(x, document_offsets), aux

    def log_probs(
        self,
        tokens: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        indices: jax.Array | None = None,
        routes: jax.Array | None = None,
        replay: Mapping[str, jax.Array] | None = None,
        document_offsets: jax.Array | None = None,
    ) -> tuple[jax.Array, ModelAux]:
        """As a call, but gives float32 [B, T]: the log-probability of the document's next token.

        It is 0 at a document's last token and on padding. It never holds all logits.
        """
        given = self._given(Choices(indices, routes), replay, segment_ids, document_offsets)
        x, targets, aux = self._run(tokens, segment_ids, positions, given, document_offsets)
        return self._per_token(_log_probs, (x, *targets), self._output_table, document_offsets), aux

    def init_cache(self, batch: int, capacity: int) -> Cache:
        """An empty cache for `batch` rows of up to `capacity` tokens."""
        return jax.eval_shape(Decoder.of, self).init_cache(batch, capacity)

    def extend(
        self, tokens: jax.Array, cache: Cache, lengths: Any = None
    ) -> tuple[jax.Array, ModelAux, Cache]:
        """Appends tokens [B, T], as a layer's `extend` does. Gives their logits, and the new cache.

        The aux has only `indices` and `routes`. For many steps, `generate` is faster.
        """
        decoder = Decoder.of(self)
        x, choices, cache = decoder.extend(tokens, cache, lengths)
        aux = ModelAux(choices.indices, None, None, choices.routes, None, None, None)
        return decoder.ends._logits_of(x, None), aux, cache

    def _given(self, given: Choices, replay: Any, segment_ids: Any, offsets: Any) -> Choices:
        if replay is None:
            return given
        if given.indices is not None or given.routes is not None:
            raise ValueError("Pass replay, or indices and routes, but not both.")
        options = {"segment_ids": segment_ids, "cp": self.options.cp, "document_offsets": offsets}
        return replayed(self.config, replay, functools.partial(positions_to_rows, **options))

    def _embedded(self, tokens: jax.Array, segment_ids: jax.Array, offsets: Any) -> Any:
        """The states, the tokens' positions, and the routes that their ids fix."""
        tables = self.embed_tokens.embedding[...], self.route_tables and self.route_tables.array
        return self._per_token(
            _embed, (tokens, segment_ids), tables, offsets, dtype=self.options.dtype
        )

    def _normalised(self, owner: Any, x: jax.Array, segment_ids: jax.Array) -> jax.Array:
        x, _ = read_residual(owner.hc_head, x)
        x = (owner.norm or self.norm)(x)
        if self.config.head_bias:
            x = jnp.pad(x, ((0, 0), (0, 0), (0, 1)), constant_values=1)
        return jnp.where(segment_ids[..., None] != 0, x, 0)

    def _logits_of(self, x: jax.Array, offsets: Any) -> jax.Array:
        return self._per_token(_logits, (x,), self._output_table, offsets)

    @property
    def _output_table(self) -> jax.Array:
        """[vocabulary, hidden]. A bias is one more column, which meets a 1 in each state."""
        tied = self.lm_head is None
        table = (
            self.embed_tokens.embedding[...] if tied else merged_kernel("lm_head", self.lm_head).T
        )
        if self.head_bias is None:
            return table
        return jnp.concatenate([table, self.head_bias[...][:, None]], axis=1)

    def _per_token(
        self, local: Callable[..., Any], arrays: Any, table: Any, offsets: Any, **options: Any
    ) -> Any:
        patterns = ("B T",) * len(arrays) + ("",)
        return run_sharded(
            local, self.options.cp, (*arrays, table), patterns, "B T", offsets, **options
        )

    def _checked(self, tokens: Any, segment_ids: Any) -> tuple[jax.Array, jax.Array]:
        Shapes().check("tokens", tokens, "B T", "integer")
        segment_ids, size = checked_segment_ids(segment_ids, tokens), self.config.vocab_size
        tokens = jnp.where(segment_ids != 0, as_indices(tokens), 0)
        extremes = jnp.stack([tokens.min(), tokens.max()])
        holds = (extremes[0] >= 0) & (extremes[1] < size)
        check_values(
            holds, f"tokens must be from 0 to {size - 1}, the vocabulary's last.", extremes
        )
        return tokens, segment_ids

    def _run(
        self, tokens: Any, segment_ids: Any, positions: Any, given: Choices, offsets: Any
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array], ModelAux]:
        """The last states, each token's next one and whether it has one, and the aux."""
        config, options = self.config, self.options
        check_choice("remat", self.remat, (True, False, "all"))
        auxes: list[Any] = []
        tokens, segment_ids = self._checked(tokens, segment_ids)
        embed = functools.partial(self._embedded, segment_ids=segment_ids, offsets=offsets)
        normalised = functools.partial(self._normalised, segment_ids=segment_ids)

        def run(stack: Stack, x: jax.Array, latest: Any) -> Any:
            layers = map(stack.run.layers, range(len(stack.run.period)))
            own = [jax.tree.map(lambda *x: jnp.stack(x), *(choices[n] for n in x)) for x in layers]
            carry, found = stack(
                x, latest, packing, own, remat=self.remat, place=options.placement.constrain
            )
            auxes.append([(*selected, *routed) for selected, routed in found])
            return carry

        def roll(targets: Any) -> Any:
            return mtp_roll(
                targets, segment_ids=segment_ids, cp=options.cp, document_offsets=offsets
            )

        x, counted, by_token = embed(tokens)
        packing = Packing(segment_ids, counted if positions is None else positions, offsets)
        choices, latest = choices_by_layer(config, given, by_token, tokens), None
        if config.streams is not None:
            x = jnp.stack([x] * config.streams.hc_mult, axis=2)
        if any(block.borrows_indices for stack in self.stacks for block in stack.blocks):
            first = next(block for block in config.blocks if block.selects)
            size = first.selected_keys if given.indices is None else given.indices.shape[-1]
            latest = jnp.broadcast_to(jnp.full_like(counted, -1)[..., None], (*tokens.shape, size))
        stacks, own = list(self.stacks), len(self.stacks) - config.mtp_depth
        for stack in stacks[:own]:
            x, latest = run(stack, x, latest)
        last = state = normalised(self, x)
        following = targets = roll((tokens, segment_ids != 0))
        mtp_log_probs = []
        for depth, stack in zip(self.mtp, stacks[own:], strict=True):
            before_norm = config.streams is not None or config.mtp_shares_norm
            joined = depth.join(x if before_norm else state, embed(targets[0])[0])
            x, latest = run(stack, joined, latest)
            state, targets = normalised(depth, x), roll(targets)
            mtp_log_probs.append(
                self._per_token(_log_probs, (state, *targets), self._output_table, offsets)
            )
        by_field = zip(*(zip(*places, strict=True) for places in auxes), strict=True)
        stacked: list[Any] = [
            *map(in_layer_order, by_field),
            jnp.stack(mtp_log_probs) if mtp_log_probs else None,
        ]
        return last, following, ModelAux(*stacked)


def check_is_model(model: Any) -> None:
    if not isinstance(model, LanguageModel):
        raise ValueError(
            f"model must come from load_model or new_model, got {type(model).__name__}."
        )


def _embed(
    shards: Shards, tokens: jax.Array, segment_ids: jax.Array, tables: Any, *, dtype: Any
) -> Any:
    embedding, routes = varying_like(tables, tokens)
    # A traced token outside the vocabulary gives NaN, where clipping would give another token.
    x = embedding.at[tokens].get(mode="fill", wrap_negative_indices=False).astype(dtype)
    routes = None if routes is None else jnp.moveaxis(routes[:, tokens], 0, 2)
    return x, shards.coordinates(segment_ids).position, routes


def _logits(_: Shards, x: jax.Array, table: jax.Array) -> jax.Array:
    table = varying_like(table, x).astype(x.dtype)
    return jnp.einsum("btd,vd->btv", x, table, preferred_element_type=wide_type(x.dtype))


def _log_probs(
    _: Shards, x: jax.Array, targets: jax.Array, counted: jax.Array, table: jax.Array
) -> jax.Array:
    found = target_log_probs(fold_batch(x), varying_like(table, x), targets.ravel())
    return jnp.where(counted, found.reshape(targets.shape), 0)
