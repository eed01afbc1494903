"""The delta rule under context parallelism. Gates are weak: strong ones hide a lost state."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxdsa
from jaxdsa import ContextParallel
from jaxdsa._src.parallel.context import run_sharded
from jaxdsa._src.parallel.relayout import in_whole_pieces
from tests.delta_support import Case, assert_passes_close, both_passes, delta_case, expected
from tests.support import XLA, cpu_mesh, on_ranks, primitives, ranks_are_mapped, segments

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def check(path, case, cp, ranks, offsets=None):
    inputs = dict(case.inputs)
    initial = inputs.pop("initial_state")

    def run(inputs, ids, d_out, *, cp, document_offsets):
        local = Case(inputs | {"initial_state": initial}, ids, (d_out, case.cotangent[1]))
        options = {"implementation": path.implementation, "document_offsets": document_offsets}
        if ranks_are_mapped():  # The shared state's cotangent is then summed over the ranks.
            local = local._replace(cotangent=(d_out, case.cotangent[1] / ranks))
        (out, final), gradients = both_passes(local, cp=cp, **options)
        states = final / ranks if ranks_are_mapped() else final, gradients.pop("initial_state")
        return out, gradients, states

    arrays = inputs, case.segment_ids, case.cotangent[0]
    out, gradients, (final, d_initial) = on_ranks(
        run, cp, ranks, offsets, *arrays, ends_with_gradients=True
    )
    got = (out, final), gradients | {"initial_state": d_initial}
    assert_passes_close(got, expected(case), path.tolerance)


def rows(tokens):
    """One document; a start on every boundary; whole pieces of padding; a last id that returns."""
    eighth, ids = tokens // 8, np.arange(tokens, dtype=np.int32)
    starts_late = segments([-3 * eighth, 2 * eighth + 1, 1 - 3 * eighth])[0]
    gap = np.where(ids // eighth % 4 == 2, 0, 2**31 - 1)
    return np.int32([0 * ids + 1, ids // eighth + 1, starts_late, gap, (ids + 5) // 37 % 2 + 1])


@pytest.mark.parametrize(
    ("kind", "ranks", "layout", "tokens"),
    [
        ("gdn", 4, "zigzag", 96),
        ("kda", 3, "contiguous", 216),
        slow("kda", 2, "zigzag", 280),
        slow("gdn", 2, "contiguous", 144),
        slow("gdn", 3, "zigzag", 48),
        slow("kda", 8, "zigzag", 16),
        slow("gdn", 8, "contiguous", 72),
    ],
)
def test_every_rank_equals_one_device(path, kind, ranks, layout, tokens):
    check(path, delta_case(path, kind, rows(tokens)), ContextParallel("cp", layout=layout), ranks)


@pytest.mark.parametrize(("kind", "ranks"), [("gdn", 3), slow("kda", 4), slow("gdn", 8)])
def test_the_per_document_layout(path, kind, ranks):
    cp = ContextParallel("cp", layout="zigzag_per_document")
    documents = map(np.ones, [96, 1, 2, 7, 22, 45, 3, *[1] * 9])
    _, ids, offsets = jaxdsa.pack_documents(documents, 96, num_shards=ranks, layout=cp.layout)
    check(path, delta_case(path, kind, ids), cp, ranks, offsets)


@functools.cache
def moving_there_and_back(ranks):
    def local(shards, x):
        _, there, back = in_whole_pieces(shards)
        return there(x), back(there(x))

    cp = ContextParallel("cp", layout="zigzag_per_document")
    return jax.jit(lambda x, offsets: run_sharded(local, cp, (x,), ("B T",), "B T", offsets))


@settings(max_examples=60)
@given(st.sampled_from([2, 5, 8]), st.lists(st.integers(0, 23), min_size=6, max_size=6))
@example(8, [11, 15, 15, 18, 21, 23])  # A hand that is not full, before any for the last rank.
def test_changing_layout_loses_no_token(ranks, cuts):
    offsets, tokens = 2 * ranks * np.int32([[0, *sorted(cuts)]]), np.arange(46 * ranks)[None]
    stored = jaxdsa.to_layout(tokens, ranks, layout="zigzag_per_document", document_offsets=offsets)
    with jax.set_mesh(cpu_mesh(cp=ranks)):
        np.testing.assert_array_equal(
            moving_there_and_back(ranks)(stored, offsets), (tokens, stored)
        )


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_data_head_and_context_axes(explicit):
    case = delta_case(XLA, "kda", rows(24)[:4], heads=(2, 4), gate="bounded")
    cp = ContextParallel("cp", layout="contiguous", batch_axis="data", head_axis="heads")

    def place(x):
        axes = {(4, 24): ("data", "cp", "heads"), (4, 4): ("data", "heads")}
        return jax.device_put(x, jax.P(*axes.get(x.shape[:2], ["heads"])[: x.ndim]))

    with jax.set_mesh(cpu_mesh(explicit, data=2, heads=2, cp=2)):
        got = jax.jit(functools.partial(both_passes, cp=cp))(jax.tree.map(place, case))
    assert_passes_close(jax.device_get(got), expected(case), XLA.tolerance)


@pytest.mark.parametrize("tokens", [64, 4096])
def test_only_float32_summaries_travel_once_each_way(tokens):
    inputs = delta_case(XLA._replace(dtype="bfloat16"), "kda", segments([tokens])).inputs
    del inputs["initial_state"]

    def loss(inputs):
        return jaxdsa.gated_delta_rule(**inputs, cp=ContextParallel("cp")).sum()

    with jax.set_mesh(cpu_mesh(cp=4)):
        steps = primitives(jax.make_jaxpr(jax.grad(loss))(inputs))
    kinds = "all_gather", "ppermute", "all_to_all", "psum", "reduce_scatter"
    sent = [step.invars[0].aval for step in steps if step.primitive.name.startswith(kinds)]
    pieces, heads, key_dim, value_dim, id_bytes = 2, 2, 10, 6, 12
    forward, backward = heads * key_dim * (key_dim + value_dim), heads * key_dim * value_dim
    assert [(x.dtype, x.size) for x in sent] == [
        ("float32", pieces * size) for size in (forward + id_bytes, backward)
    ]
