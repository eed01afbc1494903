"""A decoding step of whole models and of single layers, and reading a long prompt.

python benchmarks/decoding.py [qwen3-0.6b] [qwen3.5-2b] [layers] [replay]
"""

import dataclasses
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from common import announce, check, milliseconds, normal, report, report_kernels
from flax import nnx
from published_layer import TWO_RUNS_TOLERANCE
from published_models import fresh_model

import jaxdsa
from jaxdsa._src.generation import loop
from jaxdsa._src.generation.sampling import Sampler
from jaxdsa._src.layers.kinds import new_layer
from jaxdsa._src.models.blocks import Choices
from jaxdsa.nnx import DeepSeekSparseAttentionConfig, GatedDeltaNetConfig, generate

CACHED, STEPS, PROMPT = 4096, 64, 32_768
GREEDY, NO_STOPS = Sampler.of(0, None, 1, None), np.zeros(0, np.int32)


def tokens_for(model, *shape):
    return np.random.default_rng(0).integers(0, model.config.vocab_size, shape, np.int32)


@jax.jit
def log_probs(model, tokens, ids=None, replay=None):
    return model.log_probs(tokens, segment_ids=ids, replay=replay)[0]


@jax.jit
def forward(model, tokens):
    """With logits for the last token alone, as in reading a prompt."""
    return model._logits_of(model._run(tokens, None, None, Choices(), None)[0][:, -1:], None)[:, 0]


def after_reading(decoder, prompts):
    batch, length = prompts.shape
    state = loop.first_state(decoder, np.zeros(batch, bool), length + 2 * STEPS, 2 * STEPS, False)
    piece = min(length, PROMPT // batch)
    for part in np.split(prompts, length // piece, axis=1):
        state = loop.read(decoder, state, part, np.full(batch, piece, np.int32))
    return state


def time_model(name):
    model = fresh_model(name, param_dtype="bfloat16")
    decoder = loop.prepared(model)
    for batch in 1, 32:
        state = after_reading(decoder, prompts := tokens_for(model, batch, CACHED))
        state = jax.block_until_ready(loop.write(decoder, state, GREEDY, NO_STOPS, STEPS))
        start = time.perf_counter()
        state = jax.block_until_ready(loop.write(decoder, state, GREEDY, NO_STOPS, 2 * STEPS))
        elapsed = 1e3 * (time.perf_counter() - start) / STEPS
        whole = np.c_[prompts[:1], state.written.tokens[:1]]
        check(state.written.log_probs[0], log_probs(model, whole)[0, CACHED - 1 : -1])
        report(f"{name}, batch {batch}, a step", f"{elapsed:8.2f} ms")
    prompt = tokens_for(model, 1, PROMPT)
    check(after_reading(decoder, prompt).logits, forward(model, prompt), 0.1)
    times = milliseconds(after_reading, decoder, prompt), milliseconds(forward, model, prompt)
    report(
        f"{name}, {PROMPT} tokens", "{:8.1f} ms to read, {:.1f} for a forward pass".format(*times)
    )


def time_layer(name, config, batch, cached):
    def new(implementation):
        options = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        return new_layer(config, implementation=implementation, **options)

    @jax.jit(donate_argnums=1)
    def step(layer, cache):
        y, _, after = layer.extend(x, cache)
        return y, dataclasses.replace(after, lengths=cache.lengths)

    def filled():
        cache = jax.tree.map(
            lambda x: normal(0, x.shape).astype(x.dtype), layer.init_cache(batch, cached + 1)
        )
        return dataclasses.replace(cache, lengths=jnp.full(batch, cached, jnp.int32))

    layer, x = new(None), normal(1, (batch, 1, config.hidden_size))
    y, cache = step(layer, filled())
    check(y, step(new("xla"), filled())[0], 10 * TWO_RUNS_TOLERANCE)  # A few near ties may differ.

    def run():
        nonlocal cache
        y, cache = step(layer, cache)
        return y

    report(name, f"{milliseconds(run):8.3f} ms")
    run.trace = run.lower = run  # Else the profiler wraps it in `jit`.
    report_kernels(run)


def time_layers():
    time_layer("Qwen3.5-35B's GDN layer, batch 128", GatedDeltaNetConfig.qwen3_5_35b(), 128, 1)
    time_layer(
        "A V3.2 layer, 128K cached, batch 8", DeepSeekSparseAttentionConfig.deepseek_v32(), 8, 2**17
    )
    model = fresh_model("qwen3.5-35b", {"num_hidden_layers": 1, "vocab_size": 8})
    block, x = loop.prepared(model).blocks[0].mlp, normal(0, (1, 2, 2048))
    run = jax.jit(lambda block, x: block(x, jnp.ones(x.shape[:2], jnp.int32), None, None)[0])
    check(run(block, first := x[:, :1]), run(block, x)[:, :1])
    report("Qwen3.5-35B's expert block, batch 1", f"{milliseconds(run, block, first):8.3f} ms")
    report_kernels(run, block, first)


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
