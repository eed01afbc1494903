"""The held-out loss of SmolLM2-135M after a warm-up of added indexers alone. It needs no GPU.

python -m benchmarks.models.retrofit_quality [BLOCK_SIZE [STEPS]]

The text is that of Python's `help()` topics, in rows of 512 tokens. Every eighth row is held out.
"""

import sys
import time
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from flax import nnx

from jaxdsa.nnx import IndexerConfig, indexer_parameters, load_model

MODEL, TOKENS, TOPK, HELD_OUT_ROWS, RATE = "HuggingFaceTB/SmolLM2-135M", 512, 64, 8, 3e-3


def rows_of_text():
    """Topics quote each other, so each paragraph is taken once."""
    paragraphs = dict.fromkeys(x for topic in topics.values() for x in topic.split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer("\n\n".join(paragraphs), verbose=False).input_ids
    rows = np.int32(tokens[: len(tokens) // TOKENS * TOKENS]).reshape(-1, 1, TOKENS)
    random = np.random.default_rng(0)
    training = random.permutation(np.delete(rows, np.s_[::8], axis=0))
    return training, random.permutation(rows[::8])[:HELD_OUT_ROWS]


@jax.jit
def loss_of(model, row, indices):
    return -model.log_probs(row, indices=indices)[0][0, :-1].mean()


def held_out_loss(model, stage, rows, indices=None):
    model.set_attributes(stage=stage)
    return np.mean([loss_of(model, row, indices) for row in rows])


def window_with_the_first_token(layers):
    recent = np.arange(TOKENS)[:, None] + np.arange(2 - TOPK, 1)
    lists = np.c_[np.zeros(TOKENS, int), np.where(recent > 0, recent, -1)]
    return jnp.broadcast_to(lists, (layers, 1, TOKENS, TOPK))


def warm_up(model, rows):
    model.set_attributes(stage="warmup")
    model.remat, steps = False, len(rows)
    graph, indexers, others = nnx.split(model, indexer_parameters, ...)
    schedule = optax.warmup_cosine_decay_schedule(RATE / 10, RATE, steps // 20, steps, RATE / 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule, b2=0.95))

    @jax.jit
    def step(indexers, state, others, row):
        def objective(indexers):
            return nnx.merge(graph, indexers, others).log_probs(row)[1].indexer_loss.mean()

        loss, gradients = jax.value_and_grad(objective)(indexers)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(indexers, updates), state, loss

    state, start = optimizer.init(indexers), time.perf_counter()
    for number, row in enumerate(rows):
        indexers, state, loss = step(indexers, state, others, row)
        if number % 10 == 0:
            print(f"step {number}: KL {loss:.3f}, {time.perf_counter() - start:.0f} s", flush=True)
    nnx.update(model, indexers)


def main(block_size=1, steps=100):
    training, held_out = rows_of_text()
    model = load_model(MODEL, indexer=IndexerConfig(topk=TOPK, block_size=block_size))
    if block_size == 1:
        window = window_with_the_first_token(len(model.config.blocks))
        print(f"dense: {held_out_loss(model, 'dense', held_out):.3f}")
        print(f"window: {held_out_loss(model, 'frozen', held_out, window):.3f}")
    warm_up(model, training[:steps])
    print(f"blocks of {block_size}: {held_out_loss(model, 'frozen', held_out):.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
