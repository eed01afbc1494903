"""One rank's work at CP 8 and 131,072 tokens, on one GPU. Transfers are not timed.

Local copies stand in for the collectives: the rank n places back holds this rank's keys with their
channels rolled by n within each eight. The gradients that come home are then true ones.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxdsa
from benchmarks.common.measuring import (
    Compiler,
    announce,
    check,
    milliseconds,
    normal,
    random_indices,
    report,
    report_kernels,
    temporary_gigabytes,
)
from benchmarks.common.published_layer import (
    COMPILER_OPTIONS,
    CONFIG,
    TWO_RUNS_TOLERANCE,
    both_passes,
    new_layer,
)
from benchmarks.operations import causal_attention
from jaxdsa import ContextParallel, reference
from jaxdsa._src.parallel import context
from jaxdsa._src.parallel import exchange as exchanges

RANK, RANKS, TOKENS = 3, 8, 131_072
SHARD, OPTIONS = TOKENS // RANKS, {"scale": 576**-0.5, "value_dim": 512}
DOCUMENTS = 61_003, 517, 29_950, 4100, 17_777, 90, 9001, 8500
EXCHANGES = "all_gather", "ring", "streaming"
LAYER_CASES = [("zigzag", exchange, [TOKENS]) for exchange in EXCHANGES]
LAYER_CASES += [(layout, "ring", DOCUMENTS) for layout in ("zigzag", "zigzag_per_document")]


def rolled(x, places):
    return jnp.roll(x.reshape(*x.shape[:-1], -1, RANKS), places, -1).reshape(x.shape)


def all_shards(shard, rank):
    return jnp.concatenate([rolled(shard, rank - owner) for owner in range(RANKS)], 1)


def summed_shards(whole, rank):
    return sum(rolled(x, owner - rank) for owner, x in enumerate(jnp.split(whole, RANKS, 1)))


@contextlib.contextmanager
def as_rank(rank, segment_ids=None):
    pack = exchanges._pack

    def pass_on(x, *_):
        if x.ndim > 1 and x.dtype == jnp.uint16:  # A row's last four columns are its scale.
            return jnp.concatenate([rolled(x[..., :-4], 1), x[..., -4:]], axis=-1)
        if x.ndim > 1:
            return rolled(x, 1)
        like = packed.call_args.args[1]
        arrays = jax.tree.map(lambda x: rolled(x, 1), exchanges._unpack([x], like))
        (message,) = pack(arrays, like)
        return message

    collectives = mock.patch.multiple(
        jax.lax,
        axis_size=lambda name: RANKS,
        axis_index=functools.partial(
            lambda real, name: rank if name == "cp" else real(name), jax.lax.axis_index
        ),
        pcast=lambda x, *_, **__: x,
        ppermute=pass_on,
        all_gather=lambda x, *_, **__: segment_ids if x.ndim == 2 else all_shards(x, rank),
        psum_scatter=lambda x, *_, **__: summed_shards(x, rank),
    )
    with collectives, mock.patch.object(exchanges, "_pack", wraps=pack) as packed:
        yield


def attention_passes(function, query, kv, indices, d_out):
    out, pull_back = jax.vjp(lambda *x: function(*x, indices, **OPTIONS), query, kv)
    return out, *pull_back(d_out)


def attention_inputs():
    query, kv = normal(0, (1, SHARD, 128, 576)), normal(1, (1, SHARD, 576))
    return query, kv, normal(2, (1, SHARD, 128, 512))


def compile_attention(compiler, exchange):
    ours = functools.partial(jaxdsa.sparse_mla, cp=ContextParallel("cp", exchange=exchange))
    query, kv, d_out = jax.eval_shape(attention_inputs)
    indices = jax.ShapeDtypeStruct((1, SHARD, 2048), jnp.int32)
    with as_rank(jnp.int32(RANK)):
        return compiler.start(functools.partial(attention_passes, ours), query, kv, indices, d_out)


def time_attention(programs):
    rows = jaxdsa.to_layout(np.arange(TOKENS)[None], RANKS, shard=RANK)[0]
    query, kv, d_out = attention_inputs()
    indices, few = jnp.asarray(random_indices(rows + 1, 2048, ascending=True)), np.s_[:, ::1024]

    def exact(query, kv, indices, **options):
        whole = jaxdsa.from_layout(all_shards(kv, RANK), RANKS)
        return reference.sparse_mla(query, whole, indices, **options)

    # Only a few queries get a cotangent, so the reference needs no others.
    want = jax.jit(attention_passes, static_argnums=0)(
        exact, query[few], kv, indices[few], d_out[few]
    )
    only_few = jnp.zeros_like(d_out).at[few].set(d_out[few])
    for exchange, program in programs.items():
        run = program.result()
        out, d_query, d_kv = run(query, kv, indices, only_few)
        check([out[few], d_query[few], d_kv], want)
        del out, d_query
        time = milliseconds(run, query, kv, indices, d_out)
        report(f"sparse_mla, {exchange}", f"{time:8.1f} ms, {temporary_gigabytes(run):.1f} GB")


def compile_dense(compiler, exchange):
    cp, case = ContextParallel("cp", exchange=exchange), causal_attention.Case(tokens=SHARD)

    def run(inputs, ids, d_out):
        with as_rank(jnp.int32(RANK), jnp.tile(ids, RANKS)), _uncached():
            return causal_attention.both_passes(case, inputs, ids, d_out, cp=cp)

    return compiler.start(run, *jax.eval_shape(lambda: causal_attention.inputs_of(case)))


def time_dense(programs):
    inputs, ids, d_out = causal_attention.inputs_of(causal_attention.Case(tokens=SHARD))
    rows, few = jaxdsa.to_layout(np.arange(TOKENS)[None], RANKS), np.s_[:, ::1024]

    @jax.jit
    def exact(query, key, value, d_out, rows):
        sees = rows <= rows[:, RANK * SHARD : (RANK + 1) * SHARD][few].T
        whole = all_shards(key, RANK), all_shards(value, RANK)
        *own, d_key, d_value = causal_attention.exact_passes(query[few], *whole, sees, d_out[few])
        return *own, summed_shards(d_key, RANK), summed_shards(d_value, RANK)

    want, only_few = exact(*inputs, d_out, rows), jnp.zeros_like(d_out).at[few].set(d_out[few])
    for exchange, program in programs.items():
        run = program.result()
        out, d_query, *of_keys = run(inputs, ids, only_few)
        check([out[few], d_query[few], *of_keys], want)
        time, size = milliseconds(run, inputs, ids, d_out), temporary_gigabytes(run)
        report(f"causal_attention, {exchange}", f"{time:8.1f} ms, {size:.1f} GB")


def _uncached():
    """Without the inner `jit`, whose cached traces could not hold the stand-ins' traced values."""
    return mock.patch.object(context, "_run_locally", context._run_locally.__wrapped__)


@jax.jit
def all_finite(tree):
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def packing(layout, lengths):
    options = {"num_shards": RANKS, "layout": layout}
    _, ids, offsets = jaxdsa.pack_documents(map(np.ones, lengths), TOKENS, capacity=8, **options)
    return jaxdsa.to_layout(ids, document_offsets=offsets, **options), offsets


def layer_inputs():
    weights = jax.tree.leaves(jax.jit(new_layer)())
    return weights, *(normal(seed, (1, SHARD, CONFIG.hidden_size)) for seed in range(2))


def compile_layer(compiler, layout, exchange):
    cp = ContextParallel("cp", layout=layout, exchange=exchange)
    structure = jax.tree.structure(jax.eval_shape(lambda: new_layer(cp=cp)))

    def run(weights, x, d_y, rank, stored_ids, offsets):
        with as_rank(rank, stored_ids), _uncached():
            mine = jax.lax.dynamic_slice_in_dim(stored_ids, rank * SHARD, SHARD, axis=1)
            layer = jax.tree.unflatten(structure, weights)
            return both_passes(layer, x, d_y, segment_ids=mine, document_offsets=offsets)

    arguments = *jax.eval_shape(layer_inputs), 0, *packing(layout, [TOKENS])
    return compiler.start(run, *arguments, options=COMPILER_OPTIONS)


def time_layers(programs):
    inputs, first = layer_inputs(), None
    for layout, exchange, lengths in LAYER_CASES:
        run, row = programs[layout, exchange].result(), jax.device_put(packing(layout, lengths))
        results = run(*inputs, RANK, *row)
        if not all_finite(results):
            raise SystemExit("The layer's results are not finite.")
        if lengths == [TOKENS]:  # All exchanges must give one output and the same gradients.
            first = first or results
            check(results, first, TWO_RUNS_TOLERANCE)
        times = np.array([milliseconds(run, *inputs, x, *row) for x in range(RANKS)])
        report(
            f"layer, {layout}, {exchange}, {len(lengths)} documents",
            f"{times.mean():8.1f} ms; busiest {times.max() / times.mean():.3f} x; {times.round()}",
        )
        if (exchange, lengths) == ("ring", [TOKENS]):
            report_kernels(run, *inputs, RANK, *row)


def main():
    with Compiler() as compiler:
        attentions = {exchange: compile_attention(compiler, exchange) for exchange in EXCHANGES}
        dense = {exchange: compile_dense(compiler, exchange) for exchange in EXCHANGES}
        layers = {key: compile_layer(compiler, *key) for key in {x[:2] for x in LAYER_CASES}}
    announce("one rank of eight, both passes")
    time_attention(attentions)
    time_dense(dense)
    time_layers(layers)


if __name__ == "__main__":
    main()
