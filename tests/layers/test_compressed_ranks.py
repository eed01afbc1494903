"""DeepSeek-V4's layer under context parallelism."""

import functools

import jax
import pytest

import jaxdsa
from jaxdsa import ContextParallel
from tests.layers.support import check_on_ranks, packed, results_and_gradients, small_v4
from tests.support import (
    XLA,
    assert_close,
    cpu_mesh,
    exhaustive,
    primitives,
)


def check(path, kind, cp, ranks, lengths, tokens, **options):
    check_on_ranks(path, functools.partial(small_v4, kind, **options), cp, ranks, lengths, tokens)


@pytest.mark.parametrize(
    ("kind", "ranks", "layout", "exchange", "stage"),
    [
        ("window", 2, "zigzag", "ring", "sparse"),
        exhaustive("window", 3, "contiguous", "streaming", "sparse"),
        ("window", 4, "zigzag_per_document", "all_gather", "sparse"),
        exhaustive("window", 8, "zigzag", "streaming", "sparse"),
        exhaustive("sparse", 2, "zigzag_per_document", "streaming", "sparse"),
        ("sparse", 3, "zigzag", "streaming", "warmup"),
        exhaustive("sparse", 4, "contiguous", "all_gather", "sparse"),
        exhaustive("sparse", 8, "zigzag", "ring", "sparse"),
        exhaustive("heavy", 2, "contiguous", "ring", "sparse"),
        exhaustive("heavy", 3, "zigzag", "all_gather", "sparse"),
        ("heavy", 4, "zigzag_per_document", "ring", "sparse"),
        ("heavy", 8, "contiguous", "streaming", "sparse"),
    ],
)
@pytest.mark.slow
def test_packed_rows_equal_one_device(precise_path, kind, ranks, layout, exchange, stage):
    cp, changes = ContextParallel("cp", layout=layout, exchange=exchange), {}
    if kind == "heavy":
        changes["compress_ratio"] = 11
    check(precise_path, kind, cp, ranks, [1, 2, 7, 22, 45, 3], 48, stage=stage, changes=changes)


@pytest.mark.slow
def test_windows_and_groups_that_span_ranks(precise_path):
    cp = ContextParallel("cp", exchange="streaming")
    check(precise_path, "heavy", cp, 8, [256, 30, 200], 256, changes={"sliding_window": 128})


@pytest.mark.slow
def test_data_head_and_context_axes():
    cp = ContextParallel("cp", layout="zigzag_per_document", batch_axis="data", head_axis="heads")
    arrays, offsets = packed([30, 3, 41], 48, 2, cp.layout)
    layout = {"num_shards": 2, "layout": cp.layout, "document_offsets": offsets}
    run = jax.jit(results_and_gradients)
    want = run(small_v4("sparse"), *arrays)
    with jax.set_mesh(cpu_mesh(True, data=2, heads=2, cp=2)):
        stored = jax.device_put(jaxdsa.to_layout(arrays, **layout), jax.P("data", "cp"))
        *tokens, gradients = jax.device_get(
            run(small_v4("sparse", cp=cp), *stored, document_offsets=offsets)
        )
    assert_close((*jaxdsa.from_layout(tokens, **layout), gradients), want, XLA.tolerance)


@pytest.mark.parametrize(
    ("kind", "rows"), [("window", {14}), ("sparse", {14, 258}), ("heavy", {14, 254, 10})]
)
def test_only_halos_and_compressed_rows_travel(kind, rows):
    """A shard has 1,024 tokens in two pieces. Each piece has a halo of 7, or 127 for its groups."""
    x = jax.ShapeDtypeStruct((1, 4096, 20), "float32")
    with jax.set_mesh(cpu_mesh(cp=4)):
        jaxpr = jax.make_jaxpr(results_and_gradients)(
            small_v4(kind, cp=ContextParallel("cp")), x, x
        )
    sent = [
        step.invars[0].aval
        for step in primitives(jaxpr)
        if step.primitive.name in ("ppermute", "all_gather")
    ]
    assert {array.shape[1] for array in sent if array.dtype == "float32"} == rows
