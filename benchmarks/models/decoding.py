"""A decoding step of whole models and of single layers, and reading a long prompt.

python -m benchmarks.models.decoding [qwen3-0.6b] [qwen3.5-2b] [layers] [replay]
"""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxdsa
from benchmarks.common.measuring import (
    BF16_TOLERANCE,
    announce,
    check,
    milliseconds,
    normal,
    report,
    report_kernels,
)
from benchmarks.common.published_layer import CONFIG, TWO_RUNS_TOLERANCE, new_layer, with_xla_twin
from benchmarks.common.published_models import fresh_model
from jaxdsa import reference
from jaxdsa._src.generation import loop
from jaxdsa._src.generation.sampling import Sampler
from jaxdsa._src.models.blocks import Choices
from jaxdsa.nnx import generate

CACHED, STEPS, ROOM, PROMPT = 4096, 64, 1024, 32_768
GREEDY, NO_STOPS = Sampler.of(0, None, 1, None), np.zeros(0, np.int32)


def tokens_for(model, *shape):
    return np.random.default_rng(0).integers(0, model.config.vocab_size, shape, np.int32)


@jax.jit
def log_probs(model, tokens, ids=None, replay=None):
    return model.log_probs(tokens, segment_ids=ids, replay=replay)[0]


@jax.jit
def forward(model, tokens):
    """With logits for the last token alone, as in reading a prompt."""
    states = model._forward(tokens, None, None, Choices(), None).states
    return model.ends(None).logits(states[:, -1:])[:, 0]


def after_reading(decoder, prompts):
    batch, length = prompts.shape
    state = loop.first_state(decoder, np.zeros(batch, bool), length + ROOM, ROOM, False)
    piece = min(length, PROMPT // batch)
    for part in np.split(prompts, length // piece, axis=1):
        state = loop.read(decoder, state, part, np.full(batch, piece, np.int32))
    return state


def report_steps(name, function, state):
    """`function` takes `STEPS` steps on the device, as `generate` does. Gives the last state."""

    def run():
        nonlocal state
        state = function(state)
        return state

    jax.block_until_ready(run())
    report(name, f"{milliseconds(run) / STEPS:8.3f} ms")
    report_kernels(run, steps=STEPS)
    return state


def time_model(name):
    model = fresh_model(name, param_dtype="bfloat16")
    decoder = loop.prepared(model)

    def write(state):
        return loop.write(decoder, state, GREEDY, NO_STOPS, state.step + STEPS)

    for batch in 1, 32:
        state = after_reading(decoder, prompts := tokens_for(model, batch, CACHED))
        state = report_steps(f"{name}, batch {batch}, a step", write, state)
        if state.step > ROOM:
            raise SystemExit("The cache was full before the last step.")
        whole = np.c_[prompts[:1], state.written.tokens[:1, :STEPS]]
        check(state.written.log_probs[0, :STEPS], log_probs(model, whole)[0, CACHED - 1 : -1])
        del state
    prompt = tokens_for(model, 1, PROMPT)
    check(after_reading(decoder, prompt).logits, forward(model, prompt), 0.1)
    times = milliseconds(after_reading, decoder, prompt), milliseconds(forward, model, prompt)
    report(
        f"{name}, {PROMPT} tokens", "{:8.1f} ms to read, {:.1f} for a forward pass".format(*times)
    )


def time_steps(name, step, modules, new_state, inputs, tolerance):
    """`step(module, state, x)` gives a state and an output. The second module judges the first."""

    @jax.jit(donate_argnums=1, compiler_options=loop.COMPILER_OPTIONS)
    def run(module, state, inputs):
        return jax.lax.scan(functools.partial(step, module), state, inputs)

    check(*(run(module, new_state(), inputs)[1] for module in modules), tolerance)
    report_steps(name, lambda carry: run(modules[0], carry[0], inputs), (new_state(), None))


def time_delta_rule(batch=128, heads=32):
    def step(operation, state, x):
        *tokens, gate, beta = x
        gates = {"log_decay": jax.nn.log_sigmoid(gate) / 16, "beta": jax.nn.sigmoid(beta)}
        options = {"normalize_qk": True, "return_final_state": True}
        return operation(*tokens, initial_state=state, **gates, **options)[::-1]

    inputs = [normal(seed, (STEPS, batch, 1, heads, 128)) for seed in range(3)]
    inputs += [normal(seed, (STEPS, batch, 1, heads), jnp.float32) for seed in range(3, 5)]
    both = [jax.tree_util.Partial(module.gated_delta_rule) for module in (jaxdsa, reference)]
    state = functools.partial(normal, 5, (batch, heads, 128, 128), jnp.float32)
    time_steps(f"GDN, {heads} heads, batch {batch}", step, both, state, inputs, BF16_TOLERANCE)


def time_sparse_layer(batch=8, cached=2**17):
    """The judge's selection may differ by a few near ties."""

    def step(layer, cache, x):
        y, _, after = layer.extend(x, cache)
        return dataclasses.replace(after, lengths=cache.lengths), y

    @jax.jit
    def filled():
        cache = jax.tree.map(lambda x: normal(0, x.shape), layer.init_cache(batch, cached + 1))
        return dataclasses.replace(cache, lengths=jnp.full(batch, cached, jnp.int32))

    layer, inputs = jax.jit(new_layer)(), normal(1, (STEPS, batch, 1, CONFIG.hidden_size))
    name, both = f"A V3.2 layer, {cached} cached, batch {batch}", with_xla_twin(layer)
    time_steps(name, step, both, filled, inputs, 10 * TWO_RUNS_TOLERANCE)


def time_experts():
    def step(block, _, x):
        return None, block(x, jnp.ones((1, 1), jnp.int32), None, None)[0]

    model = fresh_model("qwen3.5-35b", {"num_hidden_layers": 1, "vocab_size": 8})
    block, inputs = loop.prepared(model).blocks[0].mlp, normal(0, (STEPS, 1, 1, 2048))
    both = with_xla_twin(block)
    time_steps("Qwen3.5-35B's experts, batch 1", step, both, lambda: None, inputs, BF16_TOLERANCE)


def time_layers():
    time_delta_rule()
    time_sparse_layer()
    time_experts()


def compare_replay():
    """On four layers of GLM-5, with 32 experts."""
    changes = {"num_hidden_layers": 4, "first_k_dense_replace": 0, "n_routed_experts": 32}
    model = fresh_model("glm-5", changes, param_dtype="bfloat16")
    prompt, options = tokens_for(model, CACHED), {"temperature": 1.0, "key": jax.random.key(0)}
    (x,) = generate(
        model, [prompt], max_new_tokens=512, stop_tokens=[], return_choices=True, **options
    )
    rows, ids, _ = jaxdsa.pack_documents(
        [{"tokens": np.r_[prompt, x.tokens], **x.choices}], CACHED + 512
    )
    tokens = rows.pop("tokens")
    for name, replay in ("chosen anew", None), ("replayed", rows):
        errors = np.abs(log_probs(model, tokens, ids, replay)[0, CACHED - 1 : -1] - x.log_probs)
        report(
            f"sampled less retrained, {name}",
            f"largest {errors.max():.4f}, mean {errors.mean():.4f}",
        )


if __name__ == "__main__":
    announce("decoding")
    for job in sys.argv[1:] or ["qwen3-0.6b", "qwen3.5-2b", "layers", "replay"]:
        {"layers": time_layers, "replay": compare_replay}.get(
            job, lambda job=job: time_model(job)
        )()
