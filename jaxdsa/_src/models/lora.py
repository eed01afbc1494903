"""Low-rank adapters on a model's projections."""

import re
from typing import Any

from flax import nnx

from jaxdsa._src.base.checks import check_integer
from jaxdsa._src.layers.common.projection import Adapter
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
        base = getattr(owner, str(last))
        setattr(owner, str(last), Adapter(base, rank, dtype=model.options.dtype, rngs=rngs))
