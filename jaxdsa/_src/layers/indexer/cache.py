"""An indexer's part of a cache. FP8 keys are quantised once, as they are written."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdsa._src.layers.common.cache import Appending, Cached, Slot, write_rows
from jaxdsa._src.layers.indexer.blocks import offsets_from_last
from jaxdsa._src.layers.indexer.config import IndexerConfig, MaxIndexerConfig
from jaxdsa._src.layers.indexer.modules import Indexer
from jaxdsa._src.ops.indexer_topk.fp8 import Quantized, quantize
from jaxdsa._src.parallel.layouts import take_rows

INDEX_KEYS = "index_keys"
_OFFERS = "index_offers"  # Of the last tokens, whose block may not have ended yet.


def indexer_slots(
    indexer: Indexer | None, config: IndexerConfig | None, capacity: int
) -> dict[str, Slot]:
    if indexer is None or config is None:
        return {}
    size = config.block_size
    blocks = -(-capacity // size)
    if isinstance(config, MaxIndexerConfig):  # Each token of a block has a key of its own.
        slots = {INDEX_KEYS: Slot((blocks + -blocks % 8, size, config.head_dim))}
    else:
        slots = key_slots(INDEX_KEYS, blocks, config.head_dim, config.fp8)
    if size > 1:
        slots[_OFFERS] = Slot((size - 1, indexer.offer_width))
    return slots


def with_new_blocks(
    indexer: Indexer, size: int, x: jax.Array, new: Appending, cached: Cached
) -> Cached:
    """The cache, with the keys of the blocks that the new tokens complete."""
    offers = indexer.offer(x, new.positions)
    block = new.before // size + jnp.arange(-(-x.shape[1] // size), dtype=jnp.int32)[None]
    stop = (block + 1) * size
    if size == 1:
        offers = offers[:, :, None]
    else:
        offers, tail = new.joined(cached[_OFFERS], offers)
        cached = cached | {_OFFERS: tail}
        # The joined offers begin with the `size - 1` cached ones.
        last_tokens = stop - new.before + size - 2
        offers = take_rows(offers, last_tokens[..., None] + offsets_from_last(size))
    write = functools.partial(write_rows, rows=block, used=stop <= new.after)
    return cached | written_keys(cached, INDEX_KEYS, indexer.keys(offers, block * size), write)


def key_slots(name: str, rows: int, width: int, fp8: bool) -> dict[str, Slot]:
    if not fp8:
        return {name: Slot.of_rows(rows, width)}
    values, scales = jax.eval_shape(quantize, jax.ShapeDtypeStruct((width,), jnp.float32))
    return {
        name: Slot.of_rows(rows, *values.shape)._replace(dtype=values.dtype),
        f"{name}_scales": Slot.of_rows(rows)._replace(dtype=scales.dtype),
    }


def written_keys(
    cached: Cached, name: str, keys: jax.Array, write: Callable[[jax.Array, jax.Array], jax.Array]
) -> Cached:
    """The arrays of `key_slots`, after `write(array, new_rows)`."""
    new = {name: keys}
    if f"{name}_scales" in cached:
        new[name], new[f"{name}_scales"] = quantize(keys)
    return {slot: write(cached[slot], rows) for slot, rows in new.items()}


def cached_keys(cached: Cached, name: str) -> jax.Array | Quantized:
    scales = cached.get(f"{name}_scales")
    return cached[name] if scales is None else Quantized(cached[name], scales)
