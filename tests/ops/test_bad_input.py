import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsa
from jaxdsa import ContextParallel, InverseRope
from tests.support import cpu_mesh

QUERY, KV, INDICES = np.ones((1, 8, 3, 4), "f"), np.ones((1, 8, 4), "f"), np.zeros((1, 8, 2), "i")
WEIGHTS = QUERY[..., 0]
GOOD = {
    "sparse_mla": {"query": QUERY, "kv": KV, "indices": INDICES, "scale": 1.0},
    "indexer_topk": {"query": QUERY, "key": KV, "weights": WEIGHTS, "topk": 2},
    "indexer_loss": {
        "index_query": QUERY,
        "index_key": KV,
        "index_weights": WEIGHTS,
        "query": QUERY,
        "kv": KV,
        "indices": INDICES,
        "scale": 1.0,
    },
    "mtp_roll": {"tree": KV},
}
PER_DOCUMENT = ContextParallel("cp", layout="zigzag_per_document")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("sparse_mla", {"query": QUERY[0]}, r"\[B, T, H, D\].*\(8, 3, 4\)"),
        ("sparse_mla", {"query": [1.0]}, "must be an array.*list"),
        ("sparse_mla", {"kv": KV[..., :3]}, r"D = 4.*\(1, 8, 3\)"),
        ("sparse_mla", {"kv": KV.astype("float16")}, "query is float32, kv is float16"),
        ("sparse_mla", {"indices": INDICES.astype("f")}, "integer type, got float32"),
        ("sparse_mla", {"indices": INDICES[..., :0]}, "no empty axis"),
        ("sparse_mla", {"sinks": np.ones(2)}, "H = 3"),
        (
            "sparse_mla",
            {"inverse_rope": InverseRope(INDICES[..., 0], np.ones(3))},
            "6 channels, but the value has 4",
        ),
        (
            "sparse_mla",
            {"inverse_rope": InverseRope(INDICES[:, :3, 0], np.ones(1))},
            "positions.*T = 8",
        ),
        ("sparse_mla", {"inverse_rope": (INDICES[..., 0], np.ones(1))}, "jaxdsa.InverseRope"),
        ("sparse_mla", {"value_dim": 5}, "at most the width of kv, 4; got 5"),
        ("sparse_mla", {"scale": float("nan")}, "positive Python number"),
        ("sparse_mla", {"scale": [1]}, "positive Python number"),
        (
            "sparse_mla",
            {"implementation": "triton"},
            "'mosaic_gpu', 'portable', 'xla', None; got 'triton'",
        ),
        ("sparse_mla", {"cp": "cp"}, "jaxdsa.ContextParallel"),
        ("sparse_mla", {"cp": ContextParallel("ring")}, "no axis 'ring'"),
        (
            "sparse_mla",
            {"cp": ContextParallel("cp", head_axis="heads")},
            "heads, 3, must be a multiple of 2",
        ),
        (
            "sparse_mla",
            {"cp": ContextParallel("cp", batch_axis="heads")},
            "batch, 1, must be a multiple of 2",
        ),
        ("sparse_mla", {"cp": PER_DOCUMENT}, "needs document_offsets"),
        ("indexer_topk", {"segment_ids": -INDICES[..., 0] - 1}, "Mark padding with 0"),
        ("indexer_topk", {"topk": 0}, "at least 1, got 0"),
        ("indexer_topk", {"topk": 65_537}, "topk must be at most 65536"),
        ("indexer_topk", {"weights": WEIGHTS[..., :2]}, "G = 3"),
        ("indexer_topk", {"segment_ids": np.ones(8, "i")}, r"\[B, T\]"),
        ("indexer_topk", {"key": KV[:, :1], "compress_ratio": 4}, "2 rows, got 1"),
        ("indexer_loss", {"dense": True}, "got both"),
        ("indexer_loss", {"indices": None}, "got neither"),
        ("indexer_loss", {"lse": KV}, "H = 3"),
        ("mtp_roll", {"shift": 1.5}, "Python integer"),
        ("mtp_roll", {"tree": (KV, KV[:, :4])}, "must share"),
        ("mtp_roll", {"tree": KV[0, 0]}, "Add a batch axis"),
        ("mtp_roll", {"tree": KV[:, :6], "cp": ContextParallel("cp")}, "Pad to 8 tokens"),
        (
            "mtp_roll",
            {"cp": PER_DOCUMENT, "document_offsets": np.int32([[0, 8, 4]])},
            "must not fall",
        ),
        ("mtp_roll", {"cp": PER_DOCUMENT, "document_offsets": np.int32([[0, 12]])}, "pass the end"),
        (
            "mtp_roll",
            {"cp": PER_DOCUMENT, "document_offsets": np.int32([[0, 3, 8]])},
            "multiples of 4",
        ),
        ("mtp_roll", {"cp": PER_DOCUMENT, "document_offsets": np.int32([[4, 8]])}, "start at 0"),
    ],
)
def test_errors_name_the_cause(name, change, message):
    with jax.set_mesh(cpu_mesh(cp=2, heads=2)), pytest.raises(ValueError, match=message):
        getattr(jaxdsa, name)(**GOOD[name] | change)


@pytest.mark.parametrize(
    "options", [{"layout": "striped"}, {"exchange": "tree"}, {"head_axis": "cp"}, {"batch_axis": 0}]
)
def test_bad_context_parallel(options):
    with pytest.raises(ValueError, match="must be"):
        ContextParallel("cp", **options)


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [(1, [0, 8, 4], "must not fall"), (1, [0, 4, 12], "pass the end"), (-1, [0, 4, 8], "negative")],
)
def test_checking_mode_checks_traced_values(ids, offsets, message):
    def roll(ids, offsets):
        return jaxdsa.mtp_roll(KV, segment_ids=ids, cp=PER_DOCUMENT, document_offsets=offsets)

    roll, good = jax.jit(roll), (jnp.ones((1, 8), int), jnp.array([[0, 4, 8]]))
    with jax.set_mesh(cpu_mesh(cp=2)):
        want = roll(*good)
        with jaxdsa.checking_mode():
            np.testing.assert_array_equal(roll(*good), want)
        with pytest.raises(ValueError, match=message), jaxdsa.checking_mode():
            roll(ids * good[0], jnp.array([offsets]))


def test_import_is_light_and_checks_survive_optimisation():
    program = """
import sys, jaxdsa, numpy
print([name for name in sys.modules if name.startswith(("flax", "jaxdsa._src.kernels"))])
jaxdsa.to_layout(numpy.ones((1, 5)), 2)
"""
    result = subprocess.run([sys.executable, "-O", "-c", program], capture_output=True, text=True)
    assert result.stdout == "[]\n"
    assert "Pad to 8 tokens" in result.stderr


def test_more_keys_than_an_index_can_name():
    query, kv = np.ones((2, 1, 1, 1), "f"), jax.ShapeDtypeStruct((2, 2**30, 1), "float32")
    with pytest.raises(ValueError, match=r"fewer than 2\^31 keys, got 2 x 1073741824"):
        jax.eval_shape(
            lambda kv: jaxdsa.sparse_mla(query, kv, query[:, 0].astype(int), scale=1), kv
        )
