"""Selections and routes, between one array for the model and one for each layer."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdsa._src.base.checks import Shapes, as_indices
from jaxdsa._src.layers.feed_forward.config import ExpertsConfig
from jaxdsa._src.models.blocks import BlockAux, Choices
from jaxdsa._src.models.config import ModelConfig


class RouteTables(NamedTuple):
    """Each token's experts, in the layers that route by the token's id.

    The tables are held as bytes, which are static, so that no gradient or weight decay meets them.
    """

    shape: tuple[int, ...]  # [layers, vocabulary, k]
    content: bytes

    @classmethod
    def of(cls, tables: np.ndarray) -> "RouteTables":
        return cls(tables.shape, tables.astype(np.int32).tobytes())

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, np.int32).reshape(self.shape)

    def __repr__(self) -> str:
        return f"RouteTables{self.shape}"


def random_tables(config: ModelConfig) -> RouteTables | None:
    """Tables for a new model. Each token gets a run of neighbouring experts."""
    mlps = [block.mlp for block in config.blocks if block.routes_by_token]
    if not mlps:
        return None
    assert isinstance(mlps[0], ExpertsConfig)
    experts, per_token = mlps[0].num_experts, mlps[0].num_experts_per_tok
    starts = np.random.default_rng(0).integers(0, experts, (len(mlps), config.vocab_size, 1))
    return RouteTables.of((starts + np.arange(per_token)) % experts)


def choices_by_layer(
    config: ModelConfig, given: Choices, routes_by_token: jax.Array | None, tokens: jax.Array
) -> list[Choices]:
    """What each layer is given, from arrays [layers, B, T, K] of the layers that choose."""
    numbered = list(enumerate(config.all_blocks))
    selecting = [layer for layer, block in numbered if block.selects]
    routing = [layer for layer, block in numbered if isinstance(block.mlp, ExpertsConfig)]

    def by_layer(name: str, array: jax.Array | None, layers: list[int]) -> dict[int, jax.Array]:
        if array is None:
            return {}
        Shapes().check(name, array, "layers B T K", "integer")
        without_mtp = [layer for layer in layers if layer < len(config.blocks)]
        if len(array) == len(without_mtp):
            layers = without_mtp  # The MTP blocks then choose for themselves.
        wanted = len(layers), *tokens.shape
        if array.shape[:3] != wanted:
            raise ValueError(
                f"{name} must have shape [layers, B, T, K] that begins {wanted}; got {array.shape}."
            )
        return dict(zip(layers, as_indices(array), strict=True))

    indices = by_layer("indices", given.indices, selecting)
    routes = by_layer("routes", given.routes, routing)
    if routes_by_token is not None and not routes:
        layers = [layer for layer, block in numbered if block.routes_by_token]
        routes = dict(zip(layers, jnp.unstack(routes_by_token, axis=2), strict=True))
    return [Choices(indices.get(layer), routes.get(layer)) for layer, _ in numbered]


def replayed(
    config: ModelConfig, recorded: Mapping[str, jax.Array], to_rows: Callable[..., jax.Array]
) -> Choices:
    """From `Completion.choices`, packed: [B, T, layers, K], with indices counted by document."""
    if not isinstance(recorded, Mapping) or not recorded.keys() <= set(Choices._fields):
        raise ValueError("replay must be the choices of completions, packed as their tokens are.")
    for name, array in recorded.items():
        Shapes().check(f"replay[{name!r}]", array, "B T layers K", "integer")
    indices, routes = Choices(**{name: jnp.moveaxis(x, 2, 0) for name, x in recorded.items()})
    ratios = [block.tokens_per_key for block in config.blocks if block.selects]
    # `choices_by_layer` refuses another number of layers.
    if indices is not None and len(indices) == len(ratios):
        indices = jnp.stack(
            [to_rows(x, compress_ratio=n) for x, n in zip(indices, ratios, strict=True)]
        )
    return Choices(indices, routes)


def in_layer_order(
    stacks: list[list[BlockAux]], field: Callable[[BlockAux], jax.Array | None]
) -> jax.Array | None:
    """One `field` of all the layers that have it. Each stack has an aux for each of its places."""
    parts = []
    for places in stacks:
        arrays = [array for array in map(field, places) if array is not None]
        if arrays:  # Each is [repeats, count, ...].
            parts.append(lax.collapse(jnp.concatenate(arrays, axis=1), 0, 2))
    return jnp.concatenate(parts) if parts else None
