"""Several residual streams [B, T, n, hidden], read and written anew for each token."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.checks import check_integer, check_sizes
from jaxdsa._src.layers.common.norms import ZeroCenteredNorm
from jaxdsa._src.layers.common.parts import Parts
from jaxdsa._src.layers.common.projection import project

# The input of a block's attention or MLP, and the function that adds its result to the streams.
Read = tuple[jax.Array, Callable[[jax.Array], jax.Array]]


class Connection(nnx.Module):
    """Between the streams and a block's attention, its MLP, or the model's head."""

    @abc.abstractmethod
    def read(self, streams: jax.Array) -> Read: ...


def read_residual(connection: Connection | None, x: jax.Array) -> Read:
    """Without a connection, x is one plain stream."""
    if connection is None:
        return x, lambda y: x + y
    # One Explicit axis may split both the tokens and the weights, which a product would refuse.
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.tree.map(lambda weight: jax.reshard(weight, jax.P()), connection).read(x)
    return connection.read(x)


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
    def read(self, streams: jax.Array) -> Read:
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

    def read(self, streams: jax.Array) -> Read:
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

    `fn` is stored as in the checkpoints, [out, in], and its product is always in float32.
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

    def read(self, streams: jax.Array) -> Read:
        config, count = self.config, self.config.hc_mult
        wide = streams.astype(wide_type(streams.dtype))
        flat = lax.collapse(wide, 2)
        logits = jnp.matmul(flat, self.fn[...].astype(wide.dtype).T, precision="highest")
        logits *= lax.rsqrt(jnp.square(flat).mean(axis=-1, keepdims=True) + config.rms_norm_eps)

        def part(number: int, start: int, stop: int | None) -> jax.Array:
            return (
                logits[..., start:stop] * self.scale[number]
                + self.base[...][None, None, start:stop]
            )

        def write(y: jax.Array) -> jax.Array:
            shares = config.hc_magnitude * jax.nn.sigmoid(part(1, count, 2 * count))[..., None]
            if config.hc_sinkhorn_iters is None:
                return (wide + (shares + config.hc_eps) * y[:, :, None]).astype(streams.dtype)
            logits = part(2, 2 * count, None).reshape(*y.shape[:2], count, count)
            mixing = self._doubly_stochastic(logits, config.hc_sinkhorn_iters)
            mixed = sum(mixing[:, :, i, :, None] * wide[:, :, i, None] for i in range(count))
            return (mixed + shares * y[:, :, None]).astype(streams.dtype)

        shares = jax.nn.sigmoid(part(0, 0, count)) + config.hc_eps
        return (shares[..., None] * wide).sum(axis=2).astype(streams.dtype), write

    def _doubly_stochastic(self, logits: jax.Array, steps: int) -> jax.Array:
        """Sinkhorn's iteration, which brings the sums of rows and of columns near 1."""

        def unit_sums(x: jax.Array, axis: int) -> jax.Array:
            return x / (x.sum(axis=axis, keepdims=True) + self.config.hc_eps)

        start = unit_sums(jax.nn.softmax(logits) + self.config.hc_eps, 2)
        return lax.fori_loop(1, steps, lambda _, x: unit_sums(unit_sums(x, 3), 2), start)
