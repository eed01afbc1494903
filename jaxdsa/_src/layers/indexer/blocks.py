"""The blocks of tokens among which an indexer selects. A block may be a single token."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.parallel.fetch import where_tokens
from jaxdsa._src.parallel.groups import Groups
from jaxdsa._src.parallel.halo import Halo
from jaxdsa._src.parallel.layouts import take_rows
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.selection import Ranges


class Blocks(NamedTuple):
    """The complete blocks that end on this rank."""

    size: int
    shards: Shards  # Of the blocks, which lie on the ranks otherwise than the tokens do.
    visible_rows: Ranges  # The tokens that each query sees.
    visible: Ranges  # The blocks that each query sees.
    gather: Callable[[jax.Array], jax.Array]  # From [B, T, ...] to [B, blocks, size, ...].

    @classmethod
    def of(cls, shards: Shards, segment_ids: jax.Array, size: int) -> "Blocks":
        rows = shards.visible_rows(segment_ids)
        if size == 1:
            return cls(size, shards, rows, rows, lambda x: x[:, :, None])
        groups, halo = Groups.of(shards, segment_ids, size), Halo(shards, size - 1)
        places = take_rows(halo.places(), groups.last_slots)[..., None] + offsets_from_last(size)

        def gather(x: jax.Array) -> jax.Array:
            return where_tokens(groups.used, take_rows(halo.extend(x), places), 0)

        return cls(size, groups.shards, rows, shards.visible_rows(segment_ids, size), gather)


def offsets_from_last(size: int) -> jax.Array:
    """[1, 1, size]: the distance from a block's last token to each of its tokens."""
    return jnp.arange(1 - size, 1, dtype=jnp.int32)[None, None]
