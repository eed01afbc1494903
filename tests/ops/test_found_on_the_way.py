"""The attention and the selection give a layer's loss its terms."""

import jax
import numpy as np
import pytest

from jaxdsa._src.ops.indexer_loss.core import loss_options
from jaxdsa._src.ops.indexer_topk.core import select_rows, topk_options
from jaxdsa._src.ops.sparse_mla.core import sparse_mla_options
from jaxdsa._src.parallel.context import run_sharded
from jaxdsa._src.sequence import bits
from tests.support import KERNELS, attention_case, index_case, normal, segments


def check_targets(path, tokens, heads, slots, widths=(24, 16)):
    (query, kv, _), indices, _, options = attention_case(path, tokens, heads, slots, widths)
    indices[0, 1], indices[0, 2, :70] = -1, -1
    backend = sparse_mla_options(path.dtype, *widths, 1, path.implementation, False).backend
    got = jax.jit(lambda *x: backend.forward_with_targets(*x, **options))(query, kv, indices)[2]
    valid = (indices >= 0) & (indices < kv.shape[1])
    keys = np.float32(kv[0, np.where(valid, indices, 0)])
    logits = options["scale"] * np.float32(query) @ keys.mT
    want = np.asarray(jax.nn.softmax(logits, where=valid[:, :, None]).sum(axis=2))
    # One rounding of P to 16 bits.
    np.testing.assert_allclose(np.exp(got)[valid], want[valid], rtol=2**-8 + 1e-4)


def check_scores(path, tokens):
    def select(shards, query, key, weights, ids):
        visible = shards.visible_rows(ids)
        return select_rows(shards, query, key, weights, visible, options=options, with_scores=True)

    ids, options = segments([tokens - 5, -2, 3]), topk_options(path.dtype, 8, 7, False, path[0])
    query, key, weights = inputs = index_case(path, 1, tokens)
    rows, got = jax.device_get(run_sharded(select, None, (*inputs, ids), ("B T",) * 4, "B T"))
    products = np.float32(query) @ np.float32(key[0, rows]).mT
    want = (np.maximum(products, 0) * weights[..., None]).sum(axis=2)
    np.testing.assert_array_equal(got[rows >= 0], want[rows >= 0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "slots", "widths"), [(128, 2048, (576, 512)), (3, 131, (24, 16))]
)
def test_targets(heads, slots, widths):
    check_targets(KERNELS, 301, heads, slots, widths)


def test_targets_under_a_mask(path):
    """One key far outweighs the rest, and the mask hides it."""
    query, key = (normal(n, 2, size, 3, 24, dtype=path.dtype) for n, size in enumerate((150, 601)))
    stop, lse = np.tile(np.arange(452, 602, dtype=np.int32), (2, 1)), normal(2, 2, 150, 3)
    mask = (normal(3, 2, 150, 601) > 0) & (np.arange(601) < stop[..., None])
    key[:, 300], mask[..., 300] = 500, False
    backend = loss_options((path.dtype,) * 2, 24, 8, 0.2, path.implementation, False).backend
    given = query, key, (0 * stop, stop), lse, bits.pack(mask)
    got = jax.jit(lambda *x: backend.patch_log_targets(*x, scale=0.2))(*given)
    logits = 0.2 * np.einsum("bthd,bshd->btsh", np.float64(query), np.float64(key))
    want = np.logaddexp.reduce(logits - lse[:, :, None], axis=3)
    np.testing.assert_allclose(np.asarray(got)[mask], want[mask], atol=1e-4)


def test_scores(path):
    check_scores(path, 131)
