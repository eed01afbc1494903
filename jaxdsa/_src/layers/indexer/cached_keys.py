"""An indexer's keys in a cache. FP8 keys are quantised once, as they are written."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.layers.common.cache import Slot
from jaxdsa._src.ops.indexer_topk.fp8 import Quantized, quantize


def key_slots(name: str, rows: int, width: int, fp8: bool) -> dict[str, Slot]:
    if not fp8:
        return {name: Slot.of_rows(rows, width)}
    parts = jax.eval_shape(quantize, jax.ShapeDtypeStruct((width,), jnp.float32))
    slots = (Slot.of_rows(rows, *x.shape)._replace(dtype=x.dtype) for x in parts)
    return dict(zip((name, f"{name}_scales"), slots, strict=True))


def written_keys(
    cached: Any, name: str, keys: jax.Array, write: Callable[[jax.Array, jax.Array], jax.Array]
) -> dict[str, jax.Array]:
    new = {name: keys}
    if f"{name}_scales" in cached:
        new[name], new[f"{name}_scales"] = quantize(keys)
    return {name: write(cached[name], x) for name, x in new.items()}


def cached_keys(cached: Any, name: str) -> Any:
    scales = cached.get(f"{name}_scales")
    return cached[name] if scales is None else Quantized(cached[name], scales)
