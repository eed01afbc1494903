"""Checkpoints of format 1, whose byte models kept each layer's parameters apart."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.models.config import ModelConfig
from jaxdsa._src.training.presets import PRESETS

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


def migrated_arrays(config: ModelConfig, wanted: Any, restore: Callable[[Any], Any]) -> Any:
    """`restore` reads a tree of shapes under the old names."""
    trees = {key: tree for key, tree in wanted.items() if isinstance(tree, dict)}
    whole = jax.NamedSharding(jax.sharding.get_mesh(), jax.P())
    old = {
        key: {
            part: jax.ShapeDtypeStruct(
                x.shape[name.startswith("stacks.") :], x.dtype, sharding=whole
            )
            for name, x in tree.items()
            for part in _parts(config, name)
        }
        for key, tree in trees.items()
    }

    def joined(name: str, stored: dict[str, jax.Array]) -> jax.Array:
        parts = [stored[part] for part in _parts(config, name)]
        if ".eh_proj." in name:  # The state came before the token.
            return jnp.roll(parts[0], config.hidden_size, axis=0)
        return jnp.stack(parts) if name.startswith("stacks.") else parts[0]

    @jax.jit(out_shardings=jax.tree.map(lambda x: x.sharding, wanted))
    def migrate(stored: Any) -> Any:
        return stored | {key: {x: joined(x, stored[key]) for x in trees[key]} for key in trees}

    return migrate(restore(wanted | old))


def _parts(config: ModelConfig, name: str) -> list[str]:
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
