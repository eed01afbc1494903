import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdsa
from jaxdsa import ContextParallel
from tests.support import LAYOUTS, cpu_mesh, segments

PER_DOCUMENT = "zigzag_per_document"


@pytest.mark.parametrize(
    ("layout", "rows"),
    [
        ("zigzag", [0, 1, 2, 9, 10, 11, 3, 4, 5, 6, 7, 8]),
        (PER_DOCUMENT, [0, 1, 6, 7, 8, 11, 2, 3, 4, 5, 9, 10]),
        ("contiguous", list(range(12))),
    ],
)
@pytest.mark.parametrize("xp", [np, jnp])
def test_where_rows_are_stored(layout, rows, xp):
    stored = jaxdsa.to_layout(
        xp.arange(12)[None], 2, layout=layout, document_offsets=xp.array([[0, 8, 12]])
    )
    assert stored.tolist() == [rows]
    assert isinstance(stored, xp.ndarray)


@settings(max_examples=60)
@given(st.sampled_from(LAYOUTS), st.integers(1, 8), st.lists(st.integers(0, 90), max_size=12))
def test_packing_and_layouts_lose_no_token(layout, ranks, lengths):
    documents = np.split(np.arange(1, sum(lengths) + 2), np.cumsum(lengths, dtype=int))
    tokens, ids, offsets = jaxdsa.pack_documents(
        documents, 8 * ranks, num_shards=ranks, layout=layout, capacity=3
    )
    np.testing.assert_array_equal(tokens[ids != 0], np.concatenate(documents))
    assert offsets.shape == (len(tokens), 4) and not tokens[ids == 0].any()

    options = {"num_shards": ranks, "layout": layout, "document_offsets": offsets}
    stored = jaxdsa.to_layout({"tokens": tokens}, **options)
    chex.assert_trees_all_equal(jaxdsa.from_layout(stored, **options), {"tokens": tokens})
    shards = [jaxdsa.to_layout(tokens, shard=rank, **options) for rank in range(ranks)]
    np.testing.assert_array_equal(np.concatenate(shards, axis=1), stored["tokens"])


def test_documents_are_padded_for_the_layout():
    packed = jaxdsa.pack_documents(
        [[5, 6, 7], [], [8], [9] * 5], 8, num_shards=2, layout=PER_DOCUMENT, fill=-1
    )
    assert packed.tokens.tolist() == [[5, 6, 7, -1, 8, -1, -1, -1], [9] * 5 + [-1] * 3]
    assert packed.segment_ids.tolist() == [[1, 1, 1, 0, 2, 0, 0, 0], [1] * 5 + [0] * 3]
    assert packed.document_offsets.tolist() == [[0, 4, 8], [0, 8, 8]]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_cu_seqlens_with_gaps(wrap):
    convert = wrap(
        lambda real, padded: jaxdsa.segments_from_cu_seqlens(
            real, 14, cu_seqlens_padded=padded, capacity=3
        )
    )
    ids, offsets = convert(np.array([0, 3, 8]), np.array([0, 4, 12]))
    np.testing.assert_array_equal(ids, [[1, 1, 1, 0, 2, 2, 2, 2, 2, 0, 0, 0, 0, 0]])
    assert offsets.tolist() == [[0, 4, 12, 12]]


def test_empty_documents_change_nothing():
    def stored(boundaries):
        ids, offsets = jaxdsa.segments_from_cu_seqlens(boundaries, 16)
        coordinates = jaxdsa.token_coordinates(ids)
        return jaxdsa.to_layout(coordinates, 2, layout=PER_DOCUMENT, document_offsets=offsets)

    chex.assert_trees_all_equal(stored([0, 0, 8, 8, 16, 16]), stored([0, 8, 16]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxdsa.segments_from_cu_seqlens([0, 5, 3], 8), "must not fall"),
        (lambda: jaxdsa.segments_from_cu_seqlens([0, 9], 8), "pass the end of the row, at 8"),
        (lambda: jaxdsa.segments_from_cu_seqlens([0.0, 4.0], 8), "integer"),
        (lambda: jaxdsa.segments_from_cu_seqlens([0, 5], 8, cu_seqlens_padded=[0, 4]), "room"),
        (lambda: jaxdsa.segments_from_cu_seqlens([0, 2, 4], 8, capacity=1), "at least 2"),
        (lambda: jaxdsa.pack_documents([[1]], 10, num_shards=4), "Pad to 16"),
        (lambda: jaxdsa.pack_documents([[]], 8), "no tokens"),
        (lambda: jaxdsa.pack_documents(["text"], 8), "array of tokens"),
        (lambda: jaxdsa.to_layout(np.ones((1, 8)), 2, shard=2), "below num_shards"),
    ],
)
def test_errors_say_how_to_fix_them(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_follow_positions_in_any_order_and_subset(layout):
    ids, offsets = segments([3, -1, 5, -3]), np.array([[0, 4, 12]])
    rows, stored = jaxdsa.to_layout(
        (np.arange(12)[None], ids), 2, layout=layout, document_offsets=offsets
    )
    with jax.set_mesh(cpu_mesh(cp=2)):
        found = jaxdsa.token_coordinates(
            stored, cp=ContextParallel("cp", layout=layout), document_offsets=offsets
        )
    found, rows = jax.device_get(found), rows[0]
    np.testing.assert_array_equal(
        found.position[0], np.array([0, 1, 2, 0, 0, 1, 2, 3, 4, 0, 0, 0])[rows]
    )
    np.testing.assert_array_equal(found.document, np.array([-1, 0, -1, 1])[stored])

    some = [11, 2, 7, 0, 5]
    mask = jaxdsa.causal_mask(found, jax.tree.map(lambda x: x[:, some], found))
    in_order = np.tri(12, dtype=bool) & (ids == ids.T) & (ids != 0)
    np.testing.assert_array_equal(mask[0], in_order[rows][:, rows[some]])
