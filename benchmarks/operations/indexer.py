"""`indexer_topk` and `indexer_loss`: 32,768 causal tokens, 64 heads of 128, top 2,048."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdsa
from benchmarks.common.measuring import (
    announce,
    check,
    milliseconds,
    normal,
    report,
    report_kernels,
    temporary_gigabytes,
)
from jaxdsa import reference

TOKENS, TOPK, SCALE = 32_768, 2048, 576**-0.5


def index_inputs(tokens):
    weights = normal(2, (1, tokens, 64), jnp.float32) * (64 * 128) ** -0.5
    return normal(0, (1, tokens, 64, 128)), normal(1, (1, tokens, 128)), weights


@jax.jit
def scores_of(token, query, key, weights):
    products = jnp.einsum("ge,se->gs", query[0, token], key[0], preferred_element_type=jnp.float32)
    return (weights[0, token, :, None] * jax.nn.relu(products)).sum(axis=0)


def recall(indices, indexer, document_length):
    """The share of the true top-k that was selected, over 32 tokens that must choose."""
    tokens, found = indices.shape[1], []
    for token in np.linspace(tokens - document_length + TOPK, tokens - 1, 32, dtype=int):
        first = token // document_length * document_length
        scores = np.asarray(scores_of(token, *indexer))[first : token + 1]
        found.append(np.isin(first + np.argsort(-scores)[:TOPK], indices[0, token]).mean())
    return np.mean(found)


def time_selection(name, indexer, document_length, *, fp8=False, by_kernel=False):
    ids = jnp.arange(indexer[0].shape[1])[None] // document_length + 1

    def select(indexer, ids):
        return jaxdsa.indexer_topk(*indexer, topk=TOPK, segment_ids=ids, fp8=fp8)

    compiled = jax.jit(select).lower(indexer, ids).compile()
    found = recall(compiled(indexer, ids), indexer, document_length)
    if not found > (0.9 if fp8 else 0.9999):
        raise SystemExit(f"Wrong selection: a recall of {found}.")
    time = milliseconds(compiled, indexer, ids)
    report(name, f"{time:8.2f} ms, {temporary_gigabytes(compiled):.2f} GB, recall {found:.4f}")
    if by_kernel:
        report_kernels(compiled, indexer, ids)


def both_passes(module, indexer, query, kv, indices, lse, d_loss, **options):
    options |= {"scale": query.shape[3] ** -0.5, "lse": lse, "dense": indices is None}
    loss, pull_back = jax.vjp(
        lambda *x: module.indexer_loss(*x, query, kv, indices, **options), *indexer
    )
    return loss, pull_back(d_loss)


def time_loss(name, indexer, query, kv, indices, lse):
    count = 8 if kv.ndim == 3 else 1  # The reference gathers all keys for each query.
    d_loss, few = jnp.ones((1, TOKENS)), np.s_[:, -count:]
    ours = (
        jax.jit(functools.partial(both_passes, jaxdsa))
        .lower(indexer, query, kv, indices, lse, d_loss)
        .compile()
    )
    # Only the last tokens get a cotangent, so the reference needs no others.
    loss, (d_query, d_key, d_weights) = ours(
        indexer, query, kv, indices, lse, d_loss.at[:, :-count].set(0)
    )
    rows = jnp.arange(TOKENS)
    listed = (
        jnp.where(rows <= rows[-count:, None], rows, -1)[None] if indices is None else indices[few]
    )
    last = (indexer[0][few], indexer[1], indexer[2][few]), query[few], kv, listed, None, d_loss[few]
    check(
        (loss[few], d_query[few], d_key, d_weights[few]),
        jax.jit(functools.partial(both_passes, reference))(*last),
    )
    arguments = indexer, query, kv, indices, lse, d_loss
    report(name, f"{milliseconds(ours, *arguments):8.2f} ms, {temporary_gigabytes(ours):.2f} GB")
    report_kernels(ours, *arguments)


def main():
    announce("indexer")
    indexer = index_inputs(TOKENS)
    time_selection("scores and top-k, bf16", indexer, TOKENS, by_kernel=True)
    time_selection("scores and top-k, FP8", indexer, TOKENS, fp8=True, by_kernel=True)
    time_selection("scores and top-k, bf16, 8 documents", indexer, TOKENS // 8)

    query, kv = normal(3, (1, TOKENS, 128, 576)), normal(4, (1, TOKENS, 576))
    indices = jaxdsa.indexer_topk(*indexer, topk=TOPK)
    lse = jaxdsa.sparse_mla(query, kv, indices, scale=SCALE, value_dim=512, return_lse=True)[1]
    time_loss("sparse loss, both passes, given the LSE", indexer, query, kv, indices, lse)
    time_loss("dense loss, both passes, without the LSE", indexer, query, kv, None, None)
    query, kv = (normal(seed, (1, TOKENS, 128, 192)) for seed in (3, 4))
    lse = jaxdsa.causal_attention(query, kv, kv[..., :1], return_lse=True)[1]
    time_loss("dense loss, keys with heads, given the LSE", indexer, query, kv, None, lse)
    del query, kv
    time_selection("scores and top-k, bf16, 524,288 tokens", index_inputs(524_288), 524_288)


if __name__ == "__main__":
    main()
