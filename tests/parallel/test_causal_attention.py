import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsa
from jaxdsa import ContextParallel, reference
from tests.dense_support import dense_attention, dense_case
from tests.support import (
    EXCHANGES,
    LAYOUTS,
    XLA,
    assert_close,
    cpu_mesh,
    in_float64,
    on_ranks,
    primitives,
    segments,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def check(path, cp, ranks, ids, offsets=None, window=None):
    (*tokens, sinks), cotangent = dense_case(path, ids)

    def run(module, tokens, ids, cotangent, **options):
        attend = dense_attention(module, window=window, **options)
        results, gradients = attend((*tokens, sinks), (ids,), cotangent)
        return results, gradients[:3], gradients[3]

    ours = functools.partial(run, jaxdsa, implementation=path.implementation)
    got = on_ranks(ours, cp, ranks, offsets, tokens, ids, cotangent, ends_with_gradients=True)
    want = in_float64(functools.partial(run, reference), tokens, ids, cotangent)
    assert_close(got, want, path.tolerance)


@pytest.mark.parametrize(
    ("layout", "exchange", "ranks", "window"),
    [
        ("zigzag", "ring", 3, None),
        ("zigzag", "ring", 8, 40),
        slow("zigzag", "all_gather", 2, 300),
        slow("zigzag_per_document", "streaming", 4, None),
        slow("zigzag_per_document", "ring", 2, 9),
        slow("contiguous", "all_gather", 5, None),
        slow("contiguous", "streaming", 3, 1),
        slow("contiguous", "ring", 4, 250),
    ],
)
def test_layouts_exchanges_and_windows(path, layout, exchange, ranks, window):
    documents = map(np.ones, [450, 1, 2, 7, 22, 300])
    _, ids, offsets = jaxdsa.pack_documents(documents, 480, num_shards=ranks, layout=layout)
    check(
        path, ContextParallel("cp", layout=layout, exchange=exchange), ranks, ids, offsets, window
    )


def test_ranks_with_nothing_to_do(path):
    check(path, ContextParallel("cp"), 4, segments([3, -29], [-32]))


@pytest.mark.parametrize("explicit", [False, slow(True)])
def test_data_head_and_context_axes(explicit):
    ids = segments([30, -2], [7, 25])
    inputs, cotangent = dense_case(XLA, ids)
    cp = ContextParallel("cp", layout="contiguous", batch_axis="data", head_axis="heads")
    with jax.set_mesh(cpu_mesh(explicit, data=2, heads=2, cp=2)):
        placed = jax.device_put(cotangent, jax.P("data", "cp", "heads"))
        got = jax.device_get(jax.jit(dense_attention(jaxdsa, cp=cp))(inputs, (ids,), placed))
    want = in_float64(dense_attention(reference), inputs, (ids,), cotangent)
    assert_close(got, want, XLA.tolerance)


def traced(cp, backward=False, ranks=8, **options):
    def attend(*arrays):
        return jaxdsa.causal_attention(*arrays, cp=cp, **options).sum()

    arrays = (jax.ShapeDtypeStruct((1, 1024 * ranks, heads, 8), jnp.float32) for heads in (6, 2, 2))
    with jax.set_mesh(cpu_mesh(cp=ranks)):
        return jax.jit(jax.grad(attend, (0, 1, 2)) if backward else attend).trace(*arrays)


def moved(trace, collective):
    steps = (step for step in primitives(trace.jaxpr) if step.primitive.name.startswith(collective))
    return [x.aval.shape for step in steps for x in step.invars]


@pytest.mark.parametrize("exchange", EXCHANGES[:2])
def test_the_ring_moves_shards_of_keys_and_gathers_only_segment_ids(exchange):
    trace = traced(ContextParallel("cp", exchange=exchange), backward=True)
    shard = 1024 * 2 * 8  # Keys and values, then with their gradients, and those on the last hop.
    assert moved(trace, "ppermute") == [(2 * shard,), (4 * shard,), *[(1, 1024, 2, 8)] * 2]
    assert moved(trace, "all_gather") == [(1, 1024)]
    assert not re.search(r"\[1,8192,\d+,8\]", str(next(_bodies(trace, "shard_map"))))


def _bodies(trace, name):
    return (step.params["jaxpr"] for step in primitives(trace.jaxpr) if step.primitive.name == name)


def test_a_hops_transfers_do_not_wait_for_its_arithmetic():
    """They read only what the hop began with, so that XLA may run them beside it."""
    loops = _bodies(traced(ContextParallel("cp"), backward=True), "scan")
    hops = [x for x in loops if any(step.primitive.name == "ppermute" for step in x.eqns)]
    assert len(hops) == 2
    for hop in hops:
        made = {x for step in hop.eqns for x in step.outvars}
        sent = {x for step in hop.eqns if step.primitive.name == "ppermute" for x in step.invars}
        assert not sent & made


@pytest.mark.parametrize(("layout", "pieces"), [(LAYOUTS[0], 2), (LAYOUTS[2], 1)])
def test_a_window_moves_only_what_it_reaches(layout, pieces):
    trace = traced(ContextParallel("cp", layout=layout), window=33)
    assert moved(trace, "ppermute") == [(1, 32 * pieces, 2, 8)] * 4


def test_zigzag_gives_every_rank_the_same_area_in_every_hop():
    rows = jaxdsa.to_layout(np.arange(96)[None], 4).reshape(4, -1)
    areas = (rows[:, None, :, None] >= rows[None, :, None]).sum(axis=(2, 3))
    assert set(areas[~np.eye(4, dtype=bool)]) == {24 * 12} and set(np.diag(areas)) == {25 * 12}
