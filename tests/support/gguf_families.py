"""A tiny model of each family that GGUF files hold, wide enough for blocks of 256.

Some sizes and patterns are the only ones that llama.cpp can run.
"""

import torch
import transformers

from support.checkpoints import VOCABULARY, random_model, tiny_config
from support.configs import DEEPSEEK, FULL, GEMMA4, SLIDING, SMALL_GEMMA4

SIZES = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06}

_MIXED = {"layer_types": ["linear_attention", FULL]}
_THREE = {"num_local_experts": 3, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SIGMOID = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SIGMOID |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
_YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 32.0}
_YARN |= {"original_max_position_embeddings": 64}
_MROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [12, 10, 10]}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_LONGROPE |= {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [*range(2, 10)]}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6}
_GRANITE |= {"logits_scaling": 1.7, "tie_word_embeddings": True}
_GRANITE4 = _GRANITE | _MIXED | {"shared_intermediate_size": 64}
_GRANITE4 |= {"mamba_n_groups": 2, "mamba_n_heads": 8, "mamba_d_state": 16}
_DELTA = _MIXED | {"linear_num_key_heads": 2, "linear_num_value_heads": 8}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_NEMOTRON = {"n_groups": 2, "mamba_num_heads": 8, "ssm_state_size": 16, "mamba_head_dim": 32}
_NEMOTRON |= {"num_hidden_layers": 3, "layer_norm_epsilon": 1e-3}
_GEMMA4 = {"head_dim": 32, "global_head_dim": 64}
_LATENT = _SIGMOID | {"q_lora_rank": 64, "kv_lora_rank": 96, "qk_nope_head_dim": 32}
_LATENT |= {"scoring_func": "sigmoid"}
_LATENT |= {"v_head_dim": 64, "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}

FAMILIES = {
    "llama": {"attention_bias": True, "rope_parameters": _LLAMA3},
    "mistral": {"sliding_window": None},
    "mixtral": _THREE,
    "ministral3": {
        "rope_parameters": _YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
    },
    "qwen2": {"tie_word_embeddings": True},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen3": {"rope_parameters": _YARN},
    "qwen3_vl_text": {"rope_parameters": _MROPE},
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_vl_moe_text": _QWEN_EXPERTS | {"rope_parameters": _MROPE},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    "phi3": {"sliding_window": 28, "original_max_position_embeddings": 32}
    | {"rope_parameters": _LONGROPE},
    "glm4": {},
    "glm4_moe": _SIGMOID | {"n_shared_experts": 2, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": DEEPSEEK | _LATENT | {"model_type": "glm4_moe_lite", "rope_parameters": None},
    "deepseek_v3": DEEPSEEK | _LATENT,
    "minimax_m2": _THREE | {"rotary_dim": 32, "scoring_func": "sigmoid"},
    "gpt_oss": _THREE | {"sliding_window": 19, "rope_parameters": _YARN | {"truncate": False}},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 20, "query_pre_attn_scalar": 64}
    | {"intermediate_size": 32, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": GEMMA4
    | _GEMMA4
    | {"layer_types": [SLIDING, FULL], "num_hidden_layers": 2}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
    | {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_text small": SMALL_GEMMA4
    | _GEMMA4
    | {"intermediate_size": 32, "hidden_size_per_layer_input": 32}
    | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2},
    "gemma2": {"sliding_window": 20, "query_pre_attn_scalar": 64, "intermediate_size": 32}
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "smollm3": {"num_hidden_layers": 4, "intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", FULL], "block_multiple_of": 32},
    "lfm2_moe": _QWEN_EXPERTS | {"layer_types": ["conv", FULL], "num_dense_layers": 1},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _THREE,
    "granitemoehybrid": _GRANITE4 | _THREE,
    "granitemoehybrid dense": _GRANITE4
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 64},
    "granitemoehybrid attention": _GRANITE4
    | _THREE
    | {"layer_types": [FULL, FULL], "position_embedding_type": "rope"},
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M*-"},
    "nemotron_h experts": _NEMOTRON
    | _SIGMOID
    | {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 64}
    | {"moe_latent_size": 96},
}


def family_model(name, **changes):
    """With no tensor left constant, and with recurrent states that decay slowly."""
    model_type = name.split()[0]
    config = tiny_config(**{"model_type": model_type} | SIZES | FAMILIES[name] | changes)
    assert config.vocab_size == VOCABULARY
    if "_vl_" in name:
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 1}
        vision["deepstack_visual_indexes"] = []
        parts = {"text_config": config.to_dict(), "vision_config": vision}
        wrapper = transformers.AutoConfig.for_model(model_type.removesuffix("_text"), **parts)
        model = random_model(wrapper, auto=transformers.AutoModelForImageTextToText)
    else:
        model = random_model(config)
    noise = torch.Generator().manual_seed(1)
    for key, tensor in model.state_dict().items():
        if key.endswith(("A_log", "dt_bias")):
            tensor.normal_(-1.5, 1.0, generator=noise)
        elif key.endswith("layer_scalar"):
            tensor.uniform_(0.6, 1.0, generator=noise)
        elif "conv1d" in key or not tensor.any():
            tensor.normal_(std=0.2, generator=noise)
    return model.eval()
