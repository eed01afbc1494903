import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdsa
from jaxdsa import ContextParallel
from tests.support import LAYOUTS, cpu_mesh, golden, normal, on_ranks, primitives, segments


def rolled_by_hand(values, ids, shift, fill=0):
    result = np.full_like(values, fill)
    for row, token in np.argwhere(ids != 0):
        low, high = sorted((token, token + shift))
        if low >= 0 and high < ids.shape[1] and (ids[row, low : high + 1] == ids[row, token]).all():
            result[row, token] = values[row, token + shift]
    return result


def test_nothing_crosses_a_document():
    roll = functools.partial(jaxdsa.mtp_roll, segment_ids=segments([3, 5]))
    tokens = np.arange(1, 9)[None]
    assert roll(tokens).tolist() == [[2, 3, 0, 5, 6, 7, 8, 0]]
    assert (
        roll(roll(tokens)).tolist() == roll(tokens, shift=2).tolist() == [[3, 0, 0, 6, 7, 8, 0, 0]]
    )


def test_zigzag_shards():
    tokens, ids = jaxdsa.to_layout((np.arange(1, 9)[None], segments([3, 5])), 2)
    with jax.set_mesh(cpu_mesh(cp=2)):
        rolled = jaxdsa.mtp_roll(tokens, segment_ids=ids, cp=ContextParallel("cp"))
    assert rolled.tolist() == [[2, 3, 8, 0, 0, 5, 6, 7]]


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("kind", ["whole", "packed"])
def test_megatron_slot_for_slot(ranks, kind):
    data = golden("op_zigzag_roll")
    tokens, ids, offsets = data[f"cp{ranks}/{kind}_tokens"][None], None, None
    cp = ContextParallel("cp", layout="zigzag" if kind == "whole" else "zigzag_per_document")
    if kind == "packed":
        ids, offsets = jaxdsa.segments_from_cu_seqlens(
            np.cumsum([0, *data["doc_lengths"]]),
            tokens.size,
            cu_seqlens_padded=data[f"cp{ranks}/cu_seqlens_padded"],
        )
    rows, tokens, ids = jaxdsa.to_layout(
        (np.arange(tokens.size)[None], tokens, ids),
        ranks,
        layout=cp.layout,
        document_offsets=offsets,
    )
    np.testing.assert_array_equal(rows.reshape(ranks, -1), data[f"cp{ranks}/{kind}_rows"])
    with jax.set_mesh(cpu_mesh(cp=ranks)):
        for times in 1, 2:
            tokens = jaxdsa.mtp_roll(tokens, segment_ids=ids, cp=cp, document_offsets=offsets)
            want = data[f"cp{ranks}/{kind}_roll{times}"]
            np.testing.assert_array_equal(np.reshape(tokens, (ranks, -1)), want)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=5)
@given(
    st.integers(1, 8),
    st.lists(st.integers(0, 60), min_size=1, max_size=9),
    st.sampled_from([1, 2, -1, 0, 5, -13, 23, 1000]),
)
def test_any_shift_of_any_tree_with_its_gradient(layout, ranks, lengths, shift):
    documents = map(np.ones, [1, *lengths])
    _, ids, offsets = jaxdsa.pack_documents(documents, 12 * ranks, num_shards=ranks, layout=layout)
    values, cotangent = normal(0, *ids.shape, 2, 3), normal(1, *ids.shape, 2, 3)
    others = {"mask": values[..., 0, 0] > 0, "bytes": (9 * values[..., 0]).astype(np.int8)}

    def run(values, others, cotangent, ids, **placement):
        roll = functools.partial(jaxdsa.mtp_roll, shift=shift, segment_ids=ids, fill=1, **placement)
        rolled, pull_back = jax.vjp(roll, values)
        return (rolled, roll(others)), *pull_back(cotangent)

    cp = ContextParallel("cp", layout=layout)
    got = on_ranks(run, cp, ranks, offsets, values, others, cotangent, ids)
    want = jax.tree.map(lambda x: rolled_by_hand(x, ids, shift, fill=1), (values, others))
    chex.assert_trees_all_equal(got, (want, rolled_by_hand(cotangent, ids, -shift)), strict=True)


def test_exchanges_do_not_grow_with_the_documents():
    def collectives(documents):
        ids, offsets = jaxdsa.segments_from_cu_seqlens(
            np.linspace(0, 1600, documents + 1, dtype=int), 1600
        )
        cp = ContextParallel("cp", layout="zigzag_per_document")
        roll = functools.partial(jaxdsa.mtp_roll, segment_ids=ids, cp=cp, document_offsets=offsets)
        with jax.set_mesh(cpu_mesh(cp=4)):
            names = [
                step.primitive.name
                for step in primitives(jax.make_jaxpr(roll)(jnp.ones((1, 1600))))
            ]
        return names.count("ppermute"), names.count("all_gather")

    assert collectives(2) == collectives(200) == (2, 1)
