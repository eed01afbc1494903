"""What all layers share: their parts, what they return, and the way onto each rank."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.checks import Shapes, check_choice
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.layers.common.projection import (
    Projection,
    Use,
    check_split,
    split_of,
    with_shared_factors,
)
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded
from jaxdsa._src.parallel.shards import Shards

KernelMetadata = Mapping[str, Mapping[str, Any]]


class AttentionAux(NamedTuple):
    """What a layer returns beside its output. All are None without an indexer.

    Attributes:
      indices: int32 [B, T, K]: the selected rows or blocks, to share or replay. A list for each
        key head comes one after another.
      indexer_loss: float32 [B, T]: each token's KL, with no coefficient. None if frozen.
      captured: float32 [B, T], in the warm-up only: of the weight that a head gives to the rows
        that could be selected, the share on `indices`; the mean over heads, and 0 with no rows.
    """

    indices: jax.Array | None = None
    indexer_loss: jax.Array | None = None
    captured: jax.Array | None = None


class ZeroCenteredNorm(nnx.Module):
    """An RMS norm that scales by one more than its parameter. The sum is not rounded.

    A parameter longer than the last axis covers the last two.
    """

    def __init__(self, scale: nnx.Param, epsilon: float) -> None:
        self.scale, self.epsilon = scale, epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(wide_type(x.dtype))
        unit = wide * lax.rsqrt(jnp.square(wide).mean(axis=-1, keepdims=True) + self.epsilon)
        scale = self.scale[...].astype(wide.dtype)
        scale = scale if len(scale) == x.shape[-1] else scale.reshape(x.shape[-2:])
        scale = lax.broadcast_to_rank(scale, x.ndim)
        return (unit * (1 + scale)).astype(x.dtype)


@dataclasses.dataclass
class Parts:
    """Makes a layer's submodules with its types, and hands each projection its metadata."""

    dtype: Any
    param_dtype: Any
    rngs: nnx.Rngs
    metadata: KernelMetadata
    epsilon: float
    names: list[str] = dataclasses.field(default_factory=list)

    def linear(self, name: str, inputs: int, outputs: int, use: Use = "call") -> Projection:
        self.names.append(name)
        own = self.metadata.get(name, {})
        made = Projection(inputs, outputs, use_bias=False, kernel_metadata=own, **self._common())
        made.use = use
        return made

    def rms_norm(self, width: int) -> nnx.RMSNorm:
        return nnx.RMSNorm(width, epsilon=self.epsilon, **self._common())

    def zero_centered_norm(self, width: int) -> ZeroCenteredNorm:
        return ZeroCenteredNorm(self.zeros(width), self.epsilon)

    def layer_norm(self, width: int, epsilon: float) -> nnx.LayerNorm:
        return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, **self._common())

    def zeros(self, *shape: int) -> nnx.Param:
        return nnx.Param(jnp.zeros(shape, self.param_dtype))

    def check_metadata_was_used(self) -> None:
        """One mapping may serve a whole model, so names within parts that a layer lacks pass."""
        lacking = {"indexer", "compressor"} - {name.split(".")[0] for name in self.names}
        for name in self.metadata:
            if name.split(".")[0] not in lacking:
                check_choice("A key of kernel_metadata", name, self.names)

    def _common(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "param_dtype": self.param_dtype, "rngs": self.rngs}


class Layer(nnx.Module):
    """A subclass has a `config`, and does one rank's work in `_on_one_rank`."""

    config: Any
    _CONFIG: ClassVar[type]
    _SPLIT_BY_HEAD: ClassVar[dict[str, str]]  # Patterns of `run_sharded`, by submodule.

    def __init__(
        self,
        config: Any,
        dtype: Any,
        cp: ContextParallel | None,
        implementation: Implementation | None,
    ) -> None:
        if not isinstance(config, self._CONFIG):
            raise ValueError(f"config must be a {self._CONFIG.__name__}, got {config!r}.")
        self.config, self.dtype, self.cp, self.implementation = config, dtype, cp, implementation

    def _check_input(self, x: jax.Array, positions: jax.Array | None) -> Shapes:
        shapes = Shapes()
        shapes.check("x", x, "B T hidden")
        if x.shape[2] != self.config.hidden_size:
            raise ValueError(f"x must be [B, T, {self.config.hidden_size}], got {x.shape}.")
        if positions is not None:
            shapes.check("positions", positions, "B T", "integer")
        return shapes

    def _on_all_ranks(
        self,
        x: jax.Array,
        segment_ids: jax.Array | None,
        per_token: Any,
        document_offsets: jax.Array | None,
        plan_for: Callable[[Any], Any],
    ) -> tuple[jax.Array, AttentionAux]:
        """`plan_for(dtype)` runs outside the cached trace, since it depends on the device."""
        structure, parameters, splits = self._flattened()
        dtype = self.dtype or jnp.result_type(x, *parameters)
        return run_sharded(
            _run_layer,
            self.cp,
            (x.astype(dtype), checked_segment_ids(segment_ids, x), per_token, parameters),
            ("B T",) * 3 + (splits,),
            "B T",
            document_offsets,
            structure=structure,
            plan=plan_for(dtype),
            has_padding=segment_ids is not None,
        )

    def _flattened(self) -> tuple[Any, list[jax.Array], list[str]]:
        """Its structure, its parameters, and their patterns."""
        named, structure = jax.tree.flatten_with_path(self)
        paths = [names_along(path) for path, _ in named]
        parameters = [
            value if self._learns(path[0]) else lax.stop_gradient(value)
            for path, (_, value) in zip(paths, named, strict=True)
        ]
        splits = [split_of(path, self._SPLIT_BY_HEAD.get(path[0], "")) for path in paths]
        return structure, parameters, splits

    def _learns(self, submodule: str) -> bool:
        return True

    def _on_one_rank(
        self, shards: Shards, x: jax.Array, segment_ids: jax.Array, per_token: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux]:
        """The output of this rank's heads. `x` holds zeros on padding."""
        raise NotImplementedError

    def _own_share(self, shards: Shards, what: str, count: int, width: int, held: int) -> int:
        """How many of `count` heads or groups, of `width` channels each, are this rank's."""
        parts = lax.psum(1, shards.head_axes)
        if count % parts or held * parts != count * width:
            raise ValueError(
                f"The {count} {what} must be split evenly over the {parts} devices of "
                f"{shards.head_axes}. Inside your own shard_map, split these parameters by head: "
                f"{', '.join(name for name in self._SPLIT_BY_HEAD if hasattr(self, name))}."
            )
        return count // parts


def parameters_by_name(layer: Layer, separator: str = ".") -> dict[str, nnx.Param]:
    found = nnx.iter_graph(layer)
    return {separator.join(map(str, path)): x for path, x in found if isinstance(x, nnx.Param)}


def names_along(path: tuple[Any, ...]) -> list[str]:
    """Without the last step, which leads from a variable to its array."""
    return [jax.tree_util.keystr((step,), simple=True) for step in path[:-1] or path]


def on_this_rank(shards: Shards, structure: Any, parameters: list[jax.Array], x: jax.Array) -> Any:
    # Marked before any cast, so that ranks sum their gradients in the parameters' own type.
    layer = jax.tree.unflatten(structure, [varying_like(one, x, shards.rank) for one in parameters])
    if shards.head_axes:
        for name in parameters_by_name(layer):
            check_split(name.split("."), layer._SPLIT_BY_HEAD.get(name.split(".")[0], ""))
    return with_shared_factors(layer)


def _run_layer(
    shards: Shards, *arguments: Any, structure: Any, plan: Any, has_padding: bool
) -> tuple[jax.Array, AttentionAux]:
    x, segment_ids, per_token, parameters = arguments
    layer = on_this_rank(shards, structure, parameters, x)
    x = jnp.where(segment_ids[..., None], x, 0) if has_padding else x
    y, aux = layer._on_one_rank(shards, x, segment_ids, per_token, plan)
    return lax.psum(y, shards.head_axes), aux
