"""The steps of one stage, and evaluation."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from tqdm import tqdm

from jaxdsa._src.layers.attention_base import Stage
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.training.batches import Batch
from jaxdsa._src.training.model import LanguageModel, Mean

_MOST_HELD_OUT_BATCHES = 64
# Products go to cuBLAS: trying XLA's own kernels for each doubles the wait for the first step.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class StageTrainer:
    """A stage has an optimiser and a schedule of its own. It takes over the model's arrays."""

    def __init__(
        self, model: LanguageModel, stage: Stage, steps: int, rate: float, dtype: Any
    ) -> None:
        model.set_attributes(stage=stage)
        schedule = optax.warmup_cosine_decay_schedule(
            rate / 10, rate, steps // 20, steps, rate / 10
        )
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))
        graph, state = nnx.split(model)
        names, structure = _names(state), jax.tree.structure(state)

        def as_model(parameters: dict[str, jax.Array]) -> LanguageModel:
            return nnx.merge(graph, jax.tree.unflatten(structure, [parameters[x] for x in names]))

        @jax.jit(donate_argnums=(0, 1), out_shardings=jax.P(), compiler_options=_COMPILER_OPTIONS)
        def step(parameters: Any, state: Any, batch: Batch) -> tuple[Any, Any, dict[str, Mean]]:
            _, pull_back, means = jax.vjp(lambda x: as_model(x)(batch), parameters, has_aux=True)
            (gradients,) = _with_loss_scaling(pull_back) if dtype == "float16" else pull_back(1.0)
            updates, state = optimizer.update(gradients, state, parameters)
            return optax.apply_updates(parameters, updates), state, means

        self._as_model, self._step, self._cp = as_model, step, model.cp
        self._last_means = None
        self._parameters = dict(zip(names, jax.tree.leaves(state), strict=True))
        self._state = jax.jit(optimizer.init, out_shardings=jax.P())(self._parameters)

    @property
    def model(self) -> LanguageModel:
        return self._as_model(self._parameters)

    @property
    def arrays(self) -> dict[str, Any]:
        """Under names that depend on neither Flax's nor Optax's inner structure."""
        _, (adam, _) = self._state
        moments = {"first_moments": adam.mu, "second_moments": adam.nu}
        return {"parameters": self._parameters, "count": adam.count, **moments}

    @arrays.setter
    def arrays(self, arrays: dict[str, Any]) -> None:
        self._parameters, (clipping, (adam, schedule)) = arrays["parameters"], self._state
        moments = {"mu": arrays["first_moments"], "nu": arrays["second_moments"]}
        adam = adam._replace(count=arrays["count"], **moments)
        # A copy of the count, since one array cannot be donated twice.
        self._state = clipping, (adam, schedule._replace(count=arrays["count"] + 0))

    def step(self, batch: Batch) -> dict[str, Mean]:
        placed = _on_devices(batch, self._cp)
        self._parameters, self._state, means = self._step(self._parameters, self._state, placed)
        # One step waits behind the one that runs: the device stays busy, and a run can stop soon.
        jax.block_until_ready(self._last_means)
        self._last_means = means
        return means


class Meter:
    """Collects the steps' means, and shows them on a progress bar when they are read."""

    def __init__(self, stage: Stage, steps: range, done: int, tokens_each: int) -> None:
        self._stage, self._tokens_each = stage, tokens_each
        self._pending: dict[int, dict[str, Mean]] = {}
        self._first: tuple[int, float] | None = None
        self.bar = tqdm(
            desc=stage,
            total=len(steps),
            initial=done,
            unit="step",
            disable=jax.process_index() > 0,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )

    def add(self, step: int, means: dict[str, Mean]) -> None:
        self._pending[step] = means

    def read(self) -> list[dict[str, Any]]:
        """A line of metrics for each step since the last reading. Waits for the device."""
        lines: list[dict[str, Any]] = []
        for step, means in jax.device_get(self._pending).items():
            values = _values(means)
            if not math.isfinite(sum(values.values())):
                raise FloatingPointError(f"The loss is not finite at step {step}.")
            lines.append({"step": step, "stage": self._stage, **values})
        shown = {name: f"{value:.3f}" for name, value in values.items() if name != "random"}
        if self._first:
            tokens = (step - self._first[0]) * self._tokens_each
            shown["tokens/s"] = f"{tokens / (time.perf_counter() - self._first[1]):,.0f}"
        self._first = self._first or (step, time.perf_counter())  # After the compilation.
        self._pending = {}
        self.bar.set_postfix(shown, refresh=False)
        self.bar.update(len(lines))
        return lines


def evaluate(model: LanguageModel, stage: Stage, batches: Iterable[Batch]) -> dict[str, float]:
    model.set_attributes(stage=stage)
    means = [
        jax.device_get(_measure(model, _on_devices(batch, model.cp)))
        for batch in itertools.islice(batches, _MOST_HELD_OUT_BATCHES)
    ]
    return _values(jax.tree.map(lambda *parts: sum(parts), *means))


@jax.jit(compiler_options=_COMPILER_OPTIONS)
def _measure(model: LanguageModel, batch: Batch) -> dict[str, Mean]:
    return model(batch)[1]


def _with_loss_scaling(pull_back: Callable[[Any], Any]) -> Any:
    """A mean's gradients underflow float16. It keeps no state: an overflow repeats the pass."""

    def attempt(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        scale = carry[0] / 16
        return scale, jax.tree.map(lambda x: x / scale, pull_back(scale))

    def overflows(carry: tuple[jax.Array, Any]) -> jax.Array:
        return ~jnp.isfinite(optax.tree.norm(carry[1])) & (carry[0] > 1)

    unknown = optax.tree.full_like(jax.eval_shape(pull_back, 1.0), jnp.nan)
    return lax.while_loop(overflows, attempt, (jnp.float32(2**16), unknown))[1]


def _names(state: nnx.State) -> list[str]:
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    return [jax.tree_util.keystr(path[:-1], simple=True, separator=".") for path in paths]


def _values(means: dict[str, Mean]) -> dict[str, float]:
    return {name: float(mean.total) / max(int(mean.size), 1) for name, mean in means.items()}


def _on_devices(batch: Batch, cp: ContextParallel) -> Batch:
    """Each process sends only its own devices' shards."""

    def place(array: Any, *axes: Any) -> jax.Array:
        sharding = jax.NamedSharding(jax.sharding.get_mesh(), jax.P(cp.batch_axis, *axes))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    tokens, segment_ids = (place(array, cp.axis_name) for array in batch[:2])
    return Batch(tokens, segment_ids, jax.tree.map(place, batch.document_offsets))
