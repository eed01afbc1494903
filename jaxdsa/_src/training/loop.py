"""The steps of one stage, and evaluation."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdsa._src.layers.attention.base import Stage
from jaxdsa._src.parallel.context import token_coordinates
from jaxdsa._src.training.batches import Batch, Feeder, LazyRow
from jaxdsa._src.training.blueprint import Arrays, Blueprint
from jaxdsa._src.training.flops import step_flops
from jaxdsa._src.training.objective import Mean, objective, values_of
from jaxdsa._src.training.optimizer import Optimizer, State, state_shapes

# Products go to cuBLAS: trying XLA's own kernels for each doubles the wait for the first step.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class Report(NamedTuple):
    means: dict[str, Mean]
    figures: dict[str, jax.Array]
    tokens: jax.Array
    flops: jax.Array


class StageTrainer:
    """A stage has an optimiser and a schedule of its own. It compiles from shapes alone."""

    def __init__(
        self, blueprint: Blueprint, stage: Stage, feeder: Feeder, micro_batches: int
    ) -> None:
        settings, steps = blueprint.settings, len(blueprint.stages[stage])
        self._blueprint, self._stage = blueprint, stage
        self._batch_shapes, self._last_report = feeder.shapes(micro_batches), None
        self._shapes = blueprint.learning(stage)
        self.state_shapes = state_shapes(self._shapes)
        self._optimizer = Optimizer(
            steps,
            settings.indexer_learning_rate if stage == "warmup" else settings.learning_rate,
            steps // 20 if settings.lr_warmup_steps is None else settings.lr_warmup_steps,
            settings.weight_decay,
            settings.clip,
        )

    @functools.cached_property
    def program(self) -> jax.stages.Compiled:
        learning, frozen = self._split(self._blueprint.shapes)
        shardings = *_shardings((learning, self.state_shapes)), self.state_shapes["count"].sharding
        step = jax.jit(self._step, donate_argnums=(0, 1), out_shardings=shardings)
        lowered = step.lower(learning, self.state_shapes, frozen, self._batch_shapes)
        return lowered.compile(_COMPILER_OPTIONS)

    def first_state(self) -> State:
        @jax.jit(out_shardings=_shardings(self.state_shapes))
        def zeros() -> State:
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.state_shapes)

        return zeros()

    def step(self, arrays: Arrays, state: State, batch: Batch) -> tuple[Arrays, State, Report]:
        """It takes over the state, and the arrays that learn."""
        learning, frozen = self._split(arrays)
        learning, state, report = self.program(learning, state, frozen, batch)
        # One step waits behind the one that runs: the device stays busy, and a run can stop soon.
        jax.block_until_ready(self._last_report)
        self._last_report = report
        return frozen | learning, state, report

    def _split(self, arrays: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        frozen = {name: x for name, x in arrays.items() if name not in self._shapes}
        return {name: arrays[name] for name in self._shapes}, frozen

    def _step(self, learning: Arrays, state: State, frozen: Arrays, batch: Batch) -> Any:
        blueprint, options = self._blueprint, self._blueprint.options

        def passes(part: Batch) -> Any:
            def share(learning: Arrays) -> Any:
                return objective(blueprint.model(learning | frozen, self._stage), part, batch)

            _, pull_back, means = jax.vjp(share, learning, has_aux=True)
            scales = options.dtype == "float16"
            (gradients,) = _with_loss_scaling(pull_back) if scales else pull_back(1.0)
            gradients = optax.tree.cast(gradients, jnp.float32)
            gradients = lax.with_sharding_constraint(gradients, _shardings(self._shapes))
            ids, offsets = part.segment_ids, part.document_offsets
            position = token_coordinates(ids, cp=options.cp, document_offsets=offsets).position
            flops = step_flops(blueprint, self._stage, position, ids != 0)
            return gradients, means, (ids != 0).sum(), flops

        gradients, means, *work = _summed(jax.jit(passes), batch)
        learning, state, figures = self._optimizer.update(learning, gradients, state)
        return learning, state, Report(means, figures, *work)


class Evaluator:
    def __init__(self, blueprint: Blueprint, feeder: Feeder) -> None:
        @jax.jit(static_argnums=0, out_shardings=jax.P(), compiler_options=_COMPILER_OPTIONS)
        def measure(stage: Stage, arrays: Arrays, batch: Batch) -> dict[str, Mean]:
            model = blueprint.model(arrays, stage)
            return _summed(lambda part: objective(model, part, batch)[1], batch)

        self._measure, self._feeder = measure, feeder

    def __call__(self, arrays: Arrays, stage: Stage, rows: Iterator[LazyRow]) -> dict[str, float]:
        means = []
        while taken := list(itertools.islice(rows, self._feeder.rows)):
            means.append(jax.device_get(self._measure(stage, arrays, self._feeder.batch(taken, 1))))
        return values_of(jax.tree.map(lambda *parts: sum(parts), *means))


def _summed(function: Callable[[Batch], Any], batch: Batch) -> Any:
    """Over the micro-batches. A single one needs no second copy of the gradients."""
    first = jax.tree.map(lambda x: x[0], batch)
    if len(batch.tokens) == 1:
        return function(first)

    def add(sums: Any, part: Batch) -> tuple[Any, None]:
        return optax.tree.add(sums, function(part)), None

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, first))
    return lax.scan(add, zeros, batch)[0]


def _shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda like: like.sharding, shapes)


def _with_loss_scaling(pull_back: Callable[[Any], Any]) -> Any:
    """A mean's gradients underflow float16. It keeps no state: an overflow repeats the pass."""

    def attempt(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        scale = carry[0] / 16
        return scale, jax.tree.map(lambda x: (x / scale).astype(x.dtype), pull_back(scale))

    def overflows(carry: tuple[jax.Array, Any]) -> jax.Array:
        return ~jnp.isfinite(optax.tree.norm(carry[1])) & (carry[0] > 1)

    unknown = optax.tree.full_like(jax.eval_shape(pull_back, 1.0), jnp.nan)
    return lax.while_loop(overflows, attempt, (jnp.float32(2**16), unknown))[1]
