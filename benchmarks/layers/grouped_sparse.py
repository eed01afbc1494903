"""From which length a grouped layer that selects 2,048 rows beats the dense one, in both passes.

python -m benchmarks.layers.grouped_sparse [NAME...]

The sparse layer runs its indexer, and in the stage "sparse" that indexer's loss too.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.common.measuring import (
    Compiler,
    announce,
    check,
    milliseconds,
    normal,
    report,
    report_kernels,
)
from benchmarks.common.published_layer import COMPILER_OPTIONS, TWO_RUNS_TOLERANCE, both_passes
from jaxdsa._src.layers.indexer.config import MaxIndexerConfig, MeanIndexerConfig
from jaxdsa.nnx import GroupedQueryAttention, GroupedQueryAttentionConfig, IndexerConfig

_SELECTION = {"topk": 2048, "rotary": None, "norm_eps": 1e-6}
# The hidden size, heads, key heads, their width, the indexer, and two lengths around the crossing.
CASES = {
    "minimax": (
        *(6144, 64, 4, 128),
        MaxIndexerConfig(block_size=128, num_heads=4, head_dim=128, local_blocks=1, **_SELECTION),
        (16_384, 32_768),
    ),
    "qwen4": (
        *(2048, 16, 2, 256),
        MeanIndexerConfig(block_size=4, num_heads=16, head_dim=256, **_SELECTION),
        (65_536, 131_072),
    ),
    "rows": (2048, 32, 4, 128, IndexerConfig(topk=2048, block_size=1), (65_536, 131_072)),
    "default": (2048, 32, 4, 128, IndexerConfig(topk=2048), (16_384, 49_152)),
}
STAGES = "dense", "frozen", "sparse"


def new_layer(name, stage):
    *sizes, indexer, _ = CASES[name]
    names = "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    config = GroupedQueryAttentionConfig(**dict(zip(names, sizes, strict=True)), indexer=indexer)
    types = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    return GroupedQueryAttention(config, stage=stage, rngs=nnx.Rngs(0), **types)


def compile_passes(compiler, name, stage, tokens):
    x = jax.ShapeDtypeStruct((1, tokens, CASES[name][0]), jnp.bfloat16)
    layer = jax.eval_shape(lambda: new_layer(name, stage))
    return compiler.start(both_passes, layer, x, x, options=COMPILER_OPTIONS)


def time_case(name, programs):
    lengths, layer, times = CASES[name][-1], jax.jit(lambda: new_layer(name, "dense"))(), {}
    for tokens in lengths:
        arrays, firsts = [normal(seed, (1, tokens, CASES[name][0])) for seed in range(2)], []
        for stage in STAGES:
            layer.stage, run = stage, programs[name, stage, tokens].result()
            firsts.append(run(layer, *arrays)[0][0][0, :2048])  # They select all that they see.
            check(firsts[-1], firsts[0], TWO_RUNS_TOLERANCE)
            times[stage, tokens] = milliseconds(run, layer, *arrays, samples=1)
        report(f"{name}, {tokens}", ", ".join(f"{x} {times[x, tokens]:.1f} ms" for x in STAGES))
    report_kernels(run, layer, *arrays)
    for stage in STAGES[1:]:  # The difference for each token is linear in the length.
        gaps = [(times[stage, n] - times["dense", n]) / n for n in lengths]
        crossing = np.polyfit(gaps, lengths, 1)[1]
        found = f"wins from {crossing:,.0f} tokens" if crossing > 0 else "no crossing"
        report(f"{name}, {stage}", found)


def main(names):
    with Compiler() as compiler:
        keys = ((name, stage, n) for name in names for stage in STAGES for n in CASES[name][-1])
        programs = {key: compile_passes(compiler, *key) for key in keys}
    announce("a grouped layer, both passes")
    for name in names:
        time_case(name, programs)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
