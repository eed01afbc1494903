"""The indexer's kernels, at the sizes that take the most shared memory."""

import functools

import jax
import jax.numpy as jnp

import jaxdsa
from jaxdsa._src.kernels.common.indexer.topk import Patches
from jaxdsa._src.kernels.portable.indexer import dense_loss, scores
from jaxdsa._src.kernels.portable.indexer.backend import LOSS
from jaxdsa._src.sequence.selection import Selection


def halves(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


LISTS, RANGES = Selection(integers(1, 8, 128)), (integers(128), integers(128))
CASES = {
    "fp8_topk": lambda: (
        functools.partial(jaxdsa.indexer_topk, topk=16, fp8=True),
        (halves(1, 64, 4, 256), halves(1, 64, 256), floats(1, 64, 4)),
    ),
    "blocks": lambda: (
        functools.partial(scores.score_blocks, columns=256),
        (halves(64, 256), halves(8, 128, 256), Patches(integers(1), integers(2), integers(2))),
    ),
    "step": lambda: (
        scores.score_splits,
        (halves(1, 128, 256), halves(64, 256), floats(1, 128), None, (integers(1, 2),) * 2),
    ),
    "targets": lambda: (
        functools.partial(LOSS.log_targets, scale=0.1),
        (halves(1, 8, 128, 576), halves(1, 8, 576), LISTS, floats(1, 8, 128)),
    ),
    "gradients": lambda: (
        functools.partial(LOSS.index_gradients, repeatable=False),
        (halves(1, 8, 64, 256), halves(1, 8, 256), LISTS, floats(1, 8, 64), floats(1, 8, 128)),
    ),
    "head_sums": lambda: (
        functools.partial(dense_loss.sum_over_heads, batch=1, scale=0.1, mask=None),
        (halves(128, 4, 256), halves(256, 2, 256), RANGES, floats(4, 128)),
    ),
    "relu_gradients": lambda: (
        functools.partial(dense_loss.through_relu, parts=2),
        (halves(128, 1, 256), halves(128, 4, 256), floats(4, 128), halves(128, 128), RANGES),
    ),
}
