"""The training loop and its reports."""

import itertools
import math
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import optax
from flax import nnx
from tqdm import tqdm

from jaxdsa._src.layers.attention_base import Stage
from jaxdsa._src.training.batches import Batch
from jaxdsa._src.training.model import LanguageModel, Mean

_MOST_HELD_OUT_BATCHES = 64
_STEPS_BETWEEN_READINGS = 5  # Each reading makes the host wait for the device.


def say(line: str) -> None:
    if jax.process_index() == 0:
        print(line, flush=True)


def train(
    model: LanguageModel, stage: Stage, batches: Iterator[Batch], steps: int, learning_rate: float
) -> None:
    """Runs one stage, with an optimiser and a schedule of its own, and updates `model`."""
    model.set_attributes(stage=stage)
    schedule = optax.warmup_cosine_decay_schedule(
        learning_rate / 10, learning_rate, steps // 20, steps, learning_rate / 10
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))
    graph, parameters = nnx.split(model)

    @jax.jit(donate_argnums=(0, 1), out_shardings=jax.P())
    def step(parameters: Any, state: Any, batch: Batch) -> tuple[Any, Any, dict[str, Mean]]:
        gradient = jax.grad(lambda values: nnx.merge(graph, values)(batch), has_aux=True)
        gradients, means = gradient(parameters)
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, means

    state = jax.jit(optimizer.init, out_shardings=jax.P())(parameters)
    quiet, interval = jax.process_index() > 0, 0.2 if sys.stderr.isatty() else 10
    with tqdm(range(steps), stage, unit="step", disable=quiet, mininterval=interval) as bar:
        started = 0.0
        for number, batch in zip(bar, batches, strict=False):
            parameters, state, means = step(parameters, state, _on_devices(batch, model))
            if number % _STEPS_BETWEEN_READINGS and number < steps - 1:
                continue
            values = _values(means)
            if not math.isfinite(sum(values.values())):
                raise FloatingPointError(f"The loss is not finite at step {number}.")
            shown = {name: f"{value:.3f}" for name, value in values.items() if name != "random"}
            if number == 0:
                started = time.perf_counter()  # After the compilation.
            else:
                shown["tokens/s"] = (
                    f"{number * batch.tokens.size / (time.perf_counter() - started):,.0f}"
                )
            bar.set_postfix(shown, refresh=False)
    nnx.update(model, parameters)


def evaluate(model: LanguageModel, stage: Stage, batches: Iterable[Batch]) -> dict[str, float]:
    model.set_attributes(stage=stage)
    means = [
        jax.device_get(_measure(model, _on_devices(batch, model)))
        for batch in itertools.islice(batches, _MOST_HELD_OUT_BATCHES)
    ]
    return _values(jax.tree.map(lambda *parts: sum(parts), *means))


@jax.jit
def _measure(model: LanguageModel, batch: Batch) -> dict[str, Mean]:
    return model(batch)[1]


def _values(means: dict[str, Mean]) -> dict[str, float]:
    return {name: float(mean.total) / max(int(mean.size), 1) for name, mean in means.items()}


def _on_devices(batch: Batch, model: LanguageModel) -> Batch:
    """Each process sends only its own devices' shards."""

    def place(array: Any, *axes: Any) -> jax.Array:
        sharding = jax.NamedSharding(jax.sharding.get_mesh(), jax.P(model.cp.batch_axis, *axes))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    tokens, segment_ids = (place(array, model.cp.axis_name) for array in batch[:2])
    return Batch(tokens, segment_ids, jax.tree.map(place, batch.document_offsets))
