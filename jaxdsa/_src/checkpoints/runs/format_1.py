"""Checkpoints of format 1, whose byte models kept each layer's parameters apart."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.models.config import ModelConfig
from jaxdsa._src.models.presets import PRESETS

_OLD_NAMES = {
    "embed_tokens.": "embed.",
    "lm_head.": "head.",
    "head_bias": "head.bias",
    "input_layernorm.": "attention_norm.",
    "self_attn.": "attention.",
    "post_attention_layernorm.": "mlp_norm.",
    "mlp.up_proj.": "up.",
    "mlp.down_proj.": "down.",
    "mtp.": "further.",
    ".hnorm.": ".state_norm.",
    ".enorm.": ".token_norm.",
    ".eh_proj.": ".join.",
}


def migrated_settings(stored: dict[str, Any]) -> dict[str, Any]:
    rate = PRESETS[stored["model"]][stored["preset"]].learning_rate
    return stored | {"learning_rate": rate, "indexer_learning_rate": rate}


def migrated_arrays(
    config: ModelConfig, wanted: Mapping[str, Any], restore: Callable[[Any], dict[str, Any]]
) -> dict[str, Any]:
    """`restore` reads a tree of shapes under the old names."""
    by_parameter = {key: tree for key, tree in wanted.items() if isinstance(tree, dict)}
    old_shapes: dict[str, dict[str, jax.ShapeDtypeStruct]] = {key: {} for key in by_parameter}
    for key, tree in by_parameter.items():
        for name, like in tree.items():
            shape = like.shape[1:] if name.startswith("stacks.") else like.shape
            whole = jax.ShapeDtypeStruct(shape, like.dtype, sharding=_replicated(like.sharding))
            old_shapes[key] |= dict.fromkeys(_parts(config, name), whole)

    def joined(name: str, stored: dict[str, jax.Array]) -> jax.Array:
        parts = [stored[part] for part in _parts(config, name)]
        if ".eh_proj." in name:  # Format 1 joined the state before the token, and not after it.
            return jnp.roll(parts[0], config.hidden_size, axis=0)
        return jnp.stack(parts) if name.startswith("stacks.") else parts[0]

    @jax.jit(out_shardings=jax.tree.map(lambda x: x.sharding, wanted))
    def migrate(stored: dict[str, Any]) -> dict[str, Any]:
        migrated = dict(stored)
        for key, tree in by_parameter.items():
            migrated[key] = {name: joined(name, stored[key]) for name in tree}
        return migrated

    return migrate(restore({**wanted, **old_shapes}))


def _replicated(sharding: jax.sharding.Sharding) -> jax.sharding.Sharding:
    return sharding.update(spec=jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding


def _parts(config: ModelConfig, name: str) -> list[str]:
    """The old names of a parameter, or of each of its layers."""
    for new, old in _OLD_NAMES.items():
        name = name.replace(new, old)
    if not name.startswith("stacks."):
        return [name]
    _, stack, _, place, rest = name.split(".", 4)
    count = len(config.blocks)
    return [
        f"blocks.{layer}.{rest}" if layer < count else f"further.{layer - count}.block.{rest}"
        for layer in config.runs[int(stack)].layers(int(place))
    ]
