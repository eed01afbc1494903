"""Dense attention at the widths that fill SMEM, the experts, and the elementwise kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.base.narrow import narrow_shapes
from jaxdsa._src.contracts.elementwise import Convolved, HeadOptions, Heads, Mixed, SinkhornOptions
from jaxdsa._src.contracts.experts import ExpertTiles, Matrices, Rows
from jaxdsa._src.contracts.rms_norm import States
from jaxdsa._src.contracts.stream_reading import GradientTerms
from jaxdsa._src.kernels.common import rms_norm
from jaxdsa._src.kernels.portable import stream_reading
from jaxdsa._src.kernels.portable.dense import backend
from jaxdsa._src.kernels.portable.experts import backend as experts

Shape = jax.ShapeDtypeStruct


def attention(dim, value_dim, dtype=jnp.bfloat16, tokens=256, masked=False, repeatable=False):
    def run(query, key, value, ranges, sinks, mask):
        out, lse = backend.forward(query, key, value, ranges, sinks, mask, scale=0.1)
        if tokens == 1:
            return out
        given = query, key, value, ranges, out, lse, lse, mask
        return backend.backward(*given, scale=0.1, repeatable=repeatable)

    shapes = (1, tokens, 4, dim), (1, 256, 2, dim), (1, 256, 2, value_dim)
    ranges, sinks = (Shape((1, tokens), jnp.int32),) * 2, Shape((1, 4), jnp.float32)
    mask = Shape((1, tokens, 8), jnp.int32) if masked else None
    return run, (*(Shape(shape, dtype) for shape in shapes), ranges, sinks, mask)


def narrow_products():
    """FP8 takes the most SMEM. An adapter's term follows the narrow one."""

    def run(rows, fp8, nvfp4, narrow, factor, tiles):
        terms = [(Rows(rows), Matrices.of(nvfp4)), (Rows(narrow), Matrices.of(factor))]
        out = Rows(experts.product(terms, tiles, transposed=False))
        return experts.product([(out, Matrices.of(fp8))], tiles, transposed=True)

    tiles = ExpertTiles(*(Shape((size,), jnp.int32) for size in (64, 32, 32)))
    rows, narrow, factor = (Shape(x, jnp.bfloat16) for x in ((8192, 512), (8192, 8), (32, 8, 320)))
    matrices = (narrow_shapes((32, 512, 320), format) for format in ("fp8", "nvfp4"))
    return run, (rows, *matrices, narrow, factor, tiles)


def grouped_products():
    def run(rows, kernels, tiles, scores):
        matrices = Matrices.of(kernels)
        out = Rows(experts.product([(Rows(rows), matrices)], tiles, transposed=False))
        back = experts.product([(out, matrices)] * 2, tiles, transposed=True)
        summed = experts.combine(back, experts.top_k(scores, k=2))
        return experts.kernel_gradients(Rows(back), out, tiles), summed

    tiles = ExpertTiles(*(Shape((size,), jnp.int32) for size in (64, 32, 32)))
    rows, kernels = Shape((8192, 512), jnp.bfloat16), Shape((32, 512, 256), jnp.bfloat16)
    return run, (rows, kernels, tiles, Shape((4096, 32), jnp.float32))


def elementwise():
    def run(heads, convolved):
        options, kernels = HeadOptions(1e-6, "silu"), backend.elementwise
        out, filtered = kernels.heads(heads, options=options), kernels.convolve(convolved)
        d_heads = kernels.heads_backward(heads, out, options=options)
        return d_heads, kernels.convolve_backward(convolved, filtered)

    x, wide = np.ones((1, 16, 2, 96), jnp.bfloat16), functools.partial(np.ones, dtype=np.float32)
    heads = Heads(x, wide((1, 96)), x, wide((1, 16, 2, 32)))
    return run, (heads, Convolved(x[:, :, 0], wide((1, 2, 96)), np.ones((1, 16), np.int32)))


def streams_and_queries():
    def run(x, angles, weights):
        options, kernels = SinkhornOptions(20, 1e-6), backend.elementwise
        mixed, square = Mixed(x, x[:, :, 0], weights), weights[:, :, :2]
        unit, factors = kernels.unit_queries(x, angles, epsilon=1e-6)
        return (
            kernels.mix_backward(mixed, kernels.mix(mixed)),
            kernels.sinkhorn_backward(
                square, kernels.sinkhorn(square, options=options), options=options
            ),
            kernels.unit_queries_backward(unit, factors, angles, kernels.rotate(x, angles)),
        )

    wide = functools.partial(Shape, dtype=jnp.float32)
    return run, (Shape((1, 16, 2, 128), jnp.bfloat16), wide((1, 16, 32)), wide((1, 16, 3, 2)))


def reading_streams():
    def run(streams, matrix, shares):
        flat = streams.reshape(1, 256, -1)
        products, squares = stream_reading.products_and_squares(flat, matrix)
        d_products = products.astype(streams.dtype)
        given = streams, streams, shares, streams[:, :, 0], d_products, matrix, squares
        return stream_reading.streams_gradient(GradientTerms(*given))

    streams, matrix = (Shape(x, jnp.bfloat16) for x in ((1, 256, 4, 1024), (72, 4096)))
    return run, (streams, matrix, Shape((1, 256, 4), jnp.float32))


def norm():
    def run(inputs):
        out = rms_norm.forward(inputs, epsilon=1e-6)
        return rms_norm.backward(inputs, out, out, epsilon=1e-6)

    x = np.ones((1, 3, 1024), jnp.bfloat16)
    return run, (States(x, np.ones((1, 1024), np.float32), np.ones((1, 3), np.int32)),)


CASES = {
    "128": functools.partial(attention, 128, 128),
    "192_masked": functools.partial(attention, 192, 128, jnp.float16, masked=True),
    "256": functools.partial(attention, 256, 256),
    "step": functools.partial(attention, 256, 256, tokens=1),
    "experts": grouped_products,
    "narrow_experts": narrow_products,
    "elementwise": elementwise,
    "streams_and_queries": streams_and_queries,
    "reading_streams": reading_streams,
    "norm": norm,
}
