"""Inputs and checks for `sparse_attention`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdsa
from jaxdsa import reference
from jaxdsa._src.ops.indexer_topk.core import topk_options
from jaxdsa._src.ops.sparse_attention.core import sparse_attention_options
from jaxdsa._src.sequence.blocks import rows_of_blocks
from tests.support import assert_close, in_float64, normal, whole_numbers, with_gradients


def grouped_case(path, ids, heads, widths, size, slots, per_head=True):
    """Inputs, indices and cotangents. Some indices repeat, or name blocks that are not visible."""
    (all_heads, key_heads), (dim, value_dim) = heads, widths
    shapes = (all_heads, dim), (key_heads, dim), (key_heads, value_dim), (all_heads, value_dim)
    *inputs, d_out = (normal(n, *ids.shape, *x, dtype=path.dtype) for n, x in enumerate(shapes))
    shape = *ids.shape, *[key_heads] * per_head, slots
    indices = np.random.default_rng(4).integers(-1, ids.shape[1] // size + 1, shape, np.int32)
    cotangent = d_out, normal(5, *ids.shape, all_heads)
    return (*inputs, normal(6, all_heads)), (indices, ids), cotangent


def grouped_attention(module, **options):
    def run(query, key, value, sinks, indices, ids):
        return module.sparse_attention(
            query, key, value, indices, sinks=sinks, segment_ids=ids, return_lse=True, **options
        )

    return with_gradients(run)


def check_grouped(path, case, block_size=1, tail=False, **ours):
    options = {"block_size": block_size, "tail": tail}
    run = grouped_attention(jaxdsa, implementation=path.implementation, **options, **ours)
    got = jax.device_get(jax.jit(run)(*case))
    assert_close(got, in_float64(grouped_attention(reference, **options), *case), path.tolerance)
    return got


def check_grouped_step(path, batch, heads, widths, size, slots):
    """Against the XLA path. Of several queries, the last has no keys, and holds NaN."""
    (all_heads, key_heads), (dim, value_dim), rows = heads, widths, 333
    shapes = (1, all_heads, dim), (rows, key_heads, dim), (rows, key_heads, value_dim)
    query, key, value = (normal(n, batch, *x, dtype=path.dtype) for n, x in enumerate(shapes))
    shape = batch, 1, key_heads, slots
    indices = np.random.default_rng(3).integers(-1, rows // size + 1, shape, np.int32)
    indices[:, :, 0, : slots // 2] = -1
    stop = np.full((batch, 1), rows, np.int32)
    if batch > 1:
        query[-1], stop[-1] = np.nan, 0
    selection = rows_of_blocks(indices, (0 * stop, stop), (0 * stop, stop // size), size, True)
    given = query, key, value, selection, 4 + normal(4, batch, all_heads)

    def forward(implementation):
        sizes = *widths, all_heads // key_heads
        backend = sparse_attention_options(path.dtype, *sizes, 0.1, implementation, False).backend
        return functools.partial(backend.forward, scale=0.1)

    got = jax.jit(forward(path.implementation))(*given)
    assert_close(got, in_float64(forward("xla"), *given), path.tolerance)


def check_block_maxima(path, queries, blocks, size, dim, topk=3):
    query, key = (
        whole_numbers(n, 2, *shape, dim, dtype=path.dtype)
        for n, shape in enumerate([(queries, 1), (blocks, size)])
    )
    start, stop = np.sort(np.random.default_rng(2).integers(0, blocks + 1, (2, 2, queries)), 0)
    backend = topk_options(path.dtype, dim, topk, False, path.implementation).backend

    @jax.jit
    def select(query, key, slots):
        rows = jnp.tile(np.arange(blocks, dtype=np.int32), (2, 1))
        best = backend.select(query, key, query[..., 0], None, slots, rows, None, topk=topk)
        return backend.ascending_rows(best, topk=topk, merged=False)

    scores = np.einsum("btge,bsje->btsj", np.float32(query), np.float32(key)).max(axis=3)
    got = np.asarray(select(query, key, (np.int32(start), np.int32(stop))))
    for place in np.ndindex(start.shape):
        best = np.argsort(-scores[place][start[place] : stop[place]], kind="stable")[:topk]
        assert got[place].tolist() == [*np.sort(best + start[place]), *[-1] * (topk - len(best))]
