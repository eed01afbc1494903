"""The real kernel bodies on a CPU, with race detection and NaN in every fresh buffer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsa
from jaxdsa import reference
from jaxdsa._src.ops.sparse_mla import xla
from jaxdsa._src.sequence.selection import Selection
from tests import step_support as steps
from tests.decoding_support import check_attention_step, check_products
from tests.delta_support import check_delta, check_summaries, delta_case
from tests.dense_support import always_storing, check_dense, check_masked, dense_case
from tests.elementwise_support import check_convolution, check_heads, check_mixing, check_queries
from tests.experts_support import check_experts, check_fp8_experts
from tests.grouped_support import check_block_maxima, check_grouped, grouped_case
from tests.kernels.interpreter import interpreting
from tests.ops.test_found_on_the_way import check_scores, check_targets
from tests.rms_norm_support import check_rms_norm
from tests.support import (
    KERNELS,
    KERNELS_FP16,
    assert_close,
    attention,
    attention_case,
    check_attention,
    check_loss,
    check_topk,
    exhaustive,
    in_float64,
    index_case,
    loss,
    loss_case,
    normal,
    segments,
    with_rotation,
)

pytestmark = pytest.mark.interpreted


@pytest.fixture(autouse=True)
def interpreter():
    with interpreting("9.0"):
        yield


@pytest.mark.parametrize(
    ("path", "heads", "slots", "widths"),
    [
        (KERNELS, 3, 270, (576, 512)),
        exhaustive(KERNELS_FP16, 96, 200, (576, 512)),
        (KERNELS, 130, 1, (96, 64)),
    ],
)
def test_attention(path, heads, slots, widths):
    inputs, indices, cotangent, options = attention_case(path, 3, heads, slots, widths)
    indices[0, 1], indices[0, 2, :64] = -1, -1
    check_attention(path, inputs, indices, cotangent, options)


@pytest.mark.parametrize(
    ("lengths", "heads", "widths", "size", "slots", "repeatable"),
    [
        ([3, -1], (6, 2), (192, 64), 1, 70, False),
        ([5], (2, 1), (64, 64), 4, 1, True),
        ([70, 3], (2, 1), (96, 64), 66, 1, False),
    ],
)
def test_grouped_attention(lengths, heads, widths, size, slots, repeatable):
    case = grouped_case(KERNELS, segments(lengths), heads, widths, size, slots)
    check_grouped(KERNELS, case, size, True, repeatable=repeatable)


def test_grouped_attention_in_parts(monkeypatch):
    from jaxdsa._src.kernels.common import grouped

    monkeypatch.setattr(grouped, "_CACHED_BYTES", 1)
    monkeypatch.setattr(grouped, "_SHORTEST_PART", 1)
    inputs, (indices, ids), cotangent = grouped_case(KERNELS, segments([3]), (2, 2), (8, 8), 1, 130)
    indices[0, 2, 0] = np.arange(130) // 50  # Each tile ends on another row.
    check_grouped(KERNELS, (inputs, (indices, ids), cotangent))


def test_the_maxima_of_blocks():
    check_block_maxima(KERNELS, 3, 7, 3, 64)


def test_the_targets_and_scores_found_on_the_way():
    check_targets(KERNELS, 3, 3, 200)
    check_scores(KERNELS, 20)


@pytest.mark.parametrize("heads", [2, 96])
def test_a_query_with_no_key_may_hold_nan(heads):
    inputs, indices, cotangent, options = attention_case(KERNELS, 3, heads, 5)
    indices[0, 1] = -1
    want = in_float64(attention(reference, **options), inputs, (indices,), cotangent)
    inputs[0][0, 1] = cotangent[0][0, 1] = np.nan
    got = jax.jit(attention(jaxdsa, **options))(inputs, (indices,), cotangent)
    assert_close(got, want, KERNELS.tolerance)


@pytest.mark.parametrize(
    ("heads", "widths", "pairs"), [(2, (512, 512), 32), exhaustive(96, (300, 270), 60)]
)
def test_attention_with_inverse_rope(heads, widths, pairs):
    inputs, indices, cotangent, options = attention_case(KERNELS, 3, heads, 70, widths)
    indices[0, 1], indices[0, 2, 5:] = -1, -1
    check_attention(KERNELS, inputs, indices, cotangent, with_rotation(options, indices, pairs))


def test_attention_to_more_rows_than_the_cache_holds(monkeypatch):
    from jaxdsa._src.kernels.sm90.sparse import locality

    monkeypatch.setattr(locality, "_CACHED_ELEMENTS", 1)
    check_attention(KERNELS, *attention_case(KERNELS, 2, 96, 70, (320, 256)))


@pytest.mark.parametrize(("heads", "repeatable"), [(2, False), exhaustive(2, True), (96, True)])
def test_attention_to_a_list_and_ranges_in_several_launches(monkeypatch, heads, repeatable):
    from jaxdsa._src.kernels.sm90.sparse import backend as sparse_attention
    from jaxdsa._src.kernels.sm90.sparse import locality

    monkeypatch.setattr(locality, "_CACHED_ELEMENTS", 1)
    monkeypatch.setattr(sparse_attention, "_P_DS_BYTES", 1)
    monkeypatch.setattr(sparse_attention, "_REPEATABLE_BYTES", 1)
    monkeypatch.setattr(sparse_attention, "sm_count", lambda: 3)
    (query, kv, _), indices, (d_out, delta), options = attention_case(
        KERNELS, 2, heads, 5, rows=90, batch=2
    )
    ranges = np.int32(
        [[[[3, 0], [9, 80]], [[70, 0], [10, 90]]], [[[80, 1], [0, 0]], [[83, 2], [0, 4]]]]
    )
    selection = Selection(indices, tuple(map(tuple, ranges)), longest_ranges=(67, 4))

    def both_passes(backend):
        out, lse = backend.forward(
            query, jnp.asarray(kv), selection, normal(2, 2, heads), None, **options
        )
        return (
            out,
            lse,
            backend.backward(
                query,
                jnp.asarray(kv),
                selection,
                d_out,
                None if repeatable else out,
                lse,
                delta,
                None,
                scale=options["scale"],
                repeatable=repeatable,
            ),
        )

    got, want = (
        jax.jit(both_passes, static_argnums=0)(backend) for backend in (sparse_attention, xla)
    )
    assert_close(got, want, KERNELS.tolerance)


def test_selection_in_several_launches(monkeypatch):
    from jaxdsa._src.kernels.common.indexer import topk

    monkeypatch.setattr(topk, "_MOST_BYTES", 1)
    ids = segments([9, -110, 12, -130, 6, -3])
    check_topk(KERNELS, index_case(KERNELS, *ids.shape, heads=7), ids, topk=5)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_running_selection_over_long_ranges(fp8):
    from jaxdsa._src.kernels.sm90.indexer.backend import TOPK
    from jaxdsa._src.ops.indexer_topk import xla

    query, key, weights = map(jnp.asarray, index_case(KERNELS, 1, 4, heads=2, rows=2300))
    scales = jnp.float32(1 << np.arange(2300)[None] % 3) if fp8 else None
    if fp8:
        query, key = (x.astype(jnp.float8_e4m3fn) for x in (query, key))
    slots = np.int32([[21, 2200, 7, 40]]), np.int32([[2290, 2300, 7, 50]])

    def two_hops(backend):
        best = backend.nothing_selected(query, 33)
        for hop in 1, 0:  # The second hop's rows lie between the first's, and win its ties.
            rows = 2 * jnp.arange(2300)[None] + hop
            best = backend.select(query, key, weights, scales, slots, rows, best, topk=33)
        return backend.ascending_rows(best, topk=33, merged=True)

    np.testing.assert_array_equal(*(jax.jit(functools.partial(two_hops, b))() for b in (TOPK, xla)))


@pytest.mark.parametrize(("sizes", "slots"), [((130, 576, 70, 128), 130), ((3, 24, 3, 8), 3)])
def test_sparse_loss(sizes, slots):
    ids = segments([2, -1])
    indices = np.random.default_rng(0).integers(-1, 3, (1, 3, slots), np.int32)
    check_loss(KERNELS, *loss_case(KERNELS, ids, *sizes), indices, ids)


def test_a_repeatable_loss_in_several_launches(monkeypatch):
    from jaxdsa._src.kernels.common.indexer import loss as indexer_loss

    monkeypatch.setattr(indexer_loss, "_UPDATE_BYTES", 50_000)
    ids = segments([4, -1])
    indices = np.random.default_rng(0).integers(-1, 5, (1, 5, 70), np.int32)
    check_loss(KERNELS, *loss_case(KERNELS, ids), indices, ids, repeatable=True)


@pytest.mark.parametrize(
    ("ids", "sizes"),
    [(segments([3, -1, 2]), (3, 300)), (segments([130, -1, 2], [133]), (4, 192, 2, 128, (2,)))],
)
def test_dense_loss(ids, sizes):
    indexer, teacher, cotangent = loss_case(KERNELS, ids, *sizes)
    arguments = indexer, (*teacher, None, ids), cotangent
    lse = normal(0, *ids.shape, sizes[0])
    got = jax.jit(loss(jaxdsa, lse=lse))(*arguments)
    assert_close(got, in_float64(loss(reference, lse=lse), *arguments), KERNELS.tolerance)


@pytest.fixture
def forward_unwatched(monkeypatch):
    """The detector takes two blocks' registers for one, so it sees the forward pass only alone."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxdsa._src.kernels.sm90.dense import backend

    def unwatched(*arguments, launch=backend.KERNELS.attend_ranges):
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
            return launch(*arguments)

    kernels = backend.KERNELS._replace(attend_ranges=unwatched)
    monkeypatch.setattr(backend, "forward", functools.partial(backend.forward, kernels=kernels))


@pytest.mark.parametrize(
    ("heads", "widths"),
    [((2, 1), (128, 128)), ((1, 1), (24, 16)), ((1, 1), (192, 128)), ((1, 1), (256, 256))],
)
def test_causal_attention(forward_unwatched, heads, widths):
    ids = segments([140, -2, 9])
    check_dense(KERNELS, ids, *dense_case(KERNELS, ids, heads, widths))


def test_causal_attention_that_stores_p_and_ds(forward_unwatched, monkeypatch):
    always_storing(monkeypatch, stored_bytes=1)
    ids = segments([140, -2, 9])
    check_dense(KERNELS, ids, *dense_case(KERNELS, ids, (2, 1), (192, 192)))


def test_a_mask_within_the_ranges(forward_unwatched):
    check_masked(KERNELS, 70, 200, (192, 128))


def test_one_block_of_causal_attention_over_several_tiles():
    from jaxdsa._src.kernels.sm90.dense import backend
    from jaxdsa._src.ops.causal_attention import xla

    arrays = [jnp.asarray(normal(n, 1, n, 1, 64, dtype=KERNELS.dtype)) for n in (100, 500)]
    token = jnp.arange(100)[None]
    given = *arrays, arrays[1], (token, token + 400), jnp.zeros((1, 1))
    got, want = (jax.jit(functools.partial(x.forward, scale=0.1))(*given) for x in (backend, xla))
    assert_close(got, want, KERNELS.tolerance)


@pytest.mark.parametrize(
    ("kind", "heads", "widths", "gate"),
    [("gdn", (1, 2), (128, 128), "softplus"), ("kda", (1, 1), (96, 48), "bounded")],
)
def test_delta_rule(kind, heads, widths, gate):
    ids = segments([70, -2, 30, 1, 40])
    case = delta_case(KERNELS, kind, ids, heads, widths, gate)
    for name in "query", "key", "value", "beta":
        case.inputs[name][ids == 0] = np.nan
    check_delta(KERNELS, case)


def test_delta_rule_with_a_launch_for_each_backward_scan(monkeypatch):
    from jaxdsa._src.kernels.sm90.delta import scan

    monkeypatch.setattr(scan, "_HEADS_AT_FULL_BANDWIDTH", 1)
    check_delta(KERNELS, delta_case(KERNELS, "gdn", segments([70, -2, 9]), (1, 1), (80, 72)))


@pytest.mark.parametrize("kind", ["gdn", "kda"])
def test_delta_summaries(kind):
    from jaxdsa._src.kernels.sm90.delta.backend import BACKEND

    check_summaries(BACKEND, kind)


@pytest.mark.parametrize("check", steps.CHECKS)
def test_a_decoding_step(check):
    check(KERNELS, 1)


@pytest.mark.parametrize(
    ("tokens", "inputs", "columns", "stored"),
    [(3, 256, [64], jnp.bfloat16), (33, 448, [64, 64], jnp.float32)],
)
def test_a_steps_products(tokens, inputs, columns, stored):
    check_products(tokens, inputs, columns, stored, jnp.bfloat16)


def test_a_steps_attention():
    check_attention_step([(3, 70), None], 2, 1, 64, 8, True, jnp.bfloat16)


@pytest.mark.parametrize("has_sinks", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_step_in_a_ring(has_sinks):
    check_attention_step([(0, 70, 5), (0, 3, 3)], 2, 1, 64, 8, False, jnp.bfloat16, has_sinks)


@pytest.mark.parametrize(("width", "pairs", "activation"), [(128, 64, None), (40, 3, "silu")])
def test_heads(width, pairs, activation):
    check_heads(KERNELS, (2, 17, 2, width), True, pairs, activation)


@pytest.mark.parametrize("normalises", [False, True])
def test_queries(normalises):
    check_queries(KERNELS, (1, 17, 2, 70), 5, normalises)


def test_mixing():
    check_mixing(KERNELS, (1, 5, 2, 600), 2)


@pytest.mark.parametrize("has_halo", [False, True])
def test_convolution(has_halo):
    check_convolution(KERNELS, segments([120, 1, -2, 8]), 7, 4, has_halo)


def test_rms_norm():
    check_rms_norm(KERNELS, segments([9, -2, 8]), 128, uses_residual=True)


def test_experts():
    check_experts(KERNELS, np.int32([[3, 0], [3, -1]] * 70), 256, 64)


@pytest.mark.parametrize(
    "format", ["fp8", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("mxfp4", "nvfp4"))]
)
def test_narrow_experts(format):
    """Tiles with over and under 64 rows, a spare slab, and two scales in each direction."""
    routes = np.int32([[3, 0], [3, -1], [3, -1]] * 24)
    check_experts(KERNELS, routes, 192, 134, biases=True, format=format, in_stack=True)


def test_experts_in_fp8():
    check_fp8_experts(
        KERNELS, np.int32([[3, 0], [3, -1], [3, -1]] * 24), 192, 64, biases=True, format="fp8"
    )


@pytest.mark.exhaustive
def test_learning_experts_and_adapters_of_a_high_rank_in_fp8():
    check_fp8_experts(KERNELS, np.int32([[3, 0]] * 9), 256, 64, rank=70, biases=True)


@pytest.mark.exhaustive
def test_adapters_of_a_high_rank_beside_narrow_experts():
    check_experts(KERNELS, np.int32([[3, 0]]), 320, 64, rank=70, biases=True, format="nvfp4")


@pytest.mark.exhaustive
def test_biases_of_a_few_experts_and_tiles_of_192_columns():
    check_experts(KERNELS, np.int32([[3, 1]]), 192, 64, biases=True)
