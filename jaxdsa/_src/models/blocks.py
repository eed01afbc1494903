"""A block, and a run of repeating blocks as scans."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
from flax import nnx

from jaxdsa._src.layers.common.cache import Cache
from jaxdsa._src.layers.common.layer import AttentionAux, Parts
from jaxdsa._src.layers.common.streams import read_residual
from jaxdsa._src.layers.feed_forward.config import ExpertsConfig
from jaxdsa._src.layers.feed_forward.experts import MixtureOfExperts, RouterAux
from jaxdsa._src.layers.feed_forward.mlp import Mlp
from jaxdsa._src.layers.kinds import new_layer
from jaxdsa._src.models.config import BlockConfig, BlockRun, ModelConfig
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.remat import keep_choices, remat_policy
from jaxdsa._src.parallel.context import ContextParallel

Remat = bool | Literal["all"]


class Packing(NamedTuple):
    segment_ids: jax.Array
    positions: jax.Array
    document_offsets: Any


class Choices(NamedTuple):
    """What takes the place of a block's own selection and routing, if anything."""

    indices: Any = None
    routes: Any = None

    @property
    def selection(self) -> dict[str, Any]:
        """As arguments for a layer, which may take none."""
        return {} if self.indices is None else {"indices": self.indices}


class NoNorm(nnx.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def new_norm(model: ModelConfig, parts: Parts) -> Any:
    if model.norm is None:
        return NoNorm()
    return (parts.rms_norm if model.norm == "plain" else parts.zero_centered_norm)(
        model.hidden_size
    )


class Block(nnx.Module):
    """Its parts are named as transformers' modules."""

    def __init__(
        self,
        model: ModelConfig,
        config: BlockConfig,
        parts: Parts,
        cp: ContextParallel | None,
        implementation: Implementation | None,
    ) -> None:
        self.config = config
        options = {"dtype": parts.dtype, "param_dtype": parts.param_dtype, "rngs": parts.rngs}
        self.input_layernorm = new_norm(model, parts)
        self.self_attn: Any = new_layer(
            config.attention, cp=cp, implementation=implementation, **options
        )
        self.post_attention_layernorm = new_norm(model, parts)
        self.mlp: Any = (
            MixtureOfExperts(config.mlp, parts, cp, implementation)
            if isinstance(config.mlp, ExpertsConfig)
            else Mlp(config.mlp, parts, cp)
        )
        self.attn_hc, self.ffn_hc = (model.streams and model.streams.new(parts) for _ in range(2))

    @property
    def borrows_indices(self) -> bool:
        """From the nearest earlier block that selects."""
        return getattr(self.self_attn, "borrows_indices", False)

    def __call__(
        self, x: jax.Array, packing: Packing, given: Choices
    ) -> tuple[jax.Array, tuple[AttentionAux, RouterAux]]:
        read, write = read_residual(self.attn_hc, x)
        y, selected = self.self_attn(
            self.input_layernorm(read), **packing._asdict(), **given.selection
        )
        x, routed = self._through_mlp(
            write(y), packing.segment_ids, packing.document_offsets, given
        )
        return x, (selected, routed)

    def extend(
        self, x: jax.Array, cache: Cache, lengths: jax.Array, real: jax.Array, given: Choices
    ) -> tuple[jax.Array, Choices, Cache]:
        read, write = read_residual(self.attn_hc, x)
        y, selected, cache = self.self_attn.extend(
            self.input_layernorm(read), cache, lengths, **given.selection
        )
        x, routed = self._through_mlp(write(y), real, None, given)
        return x, Choices(selected.indices, routed.routes), cache

    def _through_mlp(
        self, x: jax.Array, segment_ids: jax.Array, offsets: Any, given: Choices
    ) -> tuple[jax.Array, RouterAux]:
        read, write = read_residual(self.ffn_hc, x)
        arguments = self.post_attention_layernorm(read), segment_ids, offsets
        if isinstance(self.mlp, MixtureOfExperts):
            y, routed = self.mlp(*arguments, given.routes)
        else:
            y, routed = self.mlp(*arguments), RouterAux()
        return write(y), routed


class Stack(nnx.Module):
    """A block for each place of a run, whose parameters have a first axis for its layers."""

    def __init__(
        self, run: BlockRun, new_block: Callable[[BlockConfig, jax.Array], Block], key: jax.Array
    ) -> None:
        self.run = run
        self.blocks = nnx.List(
            jax.vmap(functools.partial(new_block, config))(
                jax.random.split(own, run.repeats * count)
            )
            for (config, count), own in zip(
                run.period, jax.random.split(key, len(run.period)), strict=True
            )
        )

    def __call__(
        self,
        x: jax.Array,
        indices: jax.Array | None,
        packing: Packing,
        given: list[Choices],
        *,
        remat: Remat,
        place: Callable[[Block], Block],
    ) -> tuple[tuple[jax.Array, jax.Array | None], list[tuple[AttentionAux, RouterAux]]]:
        """`indices` are the latest selection, or None if no block borrows one.

        The results for each place are [repeats, count, ...].
        """

        def call(block: Block, *arguments: Any) -> Any:
            return place(block)(*arguments)

        def one_block(carry: Any, inputs: tuple[Block, Choices]) -> Any:
            (x, latest), (block, choices) = carry, inputs
            if block.borrows_indices:
                choices = choices._replace(indices=latest)
            x, aux = apply(block, x, packing, choices)
            keeps = latest is None or aux[0].indices is None
            return (x, latest if keeps else aux[0].indices), aux

        def one_period(carry: Any, places: list[Any]) -> Any:
            auxes = []
            # Loops here too: XLA would recompute all blocks of one step at once, and hold them all.
            for inputs in places:
                carry, aux = jax.lax.scan(one_block, carry, inputs)
                auxes.append(aux)
            return carry, auxes

        policy = keep_choices if remat == "all" else remat_policy
        apply = jax.checkpoint(call, policy=policy) if remat else call
        places = list(zip(self.blocks, given, strict=True))
        by_repeat = jax.tree.map(lambda x: x.reshape(self.run.repeats, -1, *x.shape[1:]), places)
        return jax.lax.scan(one_period, (x, indices), by_repeat)
