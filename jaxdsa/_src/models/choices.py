"""Selections and routes, between one array for the model and one for each layer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdsa._src.base.checks import Shapes, as_indices
from jaxdsa._src.layers.feed_forward.config import ExpertsConfig
from jaxdsa._src.models.blocks import Choices
from jaxdsa._src.models.config import ModelConfig


class RouteTables(NamedTuple):
    """Each token's experts in the layers that route by token. As bytes they are static, so that
    neither a gradient nor a weight decay meets them.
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
    mlps: list[Any] = [block.mlp for block in config.blocks if block.routes_by_token]
    if not mlps:
        return None
    starts = np.random.default_rng(0).integers(
        0, mlps[0].num_experts, (len(mlps), config.vocab_size, 1)
    )
    return RouteTables.of((starts + np.arange(mlps[0].num_experts_per_tok)) % mlps[0].num_experts)


def choices_by_layer(
    config: ModelConfig, given: Choices, by_token: Any, tokens: jax.Array
) -> list[Choices]:
    numbered = list(enumerate(config.all_blocks))
    selecting = [n for n, block in numbered if block.selects]
    routing = [n for n, block in numbered if isinstance(block.mlp, ExpertsConfig)]

    def by_layer(name: str, array: Any, layers: list[int]) -> dict[int, jax.Array]:
        if array is None:
            return {}
        Shapes().check(name, array, "layers B T K", "integer")
        if len(array) == len(own := [n for n in layers if n < len(config.blocks)]):
            layers = own  # Blocks for further tokens then choose for themselves.
        if array.shape[:3] != (wanted := (len(layers), *tokens.shape)):
            raise ValueError(
                f"{name} must have shape [layers, B, T, K] that begins {wanted}; got {array.shape}."
            )
        return dict(zip(layers, as_indices(array), strict=True))

    indices, routes = (
        by_layer("indices", given.indices, selecting),
        by_layer("routes", given.routes, routing),
    )
    if by_token is not None and not routes:
        hashed = (n for n, block in numbered if block.routes_by_token)
        routes = dict(zip(hashed, jnp.unstack(by_token, axis=2), strict=True))
    return [Choices(indices.get(n), routes.get(n)) for n, _ in numbered]


def replayed(config: ModelConfig, recorded: Any, to_rows: Callable[..., jax.Array]) -> Choices:
    """From `Completion.choices`, packed: [B, T, layers, K], with indices counted by document."""
    if not isinstance(recorded, Mapping) or not recorded.keys() <= set(Choices._fields):
        raise ValueError("replay must be the choices of completions, packed as their tokens are.")
    for name, array in recorded.items():
        Shapes().check(f"replay[{name!r}]", array, "B T layers K", "integer")
    indices, routes = Choices(**{name: jnp.moveaxis(x, 2, 0) for name, x in recorded.items()})
    ratios = [block.tokens_per_key for block in config.blocks if block.selects]
    if indices is not None and len(indices) == len(ratios):  # Else the caller's check says so.
        indices = jnp.stack(
            [to_rows(x, compress_ratio=n) for x, n in zip(indices, ratios, strict=True)]
        )
    return Choices(indices, routes)


def in_layer_order(runs: Iterable[Iterable[Any]]) -> jax.Array | None:
    """From [repeats, count, ...] or None, for each place of each run."""
    present = ([x for x in places if x is not None] for places in runs)
    parts = [lax.collapse(jnp.concatenate(places, axis=1), 0, 2) for places in present if places]
    return jnp.concatenate(parts) if parts else None
