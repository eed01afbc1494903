"""The one language model, which every family configures."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxdsa._src.base.checks import check_choice, check_positive
from jaxdsa._src.base.device import target_device
from jaxdsa._src.layers.attention.dense_config import MultiHeadLatentAttentionConfig
from jaxdsa._src.layers.common.cache import Lengths
from jaxdsa._src.layers.common.layer import Shared
from jaxdsa._src.layers.common.parts import Parts
from jaxdsa._src.layers.ngrams.layer import NgramLayer, NgramTable
from jaxdsa._src.models.blocks import (
    Block,
    BlockAux,
    Choices,
    Packing,
    new_connection,
    new_norm,
)
from jaxdsa._src.models.choices import (
    RouteTables,
    choices_by_layer,
    in_layer_order,
    random_tables,
    replayed,
)
from jaxdsa._src.models.config import BlockConfig, ModelConfig
from jaxdsa._src.models.decoder import Decoder, ModelCache
from jaxdsa._src.models.ends import Ends, Targets
from jaxdsa._src.models.learned_rope import LearnedRope
from jaxdsa._src.models.mtp import MtpDepth
from jaxdsa._src.models.ngrams import Ngrams
from jaxdsa._src.models.remat import POLICIES, Remat
from jaxdsa._src.models.sharding import ParameterAxes
from jaxdsa._src.models.stack import Handed, Stack
from jaxdsa._src.ops.fp8 import check_fp8
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.positions import positions_to_rows
from jaxdsa._src.ops.roll import mtp_roll
from jaxdsa._src.parallel.context import ContextParallel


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
      expert_shares: float32 [layers, E]: those mean shares of the scores, for a loss whose counts
        come from a larger batch.
    """

    indices: jax.Array | None
    indexer_loss: jax.Array | None
    captured: jax.Array | None
    routes: jax.Array | None
    expert_counts: jax.Array | None
    balance_loss: jax.Array | None
    mtp_log_probs: jax.Array | None
    expert_shares: jax.Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    dtype: DTypeLike
    param_dtype: DTypeLike
    cp: ContextParallel | None
    implementation: Implementation | None
    fsdp_axes: tuple[str, ...]
    devices_per_machine: int | None = None  # For devices that are not here.

    @property
    def placement(self) -> ParameterAxes:
        # Inside a `shard_map` over one of them, each device has been given whole weights.
        manual = jax.sharding.get_abstract_mesh().manual_axes
        fsdp_axes = tuple(axis for axis in self.fsdp_axes if axis not in manual)
        expert_axis = None if self.cp is None else self.cp.expert_axis
        return ParameterAxes(fsdp_axes, expert_axis, self.devices_per_machine)


class Pass(NamedTuple):
    """What a model computes before its head."""

    states: jax.Array  # The head's input.
    targets: Targets  # Each token's next one.
    aux: ModelAux


class LanguageModel(nnx.Module):
    """Tokens to logits. `load_model` and `new_model` make one.

    Attributes:
      remat: You may change it. If True, the backward pass recomputes each block from its input,
        under `remat_policy`. If `"all"`, it attends again too, and keeps half as much. `"mlp"`
        keeps the attention's projections as well, and `"elementwise"` also those of the MLP.
      fp8: You may change it. If True, the blocks' large products are taken in FP8, in both passes.
        That changes the results. `extend` and `generate` do not read it.
    """

    def __init__(self, config: ModelConfig, options: ModelOptions, *, rngs: nnx.Rngs) -> None:
        self.config, self.options = config, options
        self.remat: Remat = True
        self.fp8 = False
        self.source: Any = None  # Where it was loaded from. Only `checkpoints/` knows the type.
        self.route_tables: RouteTables | None = nnx.static(random_tables(config))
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
        self.hc_head = new_connection(config, parts, only_reads=True)
        self.norm = new_norm(config, parts)
        tied, sizes = config.tie_word_embeddings, (config.hidden_size, config.vocab_size)
        self.lm_head = None if tied else parts.projection("lm_head", *sizes, "matrix")
        self.head_bias = parts.zeros(config.vocab_size) if config.head_bias else None
        rotary = config.learned_rotary
        self.rotary_emb = None if rotary is None else LearnedRope(rotary, parts)
        self.mtp = nnx.List(MtpDepth(config, parts) for _ in range(config.mtp_depth))
        self.ngram_tables = nnx.List(NgramTable(ngrams, parts) for ngrams in config.ngrams)
        self.ple = nnx.List(NgramLayer(ngrams, parts) for ngrams in config.ngrams)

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
        states, _, aux = self._forward(tokens, segment_ids, positions, given, document_offsets)
        return self.ends(self.options.cp).logits(states, document_offsets), aux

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
        where: jax.Array | None = None,
        temperature: float = 1.0,
    ) -> tuple[jax.Array, ModelAux]:
        """As a call, but gives float32 [B, T]: the log-probability of the document's next token.

        It is 0 at a document's last token and on padding. It never holds all logits.

        `where` is bool [B, T]: the tokens whose next token your loss counts. Others get no logits,
        and give 0. One pass over the logits then gives their gradients too, unless the head learns
        and the loss weighs those tokens unequally: that costs one product more than no `where`.

        `temperature` divides the logits, as in `generate`. The MTP depths take none.
        """
        temperature = check_positive("temperature", temperature)
        given = self._given(Choices(indices, routes), replay, segment_ids, document_offsets)
        states, targets, aux = self._forward(
            tokens, segment_ids, positions, given, document_offsets, where
        )
        ends = self.ends(self.options.cp)
        log_probs = ends.log_probs(
            states,
            targets,
            document_offsets,
            in_one_pass=where is not None,
            temperature=temperature,
        )
        return log_probs, aux

    def before_head(
        self,
        tokens: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        document_offsets: jax.Array | None = None,
        where: jax.Array | None = None,
    ) -> Pass:
        """For a loss that applies the head itself. The options are those of `log_probs`."""
        return self._forward(tokens, segment_ids, None, Choices(), document_offsets, where)

    def init_cache(self, batch: int, capacity: int) -> ModelCache:
        """An empty cache for `batch` rows of up to `capacity` tokens."""
        return Decoder.of(self).init_cache(batch, capacity)

    def extend(
        self, tokens: jax.Array, cache: ModelCache, lengths: Lengths = None
    ) -> tuple[jax.Array, ModelAux, ModelCache]:
        """Appends tokens [B, T], as a layer's `extend` does. Gives their logits, and the new cache.

        The aux has only `indices` and `routes`. For many steps, `generate` is faster.
        """
        decoder = Decoder.of(self)
        x, choices, cache = decoder.extend(tokens, cache, lengths)
        aux = ModelAux(choices.indices, None, None, choices.routes, None, None, None)
        return decoder.logits(x), aux, cache

    def ends(self, cp: ContextParallel | None) -> Ends:
        """A view of the embedding and the head, for tokens that `cp` lays out."""
        return Ends(
            config=self.config,
            dtype=self.options.dtype,
            cp=cp,
            implementation=self.options.implementation,
            placement=self.options.placement,
            route_tables=self.route_tables,
            embed_tokens=self.embed_tokens,
            hc_head=self.hc_head,
            norm=self.norm,
            lm_head=self.lm_head,
            head_bias=self.head_bias,
            rotary_emb=self.rotary_emb,
        )

    def ngrams(self, cp: ContextParallel | None) -> dict[int, Ngrams]:
        """Views of any n-gram embeddings, by the number of the block that follows each."""
        return {
            layer.config.layer: Ngrams(table, layer, cp, self.options.placement, self.options.dtype)
            for table, layer in zip(self.ngram_tables, self.ple, strict=True)
        }

    def _given(
        self,
        given: Choices,
        replay: Mapping[str, jax.Array] | None,
        segment_ids: jax.Array | None,
        offsets: jax.Array | None,
    ) -> Choices:
        if replay is None:
            return given
        if given.indices is not None or given.routes is not None:
            raise ValueError("Pass replay, or indices and routes, but not both.")
        to_rows = functools.partial(
            positions_to_rows, segment_ids=segment_ids, cp=self.options.cp, document_offsets=offsets
        )
        return replayed(self.config, replay, to_rows)

    def _forward(
        self,
        tokens: jax.Array,
        segment_ids: jax.Array | None,
        positions: jax.Array | None,
        given: Choices,
        offsets: jax.Array | None,
        where: jax.Array | None = None,
    ) -> Pass:
        config, cp, ends = self.config, self.options.cp, self.ends(self.options.cp)
        check_choice("remat", self.remat, (False, *POLICIES))
        if self.fp8:
            check_fp8("fp8=True", target_device(), self.options.dtype)
        tokens, segment_ids = ends.checked(tokens, segment_ids)
        if where is not None:
            _check_where(where, tokens)
        embedded = ends.embed(tokens, segment_ids, offsets)
        packing = Packing(
            segment_ids, embedded.positions if positions is None else positions, offsets
        )
        choices = choices_by_layer(config, given, embedded.routes, tokens)
        x = ends.as_streams(embedded.x)
        shared = Shared(ends.angles(packing.positions), self._empty_latents(embedded.positions))
        latest = Handed(self._empty_selection(embedded.positions, given), shared)
        run = functools.partial(
            Stack.__call__,
            remat=self.remat,
            fp8=self.fp8,
            placement=self.options.placement,
            gatherer=ends.gatherer,
        )

        stacks, auxes = list(self.stacks), []
        first_mtp = len(stacks) - config.mtp_depth
        for stack in stacks[:first_mtp]:
            if ngrams := self.ngrams(cp).get(stack.run.first):
                x = ngrams(x, tokens, embedded.positions, offsets, recomputes=bool(self.remat))
            x, latest, aux = run(stack, x, latest, packing, choices)
            auxes.append(aux)
        last_states = ends.normalised(x, segment_ids)
        roll = functools.partial(mtp_roll, segment_ids=segment_ids, cp=cp, document_offsets=offsets)
        next_tokens = roll(Targets(tokens, segment_ids != 0))
        if where is not None:
            next_tokens = next_tokens._replace(exists=next_tokens.exists & where)

        # Each MTP depth reads the targets of the one before, and predicts the tokens after those.
        states, targets, mtp_log_probs = last_states, next_tokens, []
        reads_before_norm = config.streams is not None or config.mtp_shares_norm
        for depth, stack in zip(self.mtp, stacks[first_mtp:], strict=True):
            embedding = ends.embed(targets.tokens, segment_ids, offsets).x
            joined = depth.join(x if reads_before_norm else states, embedding)
            x, latest, aux = run(stack, joined, latest, packing, choices)
            auxes.append(aux)
            states, targets = ends.normalised(x, segment_ids, depth), roll(targets)
            log_probs = ends.log_probs(states, targets, offsets, in_one_pass=where is not None)
            mtp_log_probs.append(log_probs)
        return Pass(last_states, next_tokens, _model_aux(auxes, mtp_log_probs))

    def _empty_selection(self, like: jax.Array, given: Choices) -> jax.Array | None:
        """If a block borrows indices, the scans carry the latest selection. This is its start."""
        if not any(block.borrows_indices for stack in self.stacks for block in stack.blocks):
            return None
        first = next(block for block in self.config.blocks if block.selects)
        size = first.selected_keys if given.indices is None else given.indices.shape[-1]
        return jnp.broadcast_to(jnp.full_like(like, -1)[..., None], (*like.shape, size))

    def _empty_latents(self, like: jax.Array) -> jax.Array | None:
        """The same for the latents that a block lends. All that do have one width."""
        for block in self.config.blocks:
            if (
                isinstance(layer := block.attention, MultiHeadLatentAttentionConfig)
                and layer.latent_sharing
            ):
                shape = *like.shape, layer.kv_lora_rank + layer.qk_rope_head_dim
                return jnp.broadcast_to(jnp.zeros_like(like, self.options.dtype)[..., None], shape)
        return None


def _check_where(where: jax.Array, tokens: jax.Array) -> None:
    if jnp.shape(where) != tokens.shape or jnp.result_type(where) != jnp.bool_:
        raise ValueError(
            f"where must be bool with the tokens' shape {tokens.shape}, got "
            f"{jnp.result_type(where)} {jnp.shape(where)}."
        )


def _model_aux(stacks: list[list[BlockAux]], mtp_log_probs: list[jax.Array]) -> ModelAux:
    return ModelAux(
        indices=in_layer_order(stacks, lambda aux: aux.attention.indices),
        indexer_loss=in_layer_order(stacks, lambda aux: aux.attention.indexer_loss),
        captured=in_layer_order(stacks, lambda aux: aux.attention.captured),
        routes=in_layer_order(stacks, lambda aux: aux.router.routes),
        expert_counts=in_layer_order(stacks, lambda aux: aux.router.expert_counts),
        balance_loss=in_layer_order(stacks, lambda aux: aux.router.balance_loss),
        mtp_log_probs=jnp.stack(mtp_log_probs) if mtp_log_probs else None,
        expert_shares=in_layer_order(stacks, lambda aux: aux.router.expert_shares),
    )


def check_is_model(model: object) -> None:
    if not isinstance(model, LanguageModel):
        raise ValueError(
            f"model must come from load_model or new_model, got {type(model).__name__}."
        )
