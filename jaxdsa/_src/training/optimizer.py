"""AdamW, with a state whose names depend on neither Flax's nor Optax's inner structure."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdsa._src.training.blueprint import Arrays

State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    steps: int
    rate: float
    rising_steps: int
    weight_decay: float
    clip: float

    def update(
        self, parameters: Arrays, gradients: Arrays, state: State
    ) -> tuple[Arrays, State, dict[str, jax.Array]]:
        """Gradients are float32. Also gives figures to report."""
        count, norm = state["count"], optax.tree.norm(gradients)
        ends, rising = self.rate / 10, min(self.rising_steps, self.steps - 1)
        rate = optax.warmup_cosine_decay_schedule(ends, self.rate, rising, self.steps, ends)(count)
        if self.clip:
            gradients = optax.tree.scale(jnp.minimum(self.clip / norm, 1), gradients)
        adam = optax.ScaleByAdamState(count, state["first_moments"], state["second_moments"])
        directions, adam = optax.scale_by_adam(b2=0.95).update(gradients, adam)
        updated = {}
        for number, (name, old) in enumerate(sorted(parameters.items())):
            is_matrix = old.ndim - name.startswith("stacks.") > 1 and not name.endswith("bias")
            wide = old.astype(jnp.float32)
            new = wide - rate * (directions[name] + self.weight_decay * is_matrix * wide)
            key = jax.random.fold_in(jax.random.key(number), count)
            updated[name] = new if old.dtype == new.dtype else _rounded_at_random(new, key)
        state = {"count": adam.count, "first_moments": adam.mu, "second_moments": adam.nu}
        return updated, state, {"gradient_norm": norm, "learning_rate": jnp.asarray(rate)}


def state_shapes(parameters: dict[str, jax.ShapeDtypeStruct]) -> State:
    moments = {name: like.update(dtype=jnp.float32) for name, like in parameters.items()}
    whole = jax.NamedSharding(jax.sharding.get_mesh(), jax.P())
    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=whole)
    return {"count": count, "first_moments": moments, "second_moments": moments}


def _rounded_at_random(x: jax.Array, key: jax.Array) -> jax.Array:
    """To bfloat16, and right on average. Rounding to the nearest would undo most updates."""
    noise = jax.random.bits(key, x.shape, jnp.uint16).astype(jnp.uint32)
    upper = (lax.bitcast_convert_type(x, jnp.uint32) + noise) >> 16
    return lax.bitcast_convert_type(upper.astype(jnp.uint16), jnp.bfloat16)
