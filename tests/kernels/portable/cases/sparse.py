"""`sparse_mla` and `sparse_attention`, at the shapes that need the most shared memory."""

import functools

import jax

import jaxdsa
from tests.grouped_support import grouped_attention, grouped_case
from tests.support import (
    PORTABLE,
    PORTABLE_FP16,
    attention,
    attention_case,
    segments,
    with_rotation,
)


def latent(path, heads, widths, pairs=0, **more):
    inputs, indices, cotangent, options = attention_case(path, 3, heads, 130, widths)
    if pairs:
        options = with_rotation(options, indices, pairs)
    return attention(jaxdsa, **options, **more), (inputs, (indices,), cotangent)


def targets():
    from jaxdsa._src.kernels.portable.sparse import backend

    (query, kv, _), indices, _, options = attention_case(PORTABLE, 3, 3, 130)
    return jax.jit(functools.partial(backend.forward_with_targets, **options)), (query, kv, indices)


def step():
    (query, kv, _), indices, _, options = attention_case(PORTABLE, 1, 128, 130, (576, 512))
    return functools.partial(jaxdsa.sparse_mla, **options), (query, kv, indices)


def grouped(path, heads, widths, **options):
    case = grouped_case(path, segments([5]), heads, widths, 1, 70)
    return grouped_attention(jaxdsa, **options), case


CASES = {
    "latent": lambda: latent(PORTABLE, 128, (576, 512), pairs=32),
    "targets": targets,
    "step": step,
    "grouped": lambda: grouped(PORTABLE_FP16, (32, 1), (256, 256), repeatable=True),
}
