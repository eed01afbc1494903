"""The shapes of some published models, and their training step."""

import json
import pathlib
import tempfile

import jax
import optax
from flax import nnx

from benchmarks.common.published_configs import MODELS
from jaxdsa.nnx import new_model

OPTIMIZER = optax.adamw(1e-5)


def fresh_model(name, changes=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(MODELS[name] | (changes or {})))
        return new_model(folder, rngs=nnx.Rngs(0), dtype="bfloat16", **options)


@jax.value_and_grad
def loss_and_gradients(model, tokens):
    return -model.log_probs(tokens)[0].mean()


def step(model, state, tokens):
    """Float32 parameters, bfloat16 products, AdamW, and every block recomputed."""
    loss, gradients = loss_and_gradients(model, tokens)
    updates, state = OPTIMIZER.update(gradients, state, model)
    return optax.apply_updates(model, updates), state, loss
