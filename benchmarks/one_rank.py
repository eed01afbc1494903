"""One rank's work at CP 8 and 131,072 tokens, on one GPU. Transfers are not timed.

Local copies stand in for the collectives: the rank n places back holds this rank's keys with their
channels rolled by n.
"""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from common import (
    announce,
    check,
    milliseconds,
    normal,
    random_indices,
    report,
    temporary_gigabytes,
)
from published_layer import COMPILER_OPTIONS, CONFIG, both_passes, new_layer

import jaxdsa
from jaxdsa import ContextParallel, reference
from jaxdsa._src.parallel import context

RANKS, TOKENS = 8, 131_072
SHARD, OPTIONS = TOKENS // RANKS, {"scale": 576**-0.5, "value_dim": 512}
DOCUMENTS = 61_003, 517, 29_950, 4100, 17_777, 90, 9001, 8500


def all_shards(shard, rank):
    return jnp.concatenate(
        [jnp.roll(shard, (rank - owner) % RANKS, -1) for owner in range(RANKS)], 1
    )


def as_rank(rank, segment_ids=None):
    return mock.patch.multiple(
        jax.lax,
        axis_size=lambda name: RANKS,
        axis_index=functools.partial(
            lambda real, name: rank if name == "cp" else real(name), jax.lax.axis_index
        ),
        pcast=lambda x, *_, **__: x,
        ppermute=lambda x, *_: jnp.roll(x, 1, -1),
        all_gather=lambda x, *_, **__: segment_ids if x.ndim == 2 else all_shards(x, rank),
        psum_scatter=lambda x, *_, **__: x.reshape(1, RANKS, SHARD, -1).sum(axis=1),
    )


def attention_passes(function, query, kv, indices, d_out):
    out, pull_back = jax.vjp(lambda *x: function(*x, indices, **OPTIONS), query, kv)
    return out, *pull_back(d_out)


def time_exchanges(rank=3):
    rows = jaxdsa.to_layout(np.arange(TOKENS)[None], RANKS, shard=rank)[0]
    query, kv, d_out = (
        normal(0, (1, SHARD, 128, 576)),
        normal(1, (1, SHARD, 576)),
        normal(2, (1, SHARD, 128, 512)),
    )
    indices, few = random_indices(rows + 1, 2048, ascending=True), np.s_[:, ::1024]
    whole = jaxdsa.from_layout(all_shards(kv, rank), RANKS)
    want = jax.jit(attention_passes, static_argnums=0)(
        reference.sparse_mla, query[few], whole, indices[few], d_out[few]
    )
    baseline = None
    for exchange in "all_gather", "ring", "streaming":
        ours = functools.partial(jaxdsa.sparse_mla, cp=ContextParallel("cp", exchange=exchange))
        with as_rank(jnp.int32(rank)):
            run = (
                jax.jit(functools.partial(attention_passes, ours))
                .lower(query, kv, indices, d_out)
                .compile()
            )
        check([x[few] for x in run(query, kv, indices, d_out)[:2]], want[:2])
        time = milliseconds(run, query, kv, indices, d_out)
        baseline = baseline or time
        report(
            f"sparse_mla, {exchange}",
            f"{time:8.1f} ms, {time / baseline:.3f} x, {temporary_gigabytes(run):.1f} GB",
        )


@jax.jit
def all_finite(tree):
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def time_ranks(layout, rows):
    layer = jax.jit(lambda: new_layer(cp=ContextParallel("cp", layout=layout)))()
    x, d_y = (normal(seed, (1, SHARD, CONFIG.hidden_size)) for seed in range(2))

    @jax.jit(compiler_options=COMPILER_OPTIONS)
    def run(layer, x, d_y, rank, stored_ids, offsets):
        # Without the inner `jit`, whose cached traces could not hold the stand-ins' traced values.
        uncached = mock.patch.object(context, "_run_locally", context._run_locally.__wrapped__)
        with as_rank(rank, stored_ids), uncached:
            mine = jax.lax.dynamic_slice_in_dim(stored_ids, rank * SHARD, SHARD, axis=1)
            return both_passes(layer, x, d_y, segment_ids=mine, document_offsets=offsets)

    for name, lengths in rows.items():
        packing = {"num_shards": RANKS, "layout": layout}
        _, ids, offsets = jaxdsa.pack_documents(
            map(np.ones, lengths), TOKENS, capacity=8, **packing
        )
        stored = jnp.asarray(jaxdsa.to_layout(ids, document_offsets=offsets, **packing))
        if not all_finite(run(layer, x, d_y, 0, stored, offsets)):
            raise SystemExit("The layer's results are not finite.")
        times = np.array(
            [
                milliseconds(run, layer, x, d_y, rank, stored, offsets, samples=3)
                for rank in range(RANKS)
            ]
        )
        report(
            f"layer, {layout}, {name}",
            f"{times.mean():8.1f} ms; busiest {times.max() / times.mean():.3f} x; {times.round()}",
        )


if __name__ == "__main__":
    announce("one rank of eight, both passes")
    time_exchanges()
    time_ranks("zigzag", {"one document": [TOKENS], "packed": DOCUMENTS})
    time_ranks("zigzag_per_document", {"packed": DOCUMENTS})
