"""Tokens to the rows of their experts, and back. Both ways gather, so no sum's order varies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.contracts.experts import ROW_TILE, ExpertTiles


class Links(NamedTuple):
    token: jax.Array  # [M]: whose copy a row is, or -1.
    rows: jax.Array  # [n, k]: where a token's copies are, or -1.


def most_rows(choices: int, experts: int) -> int:
    """The rows that so many choices can need, once each expert's are padded to whole tiles."""
    return (choices + min(experts, choices) * (ROW_TILE - 1)) // ROW_TILE * ROW_TILE


def sort_by_expert(routes: jax.Array, experts: int, capacity: int) -> tuple[ExpertTiles, Links]:
    """Gives each of the `routes` [n * k] a row among its expert's.

    The links treat each route as a token of its own. A route outside `[0, experts)` gets no row.
    """
    keys = jnp.where((routes >= 0) & (routes < experts), routes, experts)
    ascending, order = jax.lax.sort_key_val(keys, jnp.arange(len(keys), dtype=jnp.int32))
    edges = _count_up_to(ascending, jnp.arange(-1, experts))
    tiles = -(-jnp.diff(edges) // ROW_TILE)
    first_tile = jnp.cumsum(tiles, dtype=jnp.int32) - tiles
    shift = first_tile * ROW_TILE - edges[:-1]

    owner = _count_up_to(first_tile + tiles, jnp.arange(capacity // ROW_TILE))
    of_row = owner.repeat(ROW_TILE)
    place = jnp.arange(capacity, dtype=jnp.int32) - shift.at[of_row].get(mode="clip")
    is_filled = (of_row < experts) & (place < edges.at[of_row + 1].get(mode="clip"))
    choice = jnp.where(is_filled, order.at[place].get(mode="clip"), -1)
    row = jnp.arange(len(keys), dtype=jnp.int32) + shift.at[ascending].get(mode="clip")
    rows = (
        jnp.zeros_like(order)
        .at[order]
        .set(jnp.where(ascending < experts, row, -1), unique_indices=True)
    )
    groups = ExpertTiles(jnp.where(owner < experts, owner, -1)[None], first_tile[None], tiles[None])
    return groups, Links(choice, rows[:, None])


def _count_up_to(ascending: jax.Array, values: jax.Array) -> jax.Array:
    found = jnp.searchsorted(ascending, values, side="right", method="scan_unrolled")
    return found.astype(jnp.int32)


@jax.custom_vjp
def dispatch(tokens: jax.Array, links: Links) -> jax.Array:
    return _gather(tokens, links.token)


@jax.custom_vjp
def combine(rows: jax.Array, links: Links) -> jax.Array:
    terms = (
        _gather(rows, x).astype(wide_type(rows.dtype)) for x in jnp.unstack(links.rows, axis=1)
    )
    return jnp.asarray(sum(terms), rows.dtype)


def _gather(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


dispatch.defvjp(
    lambda x, links: (dispatch(x, links), links), lambda links, d: (combine(d, links), None)
)
combine.defvjp(
    lambda x, links: (combine(x, links), links), lambda links, d: (dispatch(d, links), None)
)
