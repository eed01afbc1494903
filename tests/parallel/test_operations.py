"""Selection, attention and both losses under context parallelism, against the reference."""

import functools

import jax
import numpy as np
import pytest

import jaxdsa
from jaxdsa import ContextParallel, reference
from tests.support import (
    EXCHANGES,
    KERNELS,
    LAYOUTS,
    XLA,
    assert_close,
    in_float64,
    index_case,
    loss_case,
    normal,
    on_ranks,
    segments,
    with_gradients,
)


def all_operations(module, topk, indexer, teacher, ids, d_out, d_loss, **placement):
    indices = module.indexer_topk(*indexer, topk=topk, segment_ids=ids, **placement)
    attend = functools.partial(module.sparse_mla, scale=0.2, value_dim=16, **placement)
    loss = functools.partial(module.indexer_loss, scale=0.2, segment_ids=ids, **placement)
    return indices, {
        # Reversed, since no exchange may count on ascending indices.
        "attention": with_gradients(attend)(teacher, (indices[..., ::-1],), d_out),
        "sparse": with_gradients(loss)(indexer, (*teacher, indices), d_loss),
        "dense": with_gradients(functools.partial(loss, dense=True))(indexer, teacher, d_loss),
    }


def check(path, cp, ranks, ids, offsets=None, topk=5):
    indexer, teacher, d_loss = loss_case(path, ids)
    # Halves keep the scores exact, so that ties are true ties.
    indexer = *indexer[:2], index_case(path, *ids.shape)[2] / 32
    arrays = indexer, teacher, ids, normal(3, *ids.shape, 3, 16, dtype=path.dtype), d_loss
    ours = functools.partial(all_operations, jaxdsa, topk, implementation=path.implementation)
    indices, got = on_ranks(ours, cp, ranks, offsets, *arrays)
    wanted_indices, want = in_float64(functools.partial(all_operations, reference, topk), *arrays)
    np.testing.assert_array_equal(indices, wanted_indices)
    assert_close(got, want, path.tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_packing_on_any_number_of_ranks(layout, exchange):
    """Several random packings as the rows of one batch, so that they share a program."""
    number = 3 * LAYOUTS.index(layout) + EXCHANGES.index(exchange)
    ranks, lengths = number % 8 + 1, np.random.default_rng(number).integers(0, 41, 7)
    documents = map(np.ones, [7 * ranks, *lengths])
    _, ids, offsets = jaxdsa.pack_documents(documents, 10 * ranks, num_shards=ranks, layout=layout)
    check(XLA, ContextParallel("cp", layout=layout, exchange=exchange), ranks, ids, offsets)


@pytest.mark.gpu
@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize(("layout", "ranks"), list(zip(LAYOUTS, (8, 3, 2), strict=True)))
def test_kernels_on_every_layout_and_exchange(layout, ranks, exchange):
    documents = map(np.ones, [450, 1, 2, 7, 22, 300])
    _, ids, offsets = jaxdsa.pack_documents(documents, 480, num_shards=ranks, layout=layout)
    cp = ContextParallel("cp", layout=layout, exchange=exchange)
    check(KERNELS, cp, ranks, ids, offsets, topk=150)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.slow
def test_the_ring(path, ranks):
    check(path, ContextParallel("cp"), ranks, segments([48], [1, 2, 7, 22, -16], [3, -45]))


def test_ranks_with_nothing_to_do_while_streaming(path):
    check(path, ContextParallel("cp", exchange="streaming"), 4, segments([3, -29], [-32]))


def test_streaming_lists_longer_than_a_window():
    check(XLA, ContextParallel("cp", exchange="streaming"), 2, segments([150, 6]), topk=140)


def test_gaps_and_empty_documents(path):
    ids, offsets = jaxdsa.segments_from_cu_seqlens(
        [0, 0, 3, 3, 8, 8], 16, cu_seqlens_padded=[0, 0, 4, 4, 12, 12]
    )
    check(path, ContextParallel("cp", layout="zigzag_per_document"), 2, ids, offsets)


def test_fp8_selects_alike_on_any_number_of_ranks(path):
    def select(*indexer, **placement):
        return jaxdsa.indexer_topk(
            *indexer, topk=9, fp8=True, implementation=path.implementation, **placement
        )

    indexer = index_case(path, 2, 60)
    got = on_ranks(select, ContextParallel("cp"), 3, None, *indexer)
    np.testing.assert_array_equal(got, jax.jit(select)(*indexer))
