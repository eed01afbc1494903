"""A probe for each operation, at any widths, on two packed documents and some padding."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.contracts.elementwise import HeadOptions, Heads, Mixed, SinkhornOptions
from jaxdsa._src.contracts.experts import Swiglu
from jaxdsa._src.ops.causal_attention.api import causal_attention
from jaxdsa._src.ops.causal_attention.core import dense_options
from jaxdsa._src.ops.elementwise.core import (
    convolve,
    elementwise_backend,
    mix_streams,
    rotate_heads,
    sinkhorn,
    transform_heads,
    unit_queries,
)
from jaxdsa._src.ops.experts.core import Experts, Routed, experts_backend
from jaxdsa._src.ops.experts.passes import Options, Parameters
from jaxdsa._src.ops.gated_delta_rule.api import gated_delta_rule
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.indexer_loss.api import indexer_loss
from jaxdsa._src.ops.indexer_topk.api import indexer_topk
from jaxdsa._src.ops.probes.probe import Inputs, Probe
from jaxdsa._src.ops.rms_norm.core import Branched, norm_options, rms_norm
from jaxdsa._src.ops.sparse_attention.api import sparse_attention
from jaxdsa._src.ops.sparse_mla.api import sparse_mla
from jaxdsa._src.ops.stream_reading.core import (
    Reader,
    ReadingOptions,
    read_streams,
    reading_backend,
)
from jaxdsa._src.reference import attention, delta_rule


class Sample:
    """Makes the inputs. They depend only on their shapes and seeds."""

    def __init__(self, dtype: str, tokens: int) -> None:
        self.dtype, self.tokens, self.slots = jnp.dtype(dtype), tokens, tokens // 7
        first = 5 * tokens // 7
        ids = np.repeat(np.array([[1, 2, 0]], np.int32), [first, tokens - first - 3, 3], axis=1)
        self.packing = {"segment_ids": ids}

    def normal(self, **shapes: tuple[int, ...]) -> Inputs:
        """Each array has a row of tokens, and then its shape."""
        random = np.random.default_rng(0)
        return {
            name: random.standard_normal((1, self.tokens, *shape), np.float32).astype(self.dtype)
            for name, shape in shapes.items()
        }

    def indexer(self, heads: int, dim: int, prefix: str = "") -> Inputs:
        """Whole numbers have exact scores, so rounding changes neither a selection nor a ReLU."""
        arrays = self.normal(query=(heads, dim), key=(dim,), weights=(heads,))
        whole = {prefix + name: np.round(x) for name, x in arrays.items()}
        whole[prefix + "weights"] /= 64
        return whole

    def lists(self, rows: int, *shape: int) -> Inputs:
        random = np.random.default_rng(1)
        return {"indices": random.integers(-1, rows, (1, self.tokens, *shape), np.int32)}


def selection(sample: Sample, heads: int, dim: int) -> Probe:
    ours = functools.partial(indexer_topk, topk=sample.slots)
    reference = functools.partial(attention.indexer_topk, topk=sample.slots)
    inputs = sample.indexer(heads, dim) | sample.packing
    return Probe(f"indexer_topk, {heads} x {dim}", ours, reference, {}, inputs)


def latent(sample: Sample, heads: int, dim: int, value_dim: int) -> Probe:
    ours, reference = (
        functools.partial(function, scale=dim**-0.5, value_dim=value_dim)
        for function in (sparse_mla, attention.sparse_mla)
    )
    inputs = sample.normal(query=(heads, dim), kv=(dim,)), sample.lists(sample.tokens, 70)
    return Probe(f"sparse_mla, {heads} x {dim}/{value_dim}", ours, reference, *inputs)


def sparse_loss(sample: Sample, index_heads: int, index_dim: int, dim: int) -> Probe:
    ours, reference = (
        functools.partial(function, scale=dim**-0.5)
        for function in (indexer_loss, attention.indexer_loss)
    )
    teacher = sample.normal(query=(4, dim), kv=(dim,)) | sample.lists(sample.tokens, 70)
    student = sample.indexer(index_heads, index_dim, "index_")
    return Probe(
        f"sparse loss, {index_heads} x {index_dim}/{dim}", ours, reference, student, teacher
    )


def dense_loss(sample: Sample, index_heads: int, index_dim: int, key: tuple[int, ...]) -> Probe:
    """The attention's `key` is [heads, width], or [width] for a latent that all heads share."""
    dim = key[-1]
    ours, reference = (
        functools.partial(function, scale=dim**-0.5, dense=True)
        for function in (indexer_loss, attention.indexer_loss)
    )
    teacher = sample.normal(query=(4, dim), kv=key) | sample.packing
    student = sample.indexer(index_heads, index_dim, "index_")
    return Probe(
        f"dense loss, {index_heads} x {index_dim}/{dim}", ours, reference, student, teacher
    )


def dense(sample: Sample, heads: int, key_heads: int, dim: int, value_dim: int) -> Probe:
    inputs = sample.normal(query=(heads, dim), key=(key_heads, dim), value=(key_heads, value_dim))
    name = f"causal_attention, {heads // key_heads} x {dim}/{value_dim}"
    return Probe(name, causal_attention, attention.causal_attention, inputs, sample.packing)


def grouped(sample: Sample, heads: int, key_heads: int, dim: int, block_size: int) -> Probe:
    ours, reference = (
        functools.partial(function, block_size=block_size, tail=True)
        for function in (sparse_attention, attention.sparse_attention)
    )
    inputs = sample.normal(query=(heads, dim), key=(key_heads, dim), value=(key_heads, dim))
    lists = sample.lists(sample.tokens // block_size, max(70 // block_size, 2))
    name = f"sparse_attention, {heads // key_heads} x {dim} by {block_size}"
    return Probe(name, ours, reference, inputs, lists | sample.packing)


def delta(sample: Sample, kind: Literal["GDN", "KDA"], dim: int, value_dim: int) -> Probe:
    ours, reference = (
        functools.partial(function, normalize_qk=True)
        for function in (gated_delta_rule, delta_rule.gated_delta_rule)
    )
    inputs = _delta_inputs(sample, (2,) if kind == "GDN" else (2, dim), dim, value_dim)
    name = f"gated_delta_rule, {kind} {dim}/{value_dim}"
    return Probe(name, ours, reference, inputs, sample.packing)


def _delta_inputs(sample: Sample, decays: tuple[int, ...], dim: int, value_dim: int) -> Inputs:
    inputs = sample.normal(
        query=(2, dim), key=(2, dim), value=(2, value_dim), log_decay=decays, beta=(2,)
    )
    return inputs | {"log_decay": -abs(inputs["log_decay"]) / 32, "beta": abs(inputs["beta"]) / 4}


def experts(sample: Sample) -> Probe:
    count, width = 8, 512

    def run(
        x: jax.Array,
        weights: jax.Array,
        kernels: jax.Array,
        indices: jax.Array,
        implementation: Implementation | None,
    ) -> jax.Array:
        options = Options(Swiglu(), experts_backend(x.dtype, implementation))
        gate, up = jnp.split(kernels, 2, axis=2)
        parameters = Parameters(gate, up, kernels[:, : width // 2])
        held = Experts(0, count, parameters, options)
        return held.apply(Routed(x[0], indices[0], weights[0]))

    kernels = np.random.default_rng(2).standard_normal((count, width, width)) / width**0.5
    inputs = sample.normal(x=(width,), weights=(2,)) | {"kernels": kernels.astype(sample.dtype)}
    return Probe("experts", run, None, inputs, sample.lists(count, 2))


def elementwise(sample: Sample, dim: int) -> Probe:
    """A head's norm with its rotation and gate, and the short convolution."""

    def run(
        x: jax.Array,
        gate: jax.Array,
        taps: jax.Array,
        rotation: jax.Array,
        segment_ids: jax.Array,
        implementation: Implementation | None,
    ) -> list[jax.Array]:
        backend = elementwise_backend(x.dtype, implementation)
        heads = Heads(x, taps[0, :dim], gate, rotation.astype(jnp.float32))
        with_halo = jnp.pad(segment_ids, ((0, 0), (len(taps) - 1, 0)))
        return [
            transform_heads(backend, heads, HeadOptions(1e-6, "silu")),
            convolve(backend, x.reshape(*x.shape[:2], -1), with_halo, taps),
        ]

    inputs = sample.normal(x=(4, dim), gate=(4, dim), taps=(4 * dim,), rotation=(2, dim // 4))
    fixed = {"rotation": inputs.pop("rotation")} | sample.packing
    inputs["taps"] = inputs["taps"][0, :4].astype(np.float32)
    return Probe(f"norms and convolution, {dim}", run, None, inputs, fixed)


def queries(sample: Sample, dim: int, pairs: int) -> Probe:
    """The rotation of a head's last channels, alone and after a norm."""

    def run(
        x: jax.Array, angles: jax.Array, implementation: Implementation | None
    ) -> list[jax.Array]:
        backend, angles = elementwise_backend(x.dtype, implementation), angles.astype(jnp.float32)
        return [unit_queries(backend, x, angles, 1e-6), rotate_heads(backend, x, angles)]

    inputs = sample.normal(x=(4, dim), angles=(pairs,))
    return Probe(f"queries, {dim}", run, None, {"x": inputs["x"]}, {"angles": inputs["angles"]})


def streams(sample: Sample, count: int) -> Probe:
    """A hyper-connection: its reading, Sinkhorn's steps, and the mixing of residual streams."""
    width, logits = 1024, count * (count + 2)

    def run(
        x: jax.Array, matrix: jax.Array, biases: jax.Array, implementation: Implementation | None
    ) -> jax.Array:
        options = ReadingOptions(1e-6, 1e-6, reading_backend(x.dtype, implementation))
        read = read_streams(x, Reader(matrix, jnp.ones(logits), biases[0, 0]), options)
        assert read.streams is not None
        backend = elementwise_backend(x.dtype, implementation)
        start = jnp.exp(read.logits.reshape(*x.shape[:2], count + 1, count))
        mixing = sinkhorn(backend, start[:, :, :count], SinkhornOptions(20, 1e-6))
        weights = jnp.concatenate([mixing, start[:, :, count:]], axis=2)
        return mix_streams(backend, Mixed(read.streams, read.x, weights))

    matrix = np.random.default_rng(2).standard_normal((logits, count * width), np.float32)
    inputs = sample.normal(x=(count, width), biases=(logits,))
    inputs["matrix"] = matrix / (count * width) ** 0.5
    return Probe(f"hyper-connections, {count} streams", run, None, inputs, {})


def norm(sample: Sample, width: int) -> Probe:
    def run(
        x: jax.Array,
        scale: jax.Array,
        segment_ids: jax.Array,
        implementation: Implementation | None,
    ) -> Branched:
        return rms_norm(x, scale[0, 0], segment_ids, norm_options(x, 1e-6, implementation))

    inputs = sample.normal(x=(width,), scale=(width,))
    return Probe(f"a block's norm, {width} wide", run, None, inputs, sample.packing)


def decoding(sample: Sample) -> Probe:
    """The steps of all operations, for the last token."""

    def run(implementation: Implementation | None, **arrays: jax.Array) -> list[jax.Array]:
        last = {name: x[:, -1:] for name, x in arrays.items()}
        query, key, value, stop = last["query"], arrays["key"], arrays["value"], sample.tokens
        backend = dense_options(query.dtype, 128, 128, 0.1, implementation, False).backend
        ranges = jnp.zeros((1, 1), jnp.int32), jnp.full((1, 1), stop)
        listed = query, key[:, :, 0], last["indices"]
        indexer = last["index_query"], arrays["index_key"], last["index_weights"]
        return [
            backend.forward(query, key, value, ranges, jnp.zeros((1, 2)), scale=0.1)[0],
            sparse_mla(*listed, scale=0.1, value_dim=64, implementation=implementation),
            indexer_topk(*indexer, topk=9, first_query=stop - 1, implementation=implementation),
            gated_delta_rule(
                query,
                last["key"],
                last["value"],
                log_decay=last["log_decay"],
                beta=last["beta"],
                implementation=implementation,
            ),
        ]

    inputs = _delta_inputs(sample, (2,), 128, 128) | sample.indexer(4, 128, "index_")
    return Probe("decoding steps", run, None, {}, inputs | sample.lists(sample.tokens, 300))
