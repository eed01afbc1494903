"""One rank's selection, with the ring's running top-k."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxdsa._src.ops import remat
from jaxdsa._src.ops.implementation import Implementation, choose, load
from jaxdsa._src.ops.topk import xla
from jaxdsa._src.ops.topk.fp8 import quantize
from jaxdsa._src.parallel.shards import Shards
from jaxdsa._src.sequence.checks import check_integer
from jaxdsa._src.sequence.varying import varying_like

LARGEST_TOPK = 65_536
WIDEST_INDEX_KEY = 128  # Of the kernels.


@dataclasses.dataclass(frozen=True)
class TopkOptions:
    topk: int
    fp8: bool
    implementation: Implementation


def topk_options(
    dtype: Any, dim: int, topk: int, fp8: bool, implementation: Implementation | None
) -> TopkOptions:
    if (topk := check_integer("topk", topk)) > LARGEST_TOPK:
        raise ValueError(f"topk must be at most {LARGEST_TOPK}, got {topk}.")
    chosen = choose("indexer_topk", implementation, dtype, index_width=(dim, WIDEST_INDEX_KEY))
    return TopkOptions(topk, bool(fp8), chosen)


@jax.named_scope("indexer_topk")
def select_rows(
    shards: Shards,
    query: jax.Array,
    key: jax.Array,
    weights: jax.Array,
    visible: tuple[jax.Array, jax.Array],
    *,
    options: TopkOptions,
) -> jax.Array:
    """Each query's best keys among its `visible` range of rows: ascending, -1 at the end."""
    backend, topk = load(options.implementation, xla, "indexer"), options.topk
    inputs = lax.stop_gradient((query, key, weights))
    (query, key, weights), visible = varying_like((inputs, visible), shards.rank)
    key_scales = None
    if options.fp8:
        (query, query_scales), (key, key_scales) = quantize(query), quantize(key)
        weights = weights.astype(jnp.float32) * query_scales  # A positive scale passes the ReLU.

    def select(best: Any, keys: Any, slots: Any, rows: Any) -> Any:
        rows = varying_like(jnp.broadcast_to(rows, keys[0].shape[:2]), query)
        return backend.select(query, keys[0], weights, keys[1], slots, rows, best, topk=topk)

    def visit(best: Any, keys: Any, owner: jax.Array) -> Any:
        return select(best, keys, shards.slots_of(visible, owner), shards.layout.rows(owner))

    merged = shards.axis is not None and shards.exchange != "all_gather"
    if merged:
        best = shards.circulate(visit, backend.nothing_selected(query, topk), (key, key_scales))
    else:
        keys = jax.tree.map(shards.all_gather, (key, key_scales))
        best = select(None, keys, visible, jnp.arange(keys[0].shape[1], dtype=jnp.int32))
    return checkpoint_name(backend.ascending_rows(best, topk=topk, merged=merged), remat.INDICES)
