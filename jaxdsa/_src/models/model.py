"""The one language model, which every family configures."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxdsa._src.base.arrays import fold_batch, wide_type
from jaxdsa._src.base.checks import Shapes, as_indices, check_values
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.layers.base import Parts
from jaxdsa._src.layers.mlp_config import ExpertsConfig
from jaxdsa._src.layers.projections import merged_kernel
from jaxdsa._src.layers.streams import HyperConnection
from jaxdsa._src.models.blocks import Block, Choices, Packing, Stack, new_norm
from jaxdsa._src.models.config import BlockConfig, ModelConfig
from jaxdsa._src.models.sharding import Placement
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.log_probs import target_log_probs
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
    """

    indices: jax.Array | None
    indexer_loss: jax.Array | None
    captured: jax.Array | None
    routes: jax.Array | None
    expert_counts: jax.Array | None
    balance_loss: jax.Array | None


class RouteTables(NamedTuple):
    """Each token's experts in the layers that route by token. As bytes they are static, so that
    neither a gradient nor a weight decay meets them.
    """

    shape: tuple[int, ...]  # [layers, vocabulary, k]
    content: bytes

    @classmethod
    def of(cls, tables: np.ndarray) -> "RouteTables":
        return cls(tables.shape, tables.astype(np.int32).tobytes())

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, np.int32).reshape(self.shape)

    def __repr__(self) -> str:
        return f"RouteTables{self.shape}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    dtype: Any
    param_dtype: Any
    cp: ContextParallel | None
    implementation: Implementation | None
    fsdp_axes: tuple[str, ...]

    @property
    def placement(self) -> Placement:
        return Placement(self.fsdp_axes, None if self.cp is None else self.cp.expert_axis)


class LanguageModel(nnx.Module):
    """Tokens to logits. `load_model` and `new_model` make one.

    Attributes:
      remat: You may change it. If True, the backward pass recomputes each block from its input,
        under `remat_policy`.
    """

    def __init__(self, config: ModelConfig, options: ModelOptions, *, rngs: nnx.Rngs) -> None:
        self.config, self.options, self.remat = config, options, True
        self.source: Any = None
        self.route_tables: Any = nnx.static(_random_tables(config))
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
        self.hc_head: Any = config.streams and HyperConnection(
            config.streams, options.param_dtype, rngs, only_reads=True
        )
        self.norm = new_norm(config, parts)
        tied, sizes = config.tie_word_embeddings, (config.hidden_size, config.vocab_size)
        self.lm_head = None if tied else parts.linear("lm_head", *sizes)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        indices: jax.Array | None = None,
        routes: jax.Array | None = None,
        document_offsets: jax.Array | None = None,
    ) -> tuple[jax.Array, ModelAux]:
        """Returns float32 logits [B, T, vocabulary], which are 0 on padding, and a `ModelAux`.

        Args:
          tokens: Integers [B, T]. Under `cp`, all token arrays are stored in its layout.
          segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
          positions: [B, T], for the rotation alone. By default they restart with each document.
          indices: As in `ModelAux`, in place of the layers' own selections.
          routes: As in `ModelAux`, in place of the routers' own choices.
          document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
        """
        tokens, segment_ids = self._checked(tokens, segment_ids)
        x, aux = self._states(
            tokens, segment_ids, positions, Choices(indices, routes), document_offsets
        )
        return self._per_token(_logits, (x,), self._output_table, document_offsets), aux

    def log_probs(
        self,
        tokens: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        indices: jax.Array | None = None,
        routes: jax.Array | None = None,
        document_offsets: jax.Array | None = None,
    ) -> tuple[jax.Array, ModelAux]:
        """As a call, but gives float32 [B, T]: the log-probability of the document's next token.

        It is 0 at a document's last token and on padding. It never holds all logits.
        """
        tokens, segment_ids = self._checked(tokens, segment_ids)
        x, aux = self._states(
            tokens, segment_ids, positions, Choices(indices, routes), document_offsets
        )
        packing: Any = {"segment_ids": segment_ids, "document_offsets": document_offsets}
        targets = mtp_roll((tokens, segment_ids != 0), cp=self.options.cp, **packing)
        return self._per_token(_log_probs, (x, *targets), self._output_table, document_offsets), aux

    @property
    def _output_table(self) -> jax.Array:
        """[vocabulary, hidden]"""
        if self.lm_head is None:
            return self.embed_tokens.embedding[...]
        return merged_kernel("lm_head", self.lm_head).T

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

    def _states(
        self,
        tokens: jax.Array,
        segment_ids: jax.Array,
        positions: Any,
        given: Choices,
        offsets: Any,
    ) -> tuple[jax.Array, ModelAux]:
        config, options = self.config, self.options
        tables = None if self.route_tables is None else self.route_tables.array
        x, counted, by_token = self._per_token(
            _embed,
            (tokens, segment_ids),
            (self.embed_tokens.embedding[...], tables),
            offsets,
            dtype=options.dtype,
        )
        packing = Packing(segment_ids, counted if positions is None else positions, offsets)
        if config.streams is not None:
            x = jnp.stack([x] * config.streams.hc_mult, axis=2)
        choices, latest, auxes = _choices_by_layer(config, given, by_token, tokens), None, {}
        if any(block.borrows_indices for stack in self.stacks for block in stack.blocks):
            first: Any = config.blocks[0].attention
            size = first.index_topk if given.indices is None else given.indices.shape[-1]
            latest = jnp.broadcast_to(jnp.full_like(counted, -1)[..., None], (*tokens.shape, size))
        for stack in self.stacks:
            layers = [stack.run.layers(place) for place in range(len(stack.run.period))]
            own = [
                jax.tree.map(lambda *x: jnp.stack(x), *(choices[n] for n in numbers))
                for numbers in layers
            ]
            (x, latest), found = stack(
                x, latest, packing, own, remat=self.remat, place=options.placement.constrain
            )
            auxes[stack.run.first] = [(*selected, *routed) for selected, routed in found]
        x = x if self.hc_head is None else self.hc_head.read(x)[0]
        x = jnp.where(segment_ids[..., None] != 0, self.norm(x), 0)
        fields = range(len(dataclasses.fields(ModelAux)))
        return x, ModelAux(
            *(_in_layer_order([[aux[n] for aux in run] for run in auxes.values()]) for n in fields)
        )


def _random_tables(config: ModelConfig) -> RouteTables | None:
    mlps: list[Any] = [block.mlp for block in config.blocks if block.routes_by_token]
    if not mlps:
        return None
    starts = np.random.default_rng(0).integers(
        0, mlps[0].num_experts, (len(mlps), config.vocab_size, 1)
    )
    return RouteTables.of((starts + np.arange(mlps[0].num_experts_per_tok)) % mlps[0].num_experts)


def _choices_by_layer(
    config: ModelConfig, given: Choices, by_token: Any, tokens: jax.Array
) -> list[Choices]:
    numbered = list(enumerate(config.blocks))
    selecting = [n for n, block in numbered if block.selects]
    routing = [n for n, block in numbered if isinstance(block.mlp, ExpertsConfig)]

    def by_layer(name: str, array: Any, layers: list[int]) -> dict[int, jax.Array]:
        if array is None:
            return {}
        Shapes().check(name, array, "layers B T K", "integer")
        if array.shape[:3] != (wanted := (len(layers), *tokens.shape)):
            raise ValueError(
                f"{name} must have shape [layers, B, T, K] that begins {wanted}; got {array.shape}."
            )
        return dict(zip(layers, as_indices(array), strict=True))

    indices, routes = (
        by_layer("indices", given.indices, selecting),
        by_layer("routes", given.routes, routing),
    )
    if by_token is not None and not routes:
        hashed = (n for n, block in numbered if block.routes_by_token)
        routes = dict(zip(hashed, jnp.unstack(by_token, axis=2), strict=True))
    return [Choices(indices.get(n), routes.get(n)) for n, _ in numbered]


def _in_layer_order(runs: list[list[Any]]) -> jax.Array | None:
    """From [repeats, count, ...] or None, for each place of each run."""
    present = ([x for x in places if x is not None] for places in runs)
    parts = [lax.collapse(jnp.concatenate(places, axis=1), 0, 2) for places in present if places]
    return jnp.concatenate(parts) if parts else None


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
