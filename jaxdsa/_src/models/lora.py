"""Low-rank adapters on a model's projections."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdsa._src.base.checks import check_integer
from jaxdsa._src.models.model import LanguageModel

# The blocks' attention and MLPs, but neither indexers, routers nor routed experts.
USUAL_TARGETS = r"self_attn\.\w+|mlp\.(shared_experts\.)?\w+_proj"


def add_lora(
    model: LanguageModel, rank: int, *, rngs: nnx.Rngs, targets: str = USUAL_TARGETS
) -> None:
    """Wraps projections in `nnx.LoRA`, in place. The results stay the same until they are trained.

    Args:
      model: Its own parameters may be in any type. The adapters' are float32 `nnx.LoRAParam`.
      rank: Of each adapter. Each routed expert gets its own.
      rngs: For the first factors. The second are 0.
      targets: A regular expression for a projection's whole name within its block, such as
        `"self_attn.indexer.wk"` or `"mlp.experts.up_proj"`, or for `"lm_head"`.
    """
    rank, found = check_integer("rank", rank), {}
    for path, module in nnx.iter_graph(model):
        if isinstance(module, nnx.LoRA):
            raise ValueError("The model has adapters already. save_model merges them.")
        if isinstance(module, nnx.Linear):
            found[path] = ".".join(map(str, path[4:] if path[0] == "stacks" else path))
    chosen = [path for path, name in found.items() if re.fullmatch(targets, name)]
    if not chosen:
        names = ", ".join(sorted(set(found.values())))
        raise ValueError(f"targets = {targets!r} matches no projection. They are {names}.")
    for *owners, last in chosen:
        owner: Any = model
        for step in owners:
            owner = owner[step] if isinstance(step, int) else getattr(owner, str(step))
        setattr(
            owner, str(last), _adapter(getattr(owner, str(last)), rank, model.options.dtype, rngs)
        )


def _adapter(base: nnx.Linear, rank: int, dtype: Any, rngs: nnx.Rngs) -> nnx.LoRA:
    *stacked, inputs, outputs = base.kernel.shape

    def first(key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
        return jax.random.normal(key, (*stacked, *shape), dtype) * inputs**-0.5

    def second(key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
        return jnp.zeros((*stacked, *shape), dtype)

    factors: dict[str, Any] = {"a_initializer": first, "b_initializer": second}
    return nnx.LoRA(inputs, rank, outputs, base_module=base, dtype=dtype, rngs=rngs, **factors)
