"""MiniMax-M3's whole indexer on 131,072 tokens: projections, scores and selection."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common.measuring import (
    announce,
    milliseconds,
    normal,
    report,
    report_kernels,
    temporary_gigabytes,
)
from benchmarks.common.published_layer import COMPILER_OPTIONS
from benchmarks.layers.grouped_sparse import new_layer

TOKENS, CHECKED = 131_072, 32


def select(layer, x):
    """XLA drops the attention, whose output is unused."""
    return layer(x)[1].indices


@jax.jit
def row_scores(indexer, x, tokens):
    """[tokens, heads, rows]."""
    query, _ = indexer.queries(x[:, tokens], None, tokens[None])
    key = indexer.offer(x, jnp.arange(x.shape[1])[None])
    return jnp.einsum("the,se->ths", query[0], key[0], preferred_element_type=jnp.float32)


def recall(indices, layer, x):
    """Of the best blocks before a token's own."""
    config, found = layer.config.indexer, []
    tokens = np.linspace(config.topk, x.shape[1] - 1, CHECKED, dtype=np.int32)
    scores = np.asarray(row_scores(layer.indexer, x, tokens))
    maxima = scores.reshape(CHECKED, config.num_heads, -1, config.block_size).max(axis=3)
    for token, of_heads in zip(tokens, maxima, strict=True):
        best = np.argsort(-of_heads[:, : token // config.block_size])[:, : config.slots - 1]
        found += map(np.isin, best, np.asarray(indices[0, token]).reshape(config.num_heads, -1))
    return np.mean(found)


def main():
    layer = jax.jit(lambda: new_layer("minimax", "frozen"))()
    x = normal(0, (1, TOKENS, layer.config.hidden_size))
    run = jax.jit(select).lower(layer, x).compile(COMPILER_OPTIONS)
    announce("MiniMax-M3's indexer")
    # The check projects its queries apart, so their rounding can swap two blocks.
    if not (found := recall(run(layer, x), layer, x)) > 0.98:
        raise SystemExit(f"Wrong selection: a recall of {found}.")
    time, size = milliseconds(run, layer, x), temporary_gigabytes(run)
    report(f"{TOKENS} tokens", f"{time:8.1f} ms, {size:.2f} GB, recall {found:.4f}")
    report_kernels(run, layer, x)


if __name__ == "__main__":
    main()
