"""The two ends of a model: from tokens to states before its blocks, and on to logits after them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import fold_batch, wide_type
from jaxdsa._src.base.checks import Shapes, as_indices, check_values
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.layers.common.norms import Norm
from jaxdsa._src.layers.common.projection import merged_kernel
from jaxdsa._src.layers.common.streams import Connection, read_residual
from jaxdsa._src.models.choices import RouteTables
from jaxdsa._src.models.config import ModelConfig
from jaxdsa._src.models.gathering import Gatherer, rows_of
from jaxdsa._src.models.learned_rope import LearnedRope
from jaxdsa._src.models.mtp import MtpDepth
from jaxdsa._src.models.sharding import ParameterAxes
from jaxdsa._src.ops.chosen_log_probs import chosen_log_probs
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.log_probs import target_log_probs
from jaxdsa._src.ops.logit_cap import capped
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.shards import Shards


class Embedded(NamedTuple):
    x: jax.Array  # [B, T, hidden]
    positions: jax.Array  # Counted from each document's start.
    routes: jax.Array | None  # [B, T, layers, k], for the layers that route by the token's id.


class Targets(NamedTuple):
    """What each token predicts. Both are [B, T]."""

    tokens: jax.Array
    exists: jax.Array  # False past the document's end, on padding, and if no loss asks for it.


class Ends(nnx.Module):
    """A view of the modules that a `LanguageModel` holds outside its blocks.

    They are one object because the head may use the embedding's table, which must be held once.
    """

    def __init__(
        self,
        *,
        config: ModelConfig,
        dtype: DTypeLike,
        cp: ContextParallel | None,
        implementation: Implementation | None,
        placement: ParameterAxes,
        route_tables: RouteTables | None,
        embed_tokens: nnx.Embed,
        hc_head: Connection | None,
        norm: Norm,
        lm_head: nnx.Module | None,
        head_bias: nnx.Param | None,
        rotary_emb: LearnedRope | None,
    ) -> None:
        self.config, self.dtype, self.cp = config, dtype, cp
        self.implementation = implementation
        self.placement: ParameterAxes = nnx.static(placement)
        self.route_tables: RouteTables | None = nnx.static(route_tables)
        self.embed_tokens, self.hc_head, self.norm = embed_tokens, hc_head, norm
        self.lm_head, self.head_bias, self.rotary_emb = lm_head, head_bias, rotary_emb

    @property
    def gatherer(self) -> Gatherer | None:
        return Gatherer.on_this_mesh(self.placement, self.cp)

    def checked(
        self, tokens: jax.Array, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The tokens, with 0 on padding, and their segment ids."""
        Shapes().check("tokens", tokens, "B T", "integer")
        segment_ids, size = checked_segment_ids(segment_ids, tokens), self.config.vocab_size
        tokens = jnp.where(segment_ids != 0, as_indices(tokens), 0)
        extremes = jnp.stack([tokens.min(), tokens.max()])
        holds = (extremes[0] >= 0) & (extremes[1] < size)
        message = f"tokens must be from 0 to {size - 1}, the vocabulary's last."
        check_values(holds, message, extremes)
        return tokens, segment_ids

    def embed(
        self, tokens: jax.Array, segment_ids: jax.Array, offsets: jax.Array | None = None
    ) -> Embedded:
        routes = None if self.route_tables is None else self.route_tables.array
        arrays, patterns = (tokens, segment_ids, routes), ("B T", "B T", "")
        positions, routes = run_sharded(_places, self.cp, arrays, patterns, "B T", offsets)
        table, gatherer = self.embed_tokens.embedding[...], self.gatherer
        if gatherer is not None and gatherer.splits_channels(table):
            x = gatherer.look_up(table, tokens, self.dtype)
        else:
            x = run_sharded(
                _look_up, self.cp, (tokens, table), ("B T", ""), "B T", offsets, dtype=self.dtype
            )
        if self.config.scales_embeddings:
            # The factor is rounded to the states' type, as it was when such models were trained.
            x *= self.config.hidden_size**0.5
        return Embedded(x, positions, routes)

    def angles(self, positions: jax.Array) -> jax.Array | None:
        """For the layers' rotation, if the model learns its frequencies."""
        return None if self.rotary_emb is None else self.rotary_emb.angles(positions)

    def as_streams(self, x: jax.Array) -> jax.Array:
        """In a model with several residual streams, each starts as the embedding."""
        if self.config.streams is None:
            return x
        return jnp.stack([x] * self.config.streams.hc_mult, axis=2)

    def normalised(
        self, x: jax.Array, segment_ids: jax.Array, depth: MtpDepth | None = None
    ) -> jax.Array:
        """The head's input, from the last block's output or from that of an MTP `depth`."""
        connection = self.hc_head if depth is None else depth.hc_head
        norm = self.norm if depth is None or depth.norm is None else depth.norm
        x = norm(read_residual(connection, x, self.cp, self.implementation)[0])
        if self.head_bias is not None:
            x = jnp.pad(x, ((0, 0), (0, 0), (0, 1)), constant_values=1)
        return jnp.where(segment_ids[..., None] != 0, x, 0)

    def logits(self, x: jax.Array, offsets: jax.Array | None = None) -> jax.Array:
        return self._with_head(_logits, (x,), offsets)

    def log_probs(
        self,
        x: jax.Array,
        targets: Targets,
        offsets: jax.Array | None,
        *,
        in_one_pass: bool,
        temperature: float = 1.0,
    ) -> jax.Array:
        """One pass is for a loss in which all targets weigh the same. Any loss is right in both."""
        local = _log_probs_in_one_pass if in_one_pass else _log_probs
        return self._with_head(local, (x, targets), offsets, scale=1 / temperature)

    def _with_head(
        self,
        local: Callable[..., jax.Array],
        per_token: tuple[jax.Array, *tuple[Targets, ...]],
        offsets: jax.Array | None,
        **options: float | None,
    ) -> jax.Array:
        """Calls `local(*per_token, table, cap=..., **options)` on each rank."""
        options["cap"] = self.config.logit_cap
        table, pattern = self.table_for_ranks(per_token[0].dtype)
        arrays, patterns = (per_token, table), ("B T", pattern)
        return run_sharded(
            _with_table, self.cp, arrays, patterns, "B T", offsets, function=local, **options
        )

    def table_for_ranks(self, dtype: DTypeLike) -> tuple[jax.Array, str]:
        """With its pattern for `run_sharded`. If it is gathered, each device has its own copy."""
        if (gatherer := self.gatherer) is None:
            return self.head_table(), ""
        name = "embed_tokens" if self.lm_head is None else "lm_head"
        return gatherer.copies_of_table(name, self.head_table(), dtype), "B T"

    def head_table(self) -> jax.Array:
        """[vocabulary, hidden]. A bias is one more column, which meets the 1 of `normalised`."""
        if self.lm_head is None:
            table = self.embed_tokens.embedding[...]
        else:
            table = merged_kernel("lm_head", self.lm_head).T
        if self.head_bias is None:
            return table
        return jnp.concatenate([table, self.head_bias[...][:, None]], axis=1)


def _places(
    shards: Shards, tokens: jax.Array, segment_ids: jax.Array, route_tables: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """The tokens' positions, and any routes that their ids decide."""
    positions = shards.coordinates(segment_ids).position
    if route_tables is None:
        return positions, None
    return positions, jnp.moveaxis(varying_like(route_tables, tokens)[:, tokens], 0, 2)


def _look_up(_: Shards, tokens: jax.Array, table: jax.Array, *, dtype: DTypeLike) -> jax.Array:
    return rows_of(table, tokens, dtype)


def _with_table(
    _: Shards,
    per_token: tuple[object, ...],
    table: jax.Array,
    *,
    function: Callable[..., jax.Array],
    **options: float | None,
) -> jax.Array:
    """A device's own copy of the table has two more axes, of length 1."""
    return function(*per_token, table.reshape(table.shape[-2:]), **options)


def _logits(x: jax.Array, table: jax.Array, *, cap: float | None) -> jax.Array:
    table = varying_like(table, x).astype(x.dtype)
    logits = jnp.einsum("btd,vd->btv", x, table, preferred_element_type=wide_type(x.dtype))
    return capped(logits, cap)


def _log_probs(
    x: jax.Array, targets: Targets, table: jax.Array, *, scale: float, cap: float | None
) -> jax.Array:
    found = target_log_probs(
        fold_batch(x), varying_like(table, x), targets.tokens.ravel(), scale, cap
    )
    return jnp.where(targets.exists, found.reshape(targets.tokens.shape), 0)


def _log_probs_in_one_pass(
    x: jax.Array, targets: Targets, table: jax.Array, *, scale: float, cap: float | None
) -> jax.Array:
    tokens, chosen = targets.tokens.ravel(), targets.exists.ravel()
    found = chosen_log_probs(fold_batch(x), table, tokens, chosen, scale, cap)
    return found.reshape(targets.tokens.shape)
