"""Whole GDN and KDA layers, forward and backward, on one document."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.common.measuring import (
    announce,
    check,
    milliseconds,
    normal,
    report,
    report_kernels,
    temporary_gigabytes,
)
from benchmarks.common.published_layer import COMPILER_OPTIONS, TWO_RUNS_TOLERANCE, with_xla_twin
from jaxdsa._src.layers.kinds import new_layer
from jaxdsa.nnx import GatedDeltaNetConfig, KimiDeltaAttentionConfig

TOKENS, CHECKED_TOKENS = 32_768, 512
CONFIGS = {
    "GDN, Qwen3.5-35B": GatedDeltaNetConfig.qwen3_5_35b(),
    "KDA, Kimi Linear": KimiDeltaAttentionConfig.kimi_linear(),
}


@jax.jit(compiler_options=COMPILER_OPTIONS)
def both_passes(layer, x, d_y):
    y, pull_back = jax.vjp(lambda layer, x: layer(x)[0], layer, x)
    return y, *pull_back(d_y)


def main():
    announce("delta rule layers, both passes")
    types = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    for name, config in CONFIGS.items():
        layer = jax.jit(functools.partial(new_layer, config, **types))(rngs=nnx.Rngs(0))
        x, d_y = (normal(seed, (1, TOKENS, config.hidden_size)) for seed in range(2))
        run, first = both_passes.lower(layer, x, d_y).compile(), (0, slice(CHECKED_TOKENS))
        y, d_layer, d_x = run(layer, x, d_y.at[:, CHECKED_TOKENS:].set(0))
        want = both_passes(with_xla_twin(layer)[1], x[first][None], d_y[first][None])
        check((y[first], d_layer, d_x[first]), want, TWO_RUNS_TOLERANCE)
        elapsed = milliseconds(run, layer, x, d_y)
        report(name, f"{elapsed:8.1f} ms, {temporary_gigabytes(run):.1f} GB")
        report_kernels(run, layer, x, d_y)


if __name__ == "__main__":
    main()
