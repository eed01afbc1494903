"""Several residual streams [B, T, n, hidden], read and written anew for each token."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.checks import check_integer, check_sizes
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.contracts.elementwise import ElementwiseBackend, Mixed, SinkhornOptions
from jaxdsa._src.layers.common.norms import ZeroCenteredNorm
from jaxdsa._src.layers.common.parts import Parts
from jaxdsa._src.layers.common.projection import project
from jaxdsa._src.ops import remat
from jaxdsa._src.ops.elementwise.core import elementwise_backend, mix_streams, sinkhorn
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.stream_reading.core import (
    Reader,
    Reading,
    ReadingOptions,
    read_streams,
    reading_backend,
)
from jaxdsa._src.parallel.context import ContextParallel, run_sharded
from jaxdsa._src.parallel.shards import Shards

# The input of a block's attention or MLP, and the function that adds its result to the streams.
Read = tuple[jax.Array, Callable[[jax.Array], jax.Array]]


class Connection(nnx.Module):
    """Between the streams and a block's attention, its MLP, or the model's head."""

    @abc.abstractmethod
    def read(
        self, streams: jax.Array, cp: ContextParallel | None, implementation: Implementation | None
    ) -> Read: ...


def read_residual(
    connection: Connection | None,
    x: jax.Array,
    cp: ContextParallel | None,
    implementation: Implementation | None,
) -> Read:
    """Without a connection, x is one plain stream."""
    if connection is None:
        return x, lambda y: x + y
    return connection.read(x, cp, implementation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamsConfig:
    """DeepSeek-V4's hyper-connections.

    Attributes:
      hc_sinkhorn_iters: If None, streams do not mix, and a result's share is at least `hc_eps`.
      hc_magnitude: The largest share of a result that a stream takes.
      ends_in_mean: The model's last state is the streams' mean, with no weights to learn.
    """

    hidden_size: int
    hc_mult: int
    hc_sinkhorn_iters: int | None
    hc_eps: float
    rms_norm_eps: float
    hc_magnitude: float = 2.0
    ends_in_mean: bool = False

    def __post_init__(self) -> None:
        check_sizes(self)
        if self.hc_sinkhorn_iters is not None:
            check_integer("hc_sinkhorn_iters", self.hc_sinkhorn_iters)

    def new(self, parts: Parts, *, only_reads: bool = False) -> Connection:
        if only_reads and self.ends_in_mean:
            return MeanOfStreams()
        return HyperConnection(self, parts, only_reads)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedStreamsConfig:
    """Qwen4's. Its norm takes the place of a block's own."""

    hidden_size: int
    hc_mult: int
    hc_lowrank: int

    def __post_init__(self) -> None:
        check_sizes(self)

    def new(self, parts: Parts, *, only_reads: bool = False) -> Connection:
        return GatedResidual(self, parts, only_reads)


class MeanOfStreams(Connection):
    def read(
        self, streams: jax.Array, cp: ContextParallel | None, implementation: Implementation | None
    ) -> Read:
        return streams.mean(axis=2), lambda y: streams + y[:, :, None]


class GatedResidual(Connection):
    """The mean of the normalised streams, with a gate for each channel. Streams do not mix."""

    def __init__(self, config: GatedStreamsConfig, parts: Parts, only_reads: bool) -> None:
        width, rank = config.hc_mult * config.hidden_size, config.hc_lowrank
        self.hc_norm = ZeroCenteredNorm(parts.zeros(width), parts.epsilon)
        self.input_mix_weight_down = parts.projection("input_mix_weight_down", width, rank)
        self.input_mix_weight_up = parts.projection("input_mix_weight_up", rank, width)
        if not only_reads:
            self.block_inject_weight = parts.projection(
                "block_inject_weight", width, config.hc_mult
            )

    def read(
        self, streams: jax.Array, cp: ContextParallel | None, implementation: Implementation | None
    ) -> Read:
        # One Explicit axis may split both the tokens and the weights, which a product would refuse.
        if jax.sharding.get_abstract_mesh().explicit_axes:
            return jax.tree.map(lambda weight: jax.reshard(weight, jax.P()), self)._read(streams)
        return self._read(streams)

    def _read(self, streams: jax.Array) -> Read:
        units, count = self.hc_norm(streams), streams.shape[2]
        flat = lax.collapse(units, 2)
        narrow = jax.nn.silu(project(self.input_mix_weight_down, flat) / count)
        gates = jax.nn.sigmoid(project(self.input_mix_weight_up, narrow)).reshape(units.shape)

        def write(y: jax.Array) -> jax.Array:
            shares = 2 * jax.nn.sigmoid(project(self.block_inject_weight, flat) / count)
            return streams + shares[..., None] * y[:, :, None]

        return (gates * units).mean(axis=2), write


class HyperConnection(Connection):
    """One product gives three parts: the weights to read with, to write with, and to mix with.

    `fn` is stored as in the checkpoints, [out, in], and its product has float32's accuracy.
    """

    def __init__(self, config: StreamsConfig, parts: Parts, only_reads: bool) -> None:
        self.config, count = config, config.hc_mult
        if only_reads:
            sizes = [count]
        elif config.hc_sinkhorn_iters is None:
            sizes = [count, count]
        else:
            sizes = [count, count, count * count]
        shape, dtype = (sum(sizes), count * config.hidden_size), parts.param_dtype
        self.fn = nnx.Param(0.02 * jax.random.normal(parts.rngs.params(), shape, dtype))
        self.base = parts.zeros(sum(sizes))
        self.scale = nnx.Param(jnp.ones(len(sizes), dtype))

    def read(
        self, streams: jax.Array, cp: ContextParallel | None, implementation: Implementation | None
    ) -> Read:
        if cp is not None:  # Each token stands alone here, so the order of tokens does not matter.
            cp = dataclasses.replace(cp, layout="contiguous")
        config, parameters = self.config, (self.fn[...], self.scale[...], self.base[...])
        reads_with = reading_backend(streams.dtype, implementation)
        reading = ReadingOptions(config.rms_norm_eps, config.hc_eps, reads_with)
        x, logits, passed_on = run_sharded(
            _read, cp, (streams, parameters), ("B T", ""), "B T", options=reading
        )

        def write(y: jax.Array) -> jax.Array:
            # The shares' gradient reads y. To recompute it would take the layer's last products.
            y = checkpoint_name(lax.optimization_barrier(y), remat.OUTPUT)
            backend = elementwise_backend(streams.dtype, implementation)
            arrays = _kept_once(streams, passed_on), y, logits
            options = {"config": config, "backend": backend}
            return run_sharded(_write, cp, arrays, ("B T",) * 3, "B T", None, **options)

        return x, write


@jax.custom_jvp
def _kept_once(streams: jax.Array, passed_on: jax.Array) -> jax.Array:
    """The two are equal, but `shard_map` hides that, and a scan would keep both for its gradient.

    This has the first one's value, and sends its gradient to the second.
    """
    return streams


_kept_once.defjvp(lambda arrays, tangents: (arrays[0], tangents[1]))


def _read(
    _: Shards, streams: jax.Array, parameters: tuple[jax.Array, ...], *, options: ReadingOptions
) -> Reading:
    """The layer's input, and the logits of the weights to write and to mix with."""
    (matrix, scales, biases), count = varying_like(parameters, streams), streams.shape[2]
    part_of_logit = jnp.array([min(logit // count, 2) for logit in range(len(biases))])
    by_logit = scales.astype(wide_type(streams.dtype))[part_of_logit]
    return read_streams(streams, Reader(matrix, by_logit, biases), options)


def _write(
    _: Shards,
    streams: jax.Array,
    y: jax.Array,
    logits: jax.Array,
    *,
    config: StreamsConfig,
    backend: ElementwiseBackend,
) -> jax.Array:
    count, epsilon = config.hc_mult, config.hc_eps
    shares = config.hc_magnitude * jax.nn.sigmoid(logits[..., None, :count])
    square = *logits.shape[:2], count, count
    if config.hc_sinkhorn_iters is None:
        mixing = jnp.broadcast_to(jnp.eye(count, dtype=logits.dtype), square)
        shares += epsilon
    else:
        start = jax.nn.softmax(logits[..., count:].reshape(square)) + epsilon
        mixing = sinkhorn(backend, start, SinkhornOptions(config.hc_sinkhorn_iters, epsilon))
    weights = jnp.concatenate([mixing, shares], axis=2)
    return mix_streams(backend, Mixed(streams, y, weights))
