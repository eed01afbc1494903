"""Whole models of every family, small enough to build with transformers in a moment."""

import torch
import transformers

_COMMON = {"vocab_size": 32, "hidden_size": 24, "num_hidden_layers": 4, "pad_token_id": 0}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 8}
_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
_INDEXER = {"q_lora_rank": 12, "index_n_heads": 8, "index_head_dim": 8, "index_topk": 4}
_LATENT = {"kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5}
_DSA = _EXPERTS | _INDEXER | _LATENT | {"n_group": 1, "topk_group": 1}
_V4 = _EXPERTS | _INDEXER | {"head_dim": 16, "qk_rope_head_dim": 4, "o_groups": 2}
_V4 |= {"o_lora_rank": 6, "sliding_window": 5, "compress_ratios": [0, 0, 4, 128]}
_V4 |= {"num_key_value_heads": 1, "compress_rate_hca": 8}
_GDN = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 16}
_GDN |= {"num_attention_heads": 4}
_GDN |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4}
_QWEN_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 8}
_KDA = {"linear_head_dim": 8, "linear_num_heads": 3}
_GLM_5_3 = {"qk_rope_head_dim": 0, "index_kpool": 2}
_GROUPED = {"num_attention_heads": 6, "head_dim": 16}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}
_STRETCH = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_YARN = _STRETCH | {"rope_type": "yarn"}
_LLAMA_3 = _STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_V3 = _EXPERTS | _LATENT | {"q_lora_rank": 12, "n_group": 1, "topk_group": 1}
_V3 |= {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
_VISION |= {"out_hidden_size": 24, "patch_size": 2}

# The class, its settings, and whether they are nested beside those of a vision tower.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _GROUPED, False),
    "llama_3": ("LlamaForCausalLM", _GROUPED | {"rope_parameters": _LLAMA_3}, False),
    "qwen3": ("Qwen3ForCausalLM", _GROUPED | _WINDOWS | {"rope_parameters": _YARN}, False),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _GROUPED | _WINDOWS | _QWEN_EXPERTS, False),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _V3, False),
    "deepseek_v32": ("DeepseekV32ForCausalLM", _DSA, False),
    "glm_5": ("GlmMoeDsaForCausalLM", _DSA, False),
    "deepseek_v4": ("DeepseekV4ForCausalLM", _V4, False),
    "qwen3_next": ("Qwen3NextForCausalLM", _GDN | _QWEN_EXPERTS, False),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _GDN, False),
    "qwen3_5": ("Qwen3_5MoeForConditionalGeneration", _GDN | _QWEN_EXPERTS, True),
    "kimi_linear": ("KimiLinearForCausalLM", _KDA | _LATENT | _QWEN_EXPERTS, False),
    "glm_5_3": ("Glm5NextForConditionalGeneration", _KDA | _DSA | _GLM_5_3, True),
}


def new_model(family, **changes):
    name, settings, nested = FAMILIES[family]
    kind, settings = getattr(transformers, name), _COMMON | settings | changes
    settings = {"text_config": settings, "vision_config": _VISION} if nested else settings
    return randomised(kind(kind.config_class(**settings, attn_implementation="eager")))


def randomised(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():  # Many start at 0 or 1, which would hide a mix-up.
            parameter.copy_(0.3 * torch.randn_like(parameter))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.copy_(0.3 * torch.randn_like(buffer))
            elif name.endswith("tid2eid"):
                count = model.config.n_routed_experts
                buffer.copy_(torch.rand(len(buffer), count).argsort()[:, : buffer.shape[1]])
    return model.eval()


def input_and_output(model, layer):
    """What a layer's attention is given in a run of the whole model, and what it returns."""
    block = model.get_decoder().layers[layer]
    attention, seen = getattr(block, "linear_attn", None) or block.self_attn, []

    def record(_, arguments, keywords, result):
        seen.append(arguments[0] if arguments else keywords["hidden_states"])
        seen.append(result[0] if isinstance(result, tuple) else result)

    with attention.register_forward_hook(record, with_kwargs=True), torch.no_grad():
        model(input_ids=torch.arange(1, 28)[None], use_cache=False)
    return [x.numpy() for x in seen]
