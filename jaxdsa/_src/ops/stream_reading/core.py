"""How a hyper-connection reads its streams: a norm, a narrow product, and a weighted sum.

The weights of the sum come from the product, so the streams are read twice. The gradient of each
use is added in one pass.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.contracts.stream_reading import GradientTerms, StreamReadingBackend
from jaxdsa._src.ops.implementation import Implementation, choose
from jaxdsa._src.ops.remat import STREAM_LOGITS
from jaxdsa._src.ops.stream_reading import xla

_XLA: StreamReadingBackend = xla


class Reader(NamedTuple):
    """Gives K logits: `scales * (normalised streams @ matrix.T) + biases`."""

    matrix: jax.Array  # [K, n * C]
    scales: jax.Array  # [K]
    biases: jax.Array  # [K]


class ReadingOptions(NamedTuple):
    norm_epsilon: float
    least_share: float
    backend: StreamReadingBackend


class Reading(NamedTuple):
    x: jax.Array  # [B, T, C]: the streams' sum, weighted by the sigmoids of the first n logits.
    logits: jax.Array  # float32 [B, T, K - n]: the others.
    # The streams again, if there are other logits. Whatever writes with those must take these, so
    # that its gradient joins the others in their pass.
    streams: jax.Array | None


class _Kept(NamedTuple):
    streams: jax.Array
    reader: Reader
    products: jax.Array  # Of the normalised streams.
    factor: jax.Array  # The norm's.


def reading_backend(
    dtype: DTypeLike, implementation: Implementation | None
) -> StreamReadingBackend:
    return choose(
        "A hyper-connection",
        implementation,
        _XLA,
        lambda kernels: kernels.stream_reading,
        lambda backend: backend.declines(dtype),
    )


def read_streams(streams: jax.Array, reader: Reader, options: ReadingOptions) -> Reading:
    """`streams` are [B, T, n, C], and an RMS norm with no scale covers all of them together.

    The product is as accurate as one in float32, but the streams are never widened. The gradients'
    products are in the streams' type.
    """
    if streams.shape[1] == 1:  # In a decoding step, XLA fuses this with its neighbours.
        options = options._replace(backend=_XLA)
    return _read(options, *varying_like((streams, reader)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _read(options: ReadingOptions, streams: jax.Array, reader: Reader) -> Reading:
    return _forward(options, streams, reader)[0]


def _forward(options: ReadingOptions, streams: jax.Array, reader: Reader) -> tuple[Reading, _Kept]:
    flat = lax.collapse(streams, 2)
    terms, units = _as_terms(reader.matrix, flat.dtype)
    by_term, squares = options.backend.products_and_squares(flat, jnp.concatenate(terms))
    parts = jnp.split(by_term, len(terms), axis=-1)
    factor = lax.rsqrt(squares[..., None] / flat.shape[-1] + options.norm_epsilon)
    products = factor * sum(unit * part for unit, part in zip(units, parts, strict=True))
    products, factor = (checkpoint_name(x, STREAM_LOGITS) for x in (products, factor))

    shares, logits = _shares_and_logits(options, streams.shape[2], products, reader)
    x = (shares[..., None] * streams).sum(axis=2).astype(streams.dtype)
    reading = Reading(x, logits, streams if logits.shape[2] else None)
    return reading, _Kept(streams, reader, products, factor)


def _backward(options: ReadingOptions, kept: _Kept, d_out: Reading) -> tuple[jax.Array, Reader]:
    streams, reader, products, factor = kept
    flat, wide = lax.collapse(streams, 2), products.dtype
    weigh = functools.partial(_shares_and_logits, options, streams.shape[2])
    (shares, _), pull_back = jax.vjp(weigh, products, reader)
    d_shares = (d_out.x[:, :, None].astype(wide) * streams).sum(axis=-1)
    d_products, d_reader = pull_back((d_shares, d_out.logits))

    terms = GradientTerms(
        streams=streams,
        d_later=d_out.streams,
        shares=shares,
        d_read=d_out.x,
        d_products=(d_products * factor).astype(flat.dtype),
        matrix=reader.matrix.astype(flat.dtype),
        along=(d_products * products * factor**2).sum(axis=-1) / flat.shape[-1],
    )
    d_matrix = jnp.einsum(
        "btk,btc->kc", terms.d_products, flat, precision="highest", preferred_element_type=wide
    )
    d_reader = d_reader._replace(matrix=d_matrix.astype(reader.matrix.dtype))
    return options.backend.streams_gradient(terms), d_reader


_read.defvjp(_forward, _backward)


def _shares_and_logits(
    options: ReadingOptions, count: int, products: jax.Array, reader: Reader
) -> tuple[jax.Array, jax.Array]:
    scales, biases = (x.astype(products.dtype)[None, None] for x in (reader.scales, reader.biases))
    logits = products * scales + biases
    return jax.nn.sigmoid(logits[..., :count]) + options.least_share, logits[..., count:]


def _as_terms(matrix: jax.Array, dtype: DTypeLike) -> tuple[list[jax.Array], list[float]]:
    """Terms of this type, and what each is to be multiplied by, whose sum is the matrix.

    A float32 number takes three of 16 bits, which the matrix units multiply exactly. The later ones
    are scaled up, since float16 has no numbers so small.
    """
    if dtype in (matrix.dtype, wide_type(dtype)):
        return [matrix.astype(dtype)], [1.0]
    kind, rest, terms = jnp.finfo(dtype), matrix.astype(jnp.float32), []
    step = 2.0 ** (kind.nmant + 1)
    for _ in range(3):
        # XLA would take out a cast to 16 bits and back.
        term = lax.reduce_precision(rest, exponent_bits=kind.nexp, mantissa_bits=kind.nmant)
        terms.append(term.astype(dtype))
        rest = (rest - term) * step
    return terms, [step**-number for number in range(3)]
