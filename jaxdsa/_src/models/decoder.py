"""A model with its layers apart, for decoding.

A scan would copy each layer's weights and cache out of their stacks at every token.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdsa._src.base.checks import Shapes
from jaxdsa._src.layers.common.cache import Appending, Cache, checked_lengths
from jaxdsa._src.layers.common.projection import ready_to_decode
from jaxdsa._src.models.blocks import Block, Choices
from jaxdsa._src.models.choices import choices_by_layer
from jaxdsa._src.parallel.context import whole_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Decoder:
    ends: Any  # The `LanguageModel` without its stacks.
    blocks: list[Block]

    @classmethod
    def of(cls, model: Any) -> "Decoder":
        ends, cp, blocks = jax.tree.map(lambda x: x, model), whole_rows(model.options.cp), {}
        for stack in ends.stacks:
            for place, stacked in enumerate(stack.blocks):
                stacked.set_attributes(cp=cp, raise_if_not_found=False)
                for number, layer in enumerate(stack.run.layers(place)):
                    blocks[layer] = jax.tree.map(lambda x, number=number: x[number], stacked)
        ends.stacks, ends.mtp = nnx.List(), nnx.List()
        ends.options = dataclasses.replace(model.options, cp=cp)
        ends.config = dataclasses.replace(model.config, mtp_blocks=())
        return cls(ends, [blocks[layer] for layer in range(len(model.config.blocks))])

    def cast(self) -> "Decoder":
        """With each matrix in the form that its product takes, so that no step makes it again."""
        dtype = self.ends.options.dtype
        decoder = Decoder(
            ready_to_decode(self.ends, dtype), [ready_to_decode(x, dtype) for x in self.blocks]
        )
        table = decoder.ends.embed_tokens.embedding
        table.set_value(table[...].astype(dtype))
        return decoder

    def init_cache(self, batch: int, capacity: int) -> Cache:
        caches = [block.self_attn.init_cache(batch, capacity) for block in self.blocks]
        return Cache(caches[0].lengths, [cache.arrays for cache in caches], caches[0].capacity)

    def extend(self, tokens: Any, cache: Cache, lengths: Any) -> tuple[jax.Array, Choices, Cache]:
        """The last states, and the layers' choices, stacked."""
        ends, config = self.ends, self.ends.config
        Shapes().check("tokens", tokens, "B T", "integer")
        lengths = checked_lengths(lengths, cache, *tokens.shape)
        if not isinstance(cache.arrays, list) or len(cache.arrays) != len(self.blocks):
            raise ValueError("The cache is not this model's. Make one with its init_cache.")
        real = Appending.to(cache, lengths, tokens.shape[1]).real.astype(jnp.int32)
        tokens, real = ends._checked(tokens, real)
        x, _, by_token = ends._embedded(tokens, real, None)
        if config.streams is not None:
            x = jnp.stack([x] * config.streams.hc_mult, axis=2)
        given = choices_by_layer(config, Choices(), by_token, tokens)
        selections: list[jax.Array] = []
        routes, arrays = [], []
        for block, cached, own in zip(self.blocks, cache.arrays, given, strict=True):
            own = own._replace(indices=selections[-1]) if block.borrows_indices else own
            x, found, after = block.extend(
                x, Cache(cache.lengths, cached, cache.capacity), lengths, real, own
            )
            selections += [found.indices] * (found.indices is not None)
            routes += [found.routes] * (found.routes is not None)
            arrays.append(after.arrays)
        choices = Choices(*(jnp.stack(some) if some else None for some in (selections, routes)))
        return (
            ends._normalised(ends, x, real),
            choices,
            Cache(after.lengths, arrays, cache.capacity),
        )
