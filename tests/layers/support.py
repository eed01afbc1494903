"""A small layer, and everything that can be differentiated in it."""

import dataclasses
import functools

import jax
import numpy as np
from flax import nnx

import jaxdsa
from jaxdsa._src.layers.indexer.config import MaxIndexerConfig
from jaxdsa._src.layers.kinds import new_layer
from jaxdsa.nnx import (
    CompressedSparseAttention,
    CompressedSparseAttentionConfig,
    DeepSeekSparseAttention,
    DeepSeekSparseAttentionConfig,
    GatedDeltaNetConfig,
    GroupedQueryAttentionConfig,
    IndexerConfig,
    KimiDeltaAttentionConfig,
    MultiHeadLatentAttentionConfig,
    Yarn,
)
from tests.support import assert_close, normal, on_ranks

CONFIG = DeepSeekSparseAttentionConfig(
    hidden_size=20,
    num_attention_heads=4,
    q_lora_rank=12,
    kv_lora_rank=14,
    qk_nope_head_dim=6,
    qk_rope_head_dim=4,
    v_head_dim=5,
    index_n_heads=3,
    index_head_dim=10,
    index_topk=6,
    yarn=Yarn(factor=4, original_length=16, mscale_all_dim=1),
)


def small_layer(seed=0, *, changes=None, **options):
    config = dataclasses.replace(CONFIG, **changes or {})
    return DeepSeekSparseAttention(config, rngs=nnx.Rngs(seed), **options)


V4_TYPES = {
    "window": "sliding_attention",
    "sparse": "compressed_sparse_attention",
    "heavy": "heavily_compressed_attention",
}
V4_CONFIG = CompressedSparseAttentionConfig(
    layer_type=V4_TYPES["sparse"],
    hidden_size=20,
    num_attention_heads=6,
    q_lora_rank=12,
    head_dim=14,
    qk_rope_head_dim=4,
    o_groups=2,
    o_lora_rank=5,
    sliding_window=8,
    index_n_heads=3,
    index_head_dim=10,
    index_topk=3,
    yarn=Yarn(factor=4, original_length=16),
)


def small_v4(kind, *, changes=None, **options):
    config = dataclasses.replace(V4_CONFIG, layer_type=V4_TYPES[kind], **changes or {})
    layer = CompressedSparseAttention(config, rngs=nnx.Rngs(0), **options)
    # Sinks and biases start at zero, which would hide a misplaced one.
    return jax.tree.map(lambda x: x + 0.2 * normal(0, *x.shape, dtype=x.dtype), layer)


DELTA_CONFIGS = {
    "gdn": GatedDeltaNetConfig(
        hidden_size=20,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=10,
        linear_value_head_dim=6,
    ),
    "kda": KimiDeltaAttentionConfig(hidden_size=20, num_heads=2, head_dim=10, gate_lower_bound=-5),
}


def small_delta(kind, *, changes=None, **options):
    config = dataclasses.replace(DELTA_CONFIGS[kind], **changes or {})
    layer = new_layer(config, rngs=nnx.Rngs(0), **options)
    layer.A_log[...] /= 10  # Strong decay would hide a state that is lost between ranks.
    return layer


DENSE_CONFIGS = {
    "grouped": GroupedQueryAttentionConfig(
        hidden_size=20,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=12,
        partial_rotary_factor=0.5,
        qk_norm="zero_centered",
        attn_output_gate=True,
    ),
    "latent": MultiHeadLatentAttentionConfig(
        **{
            x.name: getattr(CONFIG, x.name)
            for x in dataclasses.fields(MultiHeadLatentAttentionConfig)
            if x.name != "indexer"
        }
    ),
}


def small_dense(kind, *, changes=None, **options):
    config = dataclasses.replace(DENSE_CONFIGS[kind], **changes or {})
    return new_layer(config, rngs=nnx.Rngs(0), **options)


_BLOCKS = {"topk": 9, "block_size": 3, "head_dim": 10}
INDEXERS = {
    "rows": IndexerConfig(topk=5, block_size=1, head_dim=10),
    **dict.fromkeys(["blocks", "latent"], IndexerConfig(**_BLOCKS)),
    "max": MaxIndexerConfig(**_BLOCKS, num_heads=2, local_blocks=1, rotary=None, norm_eps=1e-6),
}


def small_indexed(kind, *, changes=None, **options):
    changes = {"indexer": INDEXERS[kind]} | (changes or {})
    return small_dense("latent" if kind == "latent" else "grouped", changes=changes, **options)


def projections_of(layer):
    found = nnx.iter_graph(layer)
    return {".".join(path): x for path, x in found if isinstance(x, nnx.Linear)}


def adapted(new, first=0):
    """A layer with LoRA on every projection, one with the merged kernels, and the factors."""
    layer, merged, factors = new(), new(), {}
    for number, (name, base) in enumerate(projections_of(layer).items(), start=first):
        inputs, outputs = base.kernel.shape
        a, b = factors[name] = normal(number, inputs, 3) / 4, normal(number, 3, outputs) / 4
        given = {"a_initializer": lambda *_, a=a: a, "b_initializer": lambda *_, b=b: b}
        given["rngs"] = nnx.Rngs(0)
        if number % 2:
            adapter = nnx.LoRA(inputs, 3, outputs, base_module=base, **given)
        else:
            given |= {"kernel_init": lambda *_, base=base: base.kernel[...], "dtype": base.dtype}
            adapter = nnx.LoRALinear(inputs, outputs, lora_rank=3, use_bias=False, **given)
        *owners, last = name.split(".")
        setattr(functools.reduce(getattr, owners, layer), last, adapter)
        projections_of(merged)[name].kernel[...] += a @ b
    return layer, merged, factors


def by_name(layer):
    return {
        ".".join(map(str, path)): value[...] for path, value in nnx.to_flat_state(nnx.state(layer))
    }


def results_and_gradients(layer, x, cotangent, segment_ids=None, **arguments):
    """Output, aux, and the gradients of input and parameters for both objectives at once."""

    def objective(layer, x):
        y, aux = layer(x, segment_ids=segment_ids, **arguments)
        loss = 0 if aux.indexer_loss is None else aux.indexer_loss.sum()
        return (y * cotangent).sum() + loss, (y, aux)

    (d_layer, d_x), (y, aux) = jax.grad(objective, (0, 1), has_aux=True)(layer, x)
    return y, aux, d_x, by_name(d_layer)


def packed(lengths, tokens, ranks, layout):
    documents = map(np.ones, lengths)
    _, ids, offsets = jaxdsa.pack_documents(documents, tokens, num_shards=ranks, layout=layout)
    return (normal(0, *ids.shape, 20), normal(1, *ids.shape, 20), ids), offsets


def check_on_ranks(path, new, cp, ranks, lengths, tokens):
    arrays, offsets = packed(lengths, tokens, ranks, cp.layout)
    new = functools.partial(new, dtype=path.dtype, implementation=path.implementation)
    want = jax.jit(results_and_gradients)(new(), *arrays)
    layer = new(cp=cp)

    def run(*arrays, cp, document_offsets):
        return results_and_gradients(layer, *arrays, document_offsets=document_offsets)

    got = on_ranks(run, cp, ranks, offsets, *arrays, ends_with_gradients=True)
    np.testing.assert_array_equal(got[1].indices, want[1].indices)
    assert_close(got, want, path.tolerance)
