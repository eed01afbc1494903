"""From an indexer to the rows that a layer attends to, and from the attention to its loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.layers.attention.base import AttentionPlan, Tokens
from jaxdsa._src.layers.common.cache import Appending, Slot, write_rows
from jaxdsa._src.layers.common.layer import AttentionAux
from jaxdsa._src.layers.indexer.cached_keys import cached_keys, key_slots, written_keys
from jaxdsa._src.layers.indexer.config import IndexerConfig, MaxIndexerConfig
from jaxdsa._src.ops.indexer_loss.core import IndexVectors, Teacher, by_key_head, divergence
from jaxdsa._src.ops.indexer_topk.core import select_rows
from jaxdsa._src.ops.remat import keeping_products
from jaxdsa._src.parallel.fetch import where_tokens
from jaxdsa._src.parallel.groups import Groups
from jaxdsa._src.parallel.halo import Halo
from jaxdsa._src.parallel.layouts import take_rows
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.blocks import rows_of_blocks
from jaxdsa._src.sequence.selection import Ranges, Selection, sort_rows


class Blocks(NamedTuple):
    """A rank's complete blocks, as the indexer's keys. Single rows stay where they are."""

    size: int
    shards: Shards[Any]
    rows: Ranges  # That each query sees.
    visible: Ranges
    gather: Callable[[jax.Array], jax.Array]  # From [B, T, ...] to [B, blocks, size, ...].

    @classmethod
    def of(cls, shards: Shards, segment_ids: jax.Array, size: int) -> "Blocks":
        rows = shards.visible_rows(segment_ids)
        if size == 1:
            return cls(size, shards, rows, rows, lambda x: x[:, :, None])
        groups, halo = Groups.of(shards, segment_ids, size), Halo(shards, size - 1)
        places = take_rows(halo.places(), groups.last_slots)[..., None] + _back(size)

        def gather(x: jax.Array) -> jax.Array:
            return where_tokens(groups.used, take_rows(halo.extend(x), places), 0)

        return cls(size, groups.shards, rows, shards.visible_rows(segment_ids, size), gather)


class Choice(NamedTuple):
    """A layer's selection, with all that its loss needs."""

    config: IndexerConfig
    blocks: Blocks
    indexer: Any  # None if the layer has none, or in the dense stage.
    indices: Any  # [B, T, lists * K], or None in the dense stage.
    scores: Any

    @classmethod
    def of(
        cls, layer: Any, shards: Shards, tokens: Tokens, latent: Any, plan: AttentionPlan
    ) -> "Choice":
        config, indexer, positions = layer.config.indexer, None, tokens.positions
        blocks = Blocks.of(shards, tokens.segment_ids, config.block_size)
        if layer._uses_indexer:
            module, inputs = layer.indexer, (tokens.x, latent)
            query, weights, offers = keeping_products(_projected, module, inputs, positions)
            keys = module.keys(blocks.gather(offers), blocks.gather(positions)[..., 0])
            indexer = IndexVectors(query, keys, weights)
        return cls._made(config, blocks, indexer, tokens.indices, plan)

    @classmethod
    def in_cache(
        cls,
        layer: Any,
        shards: Shards,
        inputs: Any,
        new: Appending,
        cached: Any,
        plan: AttentionPlan,
    ) -> tuple["Choice", dict[str, jax.Array]]:
        """`inputs` are x, the query's latent and any given indices. Also gives the new cache."""
        (x, latent, given), config, indexer = inputs, layer.config.indexer, None
        size, count = config.block_size, 2**31 - 1
        if (module := layer.indexer) is not None:
            cached = cached | _with_new_blocks(module, size, x, new, cached)
            query, weights = module.queries(x, latent, new.positions)
            indexer = IndexVectors(query, cached_keys(cached, "index_keys"), weights)
            count = cached["index_keys"].shape[1]
        visible = new.visible(count, ratio=size)
        blocks = Blocks(size, shards, new.visible(2**31 - 1), visible, lambda x: x)
        return cls._made(config, blocks, indexer, given, plan), cached

    @classmethod
    def _made(
        cls, config: Any, blocks: Blocks, indexer: Any, given: Any, plan: AttentionPlan
    ) -> "Choice":
        if given is not None and given.shape[2] % config.lists:
            raise ValueError(f"indices must hold {config.lists} equal lists, got {given.shape}.")
        if isinstance(config, MaxIndexerConfig) and indexer is not None and plan.topk is not None:
            return cls(config, blocks, indexer, _by_head(config, blocks, indexer, plan), None)
        visible = Selection(ranges=(blocks.visible,))
        indices, _, scores = plan.choose_keys(blocks.shards, indexer, visible, given)
        return cls(config, blocks, indexer, indices, scores)

    def rows(self, shards: Shards) -> Selection:
        """As `rows_of_blocks` gives them, for this rank's heads."""
        blocks, lists = self.blocks, self._own(shards, self._lists)
        if blocks.size == 1:  # They are visible already.
            return Selection(lists)
        return rows_of_blocks(lists, blocks.rows, blocks.visible, blocks.size, self.config.tail)

    def aux(
        self,
        shards: Shards,
        plan: AttentionPlan,
        teacher: Teacher,
        selected_lse: Callable[[], jax.Array],
    ) -> AttentionAux:
        """`teacher.kv` has a row for each token. `selected_lse` attends to the selection alone."""
        if self.indexer is None or plan.loss is None:
            return AttentionAux(None if self.indexer is None else self.indices)
        captured = plan.captured(shards, selected_lse, teacher.lse)
        return AttentionAux(self.indices, self._loss(shards, plan, teacher), captured)

    @property
    def _lists(self) -> jax.Array:
        return self.indices.reshape(*self.indices.shape[:2], self.config.lists, -1)

    def _own(self, shards: Shards, by_list: jax.Array) -> jax.Array:
        """Every device of a head axis has all lists."""
        if self.config.lists == 1 or not shards.head_axes:
            return by_list
        share = self.config.lists // lax.psum(1, shards.head_axes)
        return lax.dynamic_slice_in_dim(by_list, lax.axis_index(shards.head_axes) * share, share, 2)

    def _loss(self, shards: Shards, plan: Any, teacher: Teacher) -> jax.Array:
        blocks, (query, key, weights) = self.blocks, self.indexer
        kv, expand = blocks.gather(lax.stop_gradient(teacher.kv)), teacher.expand
        teacher = teacher._replace(kv=kv, expand=jax.tree_util.Partial(_side_by_side, expand))
        everything = Selection(ranges=(blocks.visible,), longest_ranges=(kv.shape[1],))

        def loss(owners: Shards, indexer: IndexVectors, teacher: Teacher, listed: Any) -> jax.Array:
            selection = everything if plan.stage == "warmup" else Selection(listed)
            return divergence(owners, indexer, teacher, selection, plan.loss)

        if self.config.lists == 1:
            given = IndexVectors(query, key, weights), teacher._replace(scores=self.scores)
            return loss(blocks.shards, *given, self.indices)

        @jax.vmap
        def of_head(query: Any, weights: Any, listed: Any, own: Any) -> jax.Array:
            alone = dataclasses.replace(blocks.shards, head_axes=())
            heads = teacher._replace(query=own[0], kv=own[1], lse=own[2])
            return loss(alone, IndexVectors(query, key, weights), heads, listed[:, :, 0])

        split = functools.partial(by_key_head, key_heads=kv.shape[3])
        own = split(teacher.query), jnp.moveaxis(kv, 3, 0)[..., None, :], split(teacher.lse)
        query, weights, lists = (split(self._own(shards, x)) for x in (query, weights, self._lists))
        each = of_head(query, weights, lists, own)
        return lax.psum(each.sum(axis=0), shards.head_axes) / self.config.lists


def index_slots(layer: Any, capacity: int) -> dict[str, Slot]:
    if layer.indexer is None:
        return {}
    config, size = layer.config.indexer, layer.config.indexer.block_size
    slots = key_slots("index_keys", -(-capacity // size), config.head_dim, config.fp8)
    if isinstance(config, MaxIndexerConfig):
        slots = {"index_keys": Slot((8 * -(-capacity // (8 * size)), size, config.head_dim))}
    return slots | (
        {"index_offers": Slot((size - 1, layer.indexer.offer_width))} if size > 1 else {}
    )


def _projected(module: Any, inputs: Any, positions: jax.Array) -> tuple[jax.Array, ...]:
    x, latent = lax.stop_gradient(inputs)
    return *module.queries(x, latent, positions), module.offer(x, positions)


def _with_new_blocks(module: Any, size: int, x: jax.Array, new: Appending, cached: Any) -> Any:
    """The indexer's arrays, with the blocks that the new tokens complete."""
    offers, tail = module.offer(x, new.positions), {}
    block = new.before // size + jnp.arange(-(-x.shape[1] // size), dtype=jnp.int32)[None]
    stop = (block + 1) * size
    if size == 1:
        offers = offers[:, :, None]
    else:
        offers, tail["index_offers"] = new.joined(cached["index_offers"], offers)
        offers = take_rows(offers, (stop - new.before + size - 2)[..., None] + _back(size))
    write = functools.partial(write_rows, rows=block, used=stop <= new.after)
    return tail | written_keys(cached, "index_keys", module.keys(offers, block * size), write)


def _back(size: int) -> jax.Array:
    """From a block's last token to each of them."""
    return jnp.arange(1 - size, 1, dtype=jnp.int32)[None, None]


def _by_head(
    config: MaxIndexerConfig, blocks: Blocks, indexer: IndexVectors, plan: Any
) -> jax.Array:
    """Each head is a query of its own. The token's own block is listed only once it has ended."""
    (start, stop), (first_row, stop_row), heads = blocks.visible, blocks.rows, config.num_heads
    local = start + (stop_row - first_row - 1) // blocks.size + 1 - config.local_blocks
    ranges = start.repeat(heads, axis=1), jnp.maximum(local, start).repeat(heads, axis=1)
    query, weights = (lax.collapse(x, 1, 3)[:, :, None] for x in (indexer.query, indexer.weights))
    options = dataclasses.replace(plan.topk, topk=config.slots - config.local_blocks)
    best, _ = select_rows(blocks.shards, query, indexer.key, weights, ranges, options=options)
    forced = local[..., None] + jnp.arange(config.local_blocks, dtype=jnp.int32)[None, None]
    forced = jnp.where((forced >= start[..., None]) & (forced < stop[..., None]), forced, -1)
    lists = sort_rows(jnp.concatenate([best, forced.repeat(heads, axis=1)], axis=2))
    return lists.reshape(*start.shape, -1)


def _side_by_side(expand: Any, blocks: jax.Array) -> tuple[jax.Array]:
    """From [B, S, size, ...], each key head's keys [B, S, Hk, size * D], as the loss takes them."""
    keys = lax.collapse(blocks, 1, 3)
    keys = keys if expand is None else expand(keys)[0]
    keys = keys.reshape(*blocks.shape[:3], -1, keys.shape[-1])
    return (lax.collapse(keys.swapaxes(2, 3), 3),)
