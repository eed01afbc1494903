"""What DeepSeek-V4's layer remembers: its window, its compressed rows, and unfinished groups."""

import functools

import jax
import jax.numpy as jnp

from jaxdsa._src.layers.attention.compressed_config import (
    WINDOW,
    CompressedSparseAttentionConfig,
    frequencies_of,
    ratio_of,
)
from jaxdsa._src.layers.attention.compressor import Compressor, Pooling, groups_in_a_row
from jaxdsa._src.layers.common.cache import Appending, Cached, Slot, write_rows
from jaxdsa._src.layers.indexer.cache import key_slots, written_keys
from jaxdsa._src.parallel.exchange import Keys
from jaxdsa._src.sequence.rope import rope_angles
from jaxdsa._src.sequence.selection import Selection

Config = CompressedSparseAttentionConfig


def slots_of(config: Config, capacity: int) -> dict[str, Slot]:
    slots = {"window": Slot((config.sliding_window - 1, config.head_dim))}
    if config.layer_type != WINDOW:
        slots |= _compressor_slots(config, capacity, "compressor", config.head_dim, fp8=False)
    if config.has_indexer:
        width, fp8 = config.index_head_dim, config.index_fp8
        slots |= _compressor_slots(config, capacity, "indexer", width, fp8)
    return slots


def _compressor_slots(
    config: Config, capacity: int, name: str, width: int, fp8: bool
) -> dict[str, Slot]:
    """The compressed rows, and the values and gates of the tokens that the next row will pool."""
    ratio, groups = ratio_of(config), groups_in_a_row(config)
    slots = key_slots(f"{name}_rows", capacity // ratio + 1, width, fp8)
    slots[f"{name}_offers"] = Slot((ratio * groups - 1, 2, width * groups))
    return slots


def extended_window(new: Appending, tail: jax.Array, kv: jax.Array) -> tuple[Keys, jax.Array]:
    """The keys that the new tokens' windows hold, and the next tail."""
    size = tail.shape[1] + 1
    rows, tail = new.joined(tail, kv)
    stop = new.positions - new.before + size
    start = stop - jnp.where(new.real, jnp.minimum(new.positions + 1, size), 0)
    return Keys(rows, Selection(ranges=((start, stop),), longest_ranges=(size,))), tail


def with_new_rows(
    compressor: Compressor, config: Config, x: jax.Array, new: Appending, cached: Cached, name: str
) -> Cached:
    """The cache, with a row under `name` for each group that the new tokens complete."""
    ratio, tail = ratio_of(config), cached[f"{name}_offers"]
    offers, following = new.joined(tail, jnp.stack(compressor.offers(x), axis=2))
    row = new.before // ratio + jnp.arange(-(-x.shape[1] // ratio), dtype=jnp.int32)[None]
    last = (row + 1) * ratio - 1
    back = jnp.arange(tail.shape[1] + 1, dtype=jnp.int32)[None, None, ::-1]
    pooling = Pooling(
        places=(last - new.before + tail.shape[1])[..., None] - back,
        inside=back <= last[..., None],
        used=last < new.after,
        angles=rope_angles(row * ratio, frequencies_of(config)),
    )
    rows = compressor.pool(offers[:, :, 0], offers[:, :, 1], pooling)
    write = functools.partial(write_rows, rows=row, used=pooling.used)
    written = written_keys(cached, f"{name}_rows", rows, write)
    return cached | written | {f"{name}_offers": following}
