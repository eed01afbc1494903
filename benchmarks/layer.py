"""One V3.2 layer, forward and backward, beside the same layer with dense causal attention."""

import jax
import jax.numpy as jnp
from common import (
    Compiler,
    announce,
    check,
    milliseconds,
    normal,
    report,
    report_kernels,
    temporary_gigabytes,
)
from published_layer import COMPILER_OPTIONS, CONFIG, TWO_RUNS_TOLERANCE, both_passes, new_layer

from jaxdsa._src.sequence.rope import rope_angles, rope_frequencies, rotate

LENGTHS, SPLIT_AT = (8192, 16_384, 32_768, 65_536), 32_768


def dense_attention(layer, x):
    """Expanded heads through cuDNN, with the values padded to the keys' width."""
    by_head, plain = (*x.shape[:2], CONFIG.num_attention_heads, -1), CONFIG.qk_nope_head_dim
    frequencies = rope_frequencies(CONFIG.qk_rope_head_dim, CONFIG.rope_theta, CONFIG.yarn)
    angles = rope_angles(jnp.arange(x.shape[1])[None], frequencies)
    query = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x))).reshape(by_head)
    query = jnp.concatenate([query[..., :plain], rotate(query[..., plain:], angles)], axis=-1)
    latent, rotary = jnp.split(layer.kv_a_proj_with_mqa(x), [CONFIG.kv_lora_rank], axis=-1)
    key, value = jnp.split(
        layer.kv_b_proj(layer.kv_a_layernorm(latent)).reshape(by_head), [plain], axis=-1
    )
    rotary = jnp.broadcast_to(rotate(rotary, angles)[:, :, None], query[..., plain:].shape)
    key = jnp.concatenate([key, rotary], axis=-1)
    value = jnp.pad(value, [(0, 0)] * 3 + [(0, key.shape[-1] - CONFIG.v_head_dim)])
    out = jax.nn.dot_product_attention(
        query, key, value, scale=CONFIG.softmax_scale, is_causal=True, implementation="cudnn"
    )
    return layer.o_proj(jax.lax.collapse(out[..., : CONFIG.v_head_dim], 2))


def dense_passes(layer, x, d_y):
    y, pull_back = jax.vjp(dense_attention, layer, x)
    return y, pull_back(d_y)


def of_first_tokens(run, layer, x, d_y):
    """Their output and gradients. They select all that they see, so both layers must agree."""
    first = CONFIG.index_topk
    y, (d_layer, d_x) = run(layer, x, d_y.at[:, first:].set(0))
    d_layer.indexer = None
    return y[:, :first], d_x[:, :first], jax.tree.leaves(d_layer)


def main():
    layer = jax.jit(new_layer)()

    def compiled(function, tokens):
        x = jax.ShapeDtypeStruct((1, tokens, CONFIG.hidden_size), jnp.bfloat16)
        return compiler.start(function, layer, x, x, options=COMPILER_OPTIONS)

    with Compiler() as compiler:
        programs = {
            tokens: [compiled(f, tokens) for f in (both_passes, dense_passes)] for tokens in LENGTHS
        }
    announce("a DeepSeek-V3.2 layer, both passes")
    for tokens, pair in programs.items():
        arguments = layer, *(normal(seed, (1, tokens, CONFIG.hidden_size)) for seed in range(2))
        sparse, dense = (program.result() for program in pair)
        errors = check(
            *(of_first_tokens(run, *arguments) for run in (sparse, dense)), TWO_RUNS_TOLERANCE
        )
        report(f"{tokens} tokens, largest difference", f"{max(errors):8.2%}")
        for name, run in ("sparse", sparse), ("dense", dense):
            time = milliseconds(run, *arguments)
            report(f"{tokens} tokens, {name}", f"{time:8.1f} ms, {temporary_gigabytes(run):.1f} GB")
        if tokens == SPLIT_AT:
            report_kernels(sparse, *arguments)


if __name__ == "__main__":
    main()
