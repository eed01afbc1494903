"""The `config.json` of a tiny model of each family."""

import json

import jax
import numpy as np
from flax import nnx

import jaxdsa
from jaxdsa._src.layers.common.narrow_kernel import NarrowKernel
from jaxdsa._src.layers.common.projection import Projection
from jaxdsa._src.ops.probes.experts import random_narrow
from jaxdsa.nnx import new_model
from tests.support import exhaustive

_COMMON = {"vocab_size": 37, "hidden_size": 24, "num_hidden_layers": 2, "rms_norm_eps": 1e-5}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 10}
_COMMON |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "rope_theta": 500.0}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
_GDN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
_GDN |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "head_dim": 16}
_GDN |= {"layer_types": ["linear_attention", "full_attention"]}
_QWEN_HYBRID = _GDN | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 14}
_LATENT = {"kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5}
_LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 12, "first_k_dense_replace": 1}
_ROUTED = {"moe_intermediate_size": 6, "routed_scaling_factor": 2.5, "topk_group": 1}
_V3 = _ROUTED | {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_shared_experts": 2}
_V3 |= {"n_group": 2, "norm_topk_prob": True}
_INDEXER = {"index_n_heads": 16, "index_head_dim": 8, "index_topk": 4}
_KIMI = _LATENT | _ROUTED | {"q_lora_rank": None, "num_experts": 4, "num_experts_per_token": 2}
_KIMI |= {"num_shared_experts": 1, "num_expert_group": 1, "moe_renormalize": True}
_KDA = {"head_dim": 8, "num_heads": 2, "short_conv_kernel_size": 4}
_KIMI |= {"linear_attn_config": _KDA | {"kda_layers": [1], "full_attn_layers": [2]}}
_V4 = _V3 | _INDEXER | {"head_dim": 16, "qk_rope_head_dim": 4, "o_groups": 2, "o_lora_rank": 6}
_V4 |= {"sliding_window": 5, "compress_ratios": [0, 4], "num_key_value_heads": 1, "q_lora_rank": 12}
_V4 |= {"hc_mult": 3, "hc_sinkhorn_iters": 5, "hc_eps": 1e-6, "swiglu_limit": 0.7}
_V4 |= {"num_hash_layers": 1, "n_shared_experts": 1, "scoring_func": "sqrtsoftplus"}
_V4 |= {"compress_rope_theta": 900.0, "intermediate_size": 6}
_SHARING = {"num_hidden_layers": 4, "first_k_dense_replace": 0, "n_group": 1}
_SHARING |= {"indexer_types": ["full", "shared"] * 2}
_GLM_NEXT = _LATENT | _V3 | _INDEXER | {"qk_rope_head_dim": 0, "index_topk": 6, "index_kpool": 3}
_GLM_NEXT |= {"linear_attn_config": _KDA, "layer_types": ["linear_attention", "full_attention"]}
_GLM_NEXT |= {"hc_mult": 2, "hc_sinkhorn_iters": 3, "hc_eps": 1e-6, "swiglu_limit": 0.7}
_GLM_NEXT |= {"mlp_layer_types": ["dense", "sparse"]}
_HUNYUAN = _LATENT | _V3 | _INDEXER | {"indexer_types": ["full", "shared"], "swiglu_limit": 0.7}
_HUNYUAN |= {"hc_mult": 2, "hc_magnitude": 1.5, "hc_eps": 1e-3}
_QWEN4 = _GDN | {"hc_count": 2, "hc_lowrank": 5, "output_gate_type": "sigmoid"}
_QWEN4 |= {"indexer_n_heads": 16, "indexer_head_dim": 10, "partial_rotary_factor": 0.5}
_QWEN4 |= {"indexer_budget": 8, "indexer_compress_ratio": 4}
_NGRAMS = {"ple_layer_ids": [2], "layer_types": ["full_attention", "linear_attention"]}
_NGRAMS |= {"heads_per_ngram": 2, "ple_embed_dim": 16, "ngram_vocab_size_base": 10}
_NGRAMS |= {"make_ngram_vocab_size_divisible_by": 8, "split_ngram_parts": 5, "eos_token_id": 16}
_LARA = _QWEN_HYBRID | {"num_hidden_layers": 3, "sliding_window": 5}
_LARA |= {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]}
_MINIMAX = {"head_dim": 8, "partial_rotary_factor": 0.5, "mlp_layer_types": ["dense", "sparse"]}
_MINIMAX |= {"num_local_experts": 4, "num_experts_per_tok": 2, "routed_scaling_factor": 2.0}
_MINIMAX |= {"dense_intermediate_size": 14, "shared_intermediate_size": 6, "swiglu_limit": 0.7}
_MINIMAX |= {"swiglu_alpha": 1.702, "layer_types": ["full_attention", "indexed_attention"]}
_MINIMAX |= {"index_n_heads": 2, "index_head_dim": 6, "index_block_size": 3}
_MINIMAX |= {"index_topk_blocks": 4, "index_local_blocks": 2}
_QWEN2 = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_GLM4 = _V3 | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True}
_GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 5, "sliding_window": 5, "attention_bias": True}
_GEMMA |= {"sliding_window_pattern": 2, "rope_local_base_freq": 30.0}
_GPT_OSS = {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}
_GPT_OSS |= {"swiglu_limit": 0.7, "swiglu_alpha": 1.3, "max_position_embeddings": 512}
_UNTRUNCATED = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_GPT_OSS |= {"rope_scaling": _UNTRUNCATED | {"beta_fast": 4.0, "truncate": False}}
_AXK2 = _LATENT | _V3 | _INDEXER | {"gated_norm_rank": 3, "n_group": 4, "topk_group": 3}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
_MISTRAL4 = _LATENT | _V3 | _INDEXER | {"num_hidden_layers": 4, "final_logit_softcapping": 1.5}
_MISTRAL4 |= {"rope_parameters": _YARN | {"rope_theta": 500.0, "attention_factor": 1.0}}
_MISTRAL4 |= {"no_rope_layers": [1, 0, 1, 0], "kv_source_layers": [0, 1, 2, 1]}
_MISTRAL4 |= {"indexer_types": ["full", "full", "shared", "full"]}
_LING = _LATENT | _ROUTED | {"q_lora_rank": None, "head_dim": 8, "kda_lower_bound": -3.0}
_LING |= {"num_experts": 8, "num_experts_per_tok": 3, "num_shared_experts": 2, "n_group": 2}
_LING |= {"layer_group_size": 2, "expert_swiglu_limit_list": [0, 0.3]}
_LING |= {"share_expert_swiglu_limit_list": [0.1, 0.5]}

FAMILIES = {
    "llama": {"tie_word_embeddings": True, "num_hidden_layers": 3},
    "gemma3_text": _GEMMA,
    "mistral": {"head_dim": 8, "sliding_window": 5},
    "qwen2": _QWEN2,
    "gpt_oss": _GPT_OSS,
    "qwen3": {"head_dim": 8},
    "qwen3_moe": _QWEN_EXPERTS | {"head_dim": 8, "mlp_only_layers": [0]},
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5_text": _GDN,
    "qwen3_5_moe_text": _QWEN_HYBRID,
    "kimi_linear": _KIMI,
    "deepseek_v3": _LATENT | _V3,
    "deepseek_v32": _LATENT | _V3 | _INDEXER,
    "glm4_moe": _GLM4,
    "glm_moe_dsa": _LATENT | _V3 | _INDEXER | _SHARING,
    "deepseek_v4": _V4,
    "axk2": _AXK2,
    "bailing_hybrid": _LING,
    "mistral_large4_text": _MISTRAL4,
    "glm5_next_text": _GLM_NEXT,
    "hy_v4": _HUNYUAN,
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4 | _QWEN_HYBRID | _NGRAMS,
    "lara_mini": _LARA,
    "minimax_m3_vl_text": _MINIMAX,
}
# These have every kind of attention among them. CI has time to repeat a test for no more.
UNLIKE = "llama", "gpt_oss", "qwen3_next", "kimi_linear", "glm_moe_dsa", "deepseek_v4"
UNLIKE += "minimax_m3_vl_text", "qwen4_moe_text"
EACH_FAMILY = [x if x in UNLIKE else exhaustive(x) for x in FAMILIES]
WHOLE_TILES = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 192}
DOCUMENTS = [np.random.default_rng(n).integers(0, 37, n) for n in (17, 4, 23)]
TOKENS, IDS, _ = jaxdsa.pack_documents(DOCUMENTS, 24)


def fields_of(family, **changes):
    return {"model_type": family} | _COMMON | FAMILIES[family] | changes


def write_config(folder, family, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields_of(family, **changes)))
    return folder


def tiny_model(folder, family, changes=None, **options):
    """Its weights are drawn on the host: many start at 0 or 1, which would hide a mix-up."""
    source = write_config(folder / family, family, **changes or {})
    shapes = nnx.eval_shape(lambda: new_model(source, rngs=nnx.Rngs(0), **options))
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: (0.3 * random.standard_normal(x.shape)).astype(x.dtype), shapes)


def make_experts_narrow(model, format):
    for seed, (_, module) in enumerate(list(nnx.iter_graph(model))):
        if isinstance(module, Projection) and module.use == "experts":
            narrow = random_narrow(seed, module.kernel.shape, format)
            module.kernel = NarrowKernel(narrow, module.kernel.dtype)


def results_and_gradients(model, tokens, ids, with_indexers=True, **arguments):
    def objective(model):
        log_probs, aux = model.log_probs(tokens, segment_ids=ids, **arguments)
        losses = jax.tree.leaves([aux.indexer_loss, aux.balance_loss] if with_indexers else [])
        return sum(x.sum() for x in losses) - log_probs.sum(), (log_probs, aux)

    gradients, results = jax.grad(objective, has_aux=True)(model)
    return *results, gradients
