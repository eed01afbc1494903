"""Runs every kernel at published widths on a few tokens, as a target for `compute-sanitizer`.

Arguments name the programs to run; by default all do. `--portable` forces that family.
"""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxdsa
from jaxdsa._src.contracts.experts import Swiglu
from jaxdsa._src.layers.kinds import new_layer
from jaxdsa._src.ops.causal_attention.core import dense_options
from jaxdsa._src.ops.experts.core import Experts, Routed, experts_backend
from jaxdsa._src.ops.experts.passes import Options, Parameters
from jaxdsa._src.ops.indexer_topk.core import topk_options
from jaxdsa._src.ops.probes import cases
from jaxdsa._src.ops.probes.experts import fp8_experts, narrow_experts
from jaxdsa.nnx import (
    DeepSeekSparseAttentionConfig,
    GatedDeltaNetConfig,
    GroupedQueryAttentionConfig,
)

IMPLEMENTATION = "portable" if "--portable" in sys.argv else "mosaic_gpu"
TOKENS = 150
IDS = np.repeat(np.int32([[1, 0, 2]]), [77, 3, 70], axis=1)
random = np.random.default_rng(0)


def normal(*shape, dtype=jnp.bfloat16):
    return random.standard_normal((1, TOKENS, *shape)).astype(dtype)


def both_passes(function, *arrays):
    out, pull_back = jax.vjp(function, *arrays)
    return out, pull_back(out)


def listed():
    return np.where(IDS[..., None], random.integers(-1, TOKENS, (1, TOKENS, 270), np.int32), -1)


def attention(heads, dim, **options):
    options |= {"indices": listed(), "scale": 0.04, "value_dim": 512}
    function = functools.partial(jaxdsa.sparse_mla, implementation=IMPLEMENTATION, **options)
    return functools.partial(both_passes, function), (normal(heads, dim), normal(dim))


def dense_attention(heads, key_heads, dim, value_dim, **options):
    options |= {"segment_ids": IDS, "implementation": IMPLEMENTATION}
    function = functools.partial(jaxdsa.causal_attention, **options)
    arrays = normal(heads, dim), normal(key_heads, dim), normal(key_heads, value_dim)
    return functools.partial(both_passes, function), arrays


def dense_step():
    """Without a layer, whose products in cuBLAS crash the race check."""
    backend = dense_options(jnp.bfloat16, 128, 128, 0.1, IMPLEMENTATION, False).backend
    ranges, sinks = (np.int32([[3]]), np.int32([[TOKENS]])), np.zeros((1, 6), np.float32)
    arrays = normal(6, 128)[:, :1], normal(2, 128), normal(2, 128), ranges, sinks
    return functools.partial(backend.forward, scale=0.1), arrays


def grouped_attention(heads, dim, block_size, **options):
    blocks = TOKENS // block_size
    indices = random.integers(-1, blocks, (1, TOKENS, 2, min(blocks, 70)), np.int32)
    options |= {"block_size": block_size, "segment_ids": IDS, "implementation": IMPLEMENTATION}
    function = functools.partial(jaxdsa.sparse_attention, indices=indices, tail=True, **options)
    arrays = normal(heads, dim), normal(2, dim), normal(2, dim)
    return functools.partial(both_passes, function), arrays


def dense_loss():
    teacher = {"query": normal(4, 192), "kv": normal(2, 192), "scale": 0.07, "dense": True}
    options = {"implementation": IMPLEMENTATION, "segment_ids": IDS}
    loss = functools.partial(jaxdsa.indexer_loss, **teacher, **options)
    return functools.partial(both_passes, loss), (normal(4, 128), normal(128), normal(4) / 64)


def experts():
    routes = random.integers(-1, 4, (TOKENS, 2), np.int32)

    def run(x, weights, *kernels):
        options = Options(Swiglu(), experts_backend(x.dtype, IMPLEMENTATION))
        best = options.backend.top_k(jax.lax.stop_gradient(x[:, :4]).astype("float32"), k=2)
        chosen = jnp.where(routes < 0, -1, best)
        return Experts(0, 5, Parameters(*kernels), options).apply(Routed(x, chosen, weights))

    kernels = (normal(*shape)[0, :5] / 16 for shape in ((256, 128), (256, 128), (128, 256)))
    return functools.partial(both_passes, run), (normal(256)[0], normal(2)[0], *kernels)


def indexer(fp8=False, repeatable=False):
    teacher = normal(8, 576), normal(576)
    options = {"implementation": IMPLEMENTATION, "segment_ids": IDS}

    def loss(*inputs):
        indices = jaxdsa.indexer_topk(*inputs, topk=70, fp8=fp8, **options)
        return jaxdsa.indexer_loss(
            *inputs, *teacher, indices, scale=0.04, repeatable=repeatable, **options
        )

    return functools.partial(both_passes, loss), (normal(64, 128), normal(128), normal(64) / 64)


def block_maxima():
    """MiniMax's selection. Token t sees the first t blocks."""
    rows = np.arange(TOKENS, dtype=np.int32)[None]

    def run(query, key, weights):
        backend = topk_options(query.dtype, 128, 15, False, IMPLEMENTATION).backend
        return backend.select(query, key, weights, None, (0 * rows, rows), rows, None, topk=15)

    return run, (normal(1, 128), normal(128, 128), normal(1))


def indexer_step():
    """Over enough keys to select twice."""
    key = random.standard_normal((1, 20_000, 128)).astype(jnp.bfloat16)
    select = functools.partial(jaxdsa.indexer_topk, topk=70, implementation=IMPLEMENTATION)
    return select, (normal(64, 128)[:, :1], key, normal(64)[:, :1])


def delta_rule(heads, *channels):
    """On two ranks, as a `vmap` axis, so that the summaries run too."""
    options = {"cp": jaxdsa.ContextParallel("cp", layout="contiguous"), "normalize_qk": True}

    def forward(ids, query, key, value, log_decay, beta):
        gates = {"log_decay": log_decay, "beta": beta, "segment_ids": ids}
        return jaxdsa.gated_delta_rule(
            query, key, value, implementation=IMPLEMENTATION, **gates, **options
        )

    def rank(ids, *floats):
        return both_passes(functools.partial(forward, ids), *floats)

    gates = -abs(normal(heads, *channels, dtype=np.float32)) / 32, abs(normal(heads)) / 4
    arrays = IDS, *(normal(heads, 128) for _ in range(3)), *gates
    return jax.vmap(rank, axis_name="cp"), [x.reshape(2, 1, -1, *x.shape[2:]) for x in arrays]


def layer(config):
    """With the kernels around its attention."""
    module = new_layer(config, dtype=jnp.bfloat16, implementation=IMPLEMENTATION, rngs=nnx.Rngs(0))
    run = functools.partial(both_passes, lambda layer, x: layer(x, segment_ids=IDS)[0])
    return run, (module, normal(config.hidden_size))


def probed(case, *sizes):
    """All inputs are arguments. XLA would compute on constants while it compiles, and slowly."""
    probe = case(cases.Sample("bfloat16", TOKENS), *sizes)

    def run(learning, fixed):
        function = functools.partial(probe.function, **fixed, implementation=IMPLEMENTATION)
        return both_passes(lambda learning: function(**learning), learning)

    return run, (probe.learning, probe.fixed)


def streams():
    """The matrix is frozen, since racecheck crashes in the cuBLAS product for its gradient."""
    run, (learning, fixed) = probed(cases.streams, 4)
    fixed = fixed | {"matrix": learning.pop("matrix")}
    return run, (learning, fixed)


def sparse_layer():
    """Its own selection is expanded under a mask, and a shuffled one absorbed."""
    module, x = layer(dataclasses.replace(SPARSE, num_attention_heads=64, index_topk=130))[1]

    def run(layer, x, indices):
        def totals(x):
            results = (layer(x, indices=given) for given in (None, indices))
            return [y.sum() + aux.indexer_loss.sum() for y, aux in results]

        return both_passes(totals, x)

    return run, (module, x, listed())


def step(config):
    def run(layer, x, lengths):
        cache = dataclasses.replace(layer.init_cache(3, 20_000), lengths=lengths)
        return layer.extend(x, cache)[0]

    module, x = layer(config)[1]
    return run, (module, x[0, :3, None], np.int32([0, 77, 19_999]))


GROUPED, GDN = GroupedQueryAttentionConfig.qwen3_5_35b(), GatedDeltaNetConfig.qwen3_5_35b()
SPARSE = dataclasses.replace(DeepSeekSparseAttentionConfig.deepseek_v32(), hidden_size=64)
ROPE = jaxdsa.InverseRope(np.arange(TOKENS)[None], np.linspace(1, 0, 32, dtype=np.float32))
PROGRAMS = {
    "attention": lambda: attention(128, 576),
    "short_attention": lambda: attention(64, 512, inverse_rope=ROPE),
    "fused_attention": lambda: attention(64, 576),
    "attention_in_teams": lambda: attention(16, 576),
    "repeatable_fused_attention": lambda: attention(16, 576, repeatable=True),
    "repeatable_attention": lambda: attention(128, 512, inverse_rope=ROPE, repeatable=True),
    "dense_64": lambda: dense_attention(2, 2, 64, 64),
    "dense_128": lambda: dense_attention(4, 2, 128, 128),
    "repeatable_dense_128": lambda: dense_attention(4, 2, 128, 128, repeatable=True),
    "dense_192": lambda: dense_attention(2, 2, 192, 128),
    "dense_256": lambda: dense_attention(2, 2, 256, 256),
    "rows": lambda: grouped_attention(16, 128, 1),
    "small_blocks": lambda: grouped_attention(16, 256, 4),
    "large_blocks": lambda: grouped_attention(32, 128, 64),
    "repeatable_wide_groups": lambda: grouped_attention(64, 256, 4, repeatable=True),
    "dense_loss": dense_loss,
    "experts": experts,
    "experts_stored_in_fp8": lambda: probed(narrow_experts, "fp8"),
    "experts_stored_in_mxfp4": lambda: probed(narrow_experts, "mxfp4"),
    "experts_stored_in_nvfp4": lambda: probed(narrow_experts, "nvfp4"),
    "indexer": indexer,
    "fp8_indexer": lambda: indexer(fp8=True),
    "repeatable_indexer": lambda: indexer(repeatable=True),
    "repeatable_fp8_indexer": lambda: indexer(fp8=True, repeatable=True),
    "block_maxima": block_maxima,
    "indexer_step": indexer_step,
    "gdn": lambda: delta_rule(2),
    "kda": lambda: delta_rule(2, 128),
    # From 32 heads on, each backward scan has a launch of its own.
    "many_head_gdn": lambda: delta_rule(32),
    "many_head_kda": lambda: delta_rule(32, 128),
    "grouped_layer": lambda: layer(GROUPED),
    "gdn_layer": lambda: layer(GDN),
    "sparse_layer": sparse_layer,
    "norm": lambda: probed(cases.norm, 4096),
    "queries": lambda: probed(cases.queries, 512, 32),
    "streams": streams,
    "bare_dense_step": dense_step,
    "dense_step": lambda: step(GROUPED),
    "gdn_step": lambda: step(GDN),
    "sparse_step": lambda: step(SPARSE),
}
if IMPLEMENTATION != "portable":
    PROGRAMS["fp8_experts"] = lambda: probed(fp8_experts)

if __name__ == "__main__":
    for name in [word for word in sys.argv[1:] if word != "--portable"] or PROGRAMS:
        run, arrays = PROGRAMS[name]()
        if not all(
            np.isfinite(x).all() for x in jax.tree.leaves(jax.device_get(jax.jit(run)(*arrays)))
        ):
            raise SystemExit(f"{name} gave results that are not finite.")
        print(name, "ran")
