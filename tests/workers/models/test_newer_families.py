"""The newer native families, from SmolLM3 and Gemma 2 to LFM3, against transformers."""

import pytest

from support.checkpoints import save_model, tiny_config
from support.configs import DEEPSEEK, FULL
from support.families import BACKENDS, assert_matches_transformers
from support.shrunk import random_checkpoint_model

MIXED = {"layer_types": ["linear_attention", FULL]}
CONVOLVED = {"layer_types": ["conv", FULL], "head_dim": 24, "norm_eps": 1e-3}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
FAMILIES = {
    "smollm3": {"no_rope_layer_interval": 2},
    "gemma2": {"sliding_window": 20, "query_pre_attn_scalar": 7}
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "deepseek_v2": DEEPSEEK
    | {"model_type": "deepseek_v2", "num_attention_heads": 4, "num_key_value_heads": 4}
    | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0, "topk_group": 1},
    "deepseek_v2 lite": DEEPSEEK | {"model_type": "deepseek_v2", "q_lora_rank": None},
    "qwen3_next": MIXED
    | EXPERTS
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "mlp_only_layers": [1]}
    | {"linear_key_head_dim": 20, "linear_value_head_dim": 11, "norm_topk_prob": False}
    | {"shared_expert_intermediate_size": 20},
    "lfm2": CONVOLVED | {"block_multiple_of": 8, "conv_bias": True, "conv_L_cache": 4},
    "lfm2_moe": CONVOLVED | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": {"layer_types": ["sliding_attention", "conv", FULL], "num_hidden_layers": 3}
    | {"sliding_window": 20, "head_dim": 32},
    "lara_mini": EXPERTS
    | {"layer_types": ["sliding_attention", "linear_attention", FULL], "num_hidden_layers": 3}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "sliding_window": 20}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
    | {"shared_expert_intermediate_size": 20},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 6, "mamba_n_groups": 2}
    | {"mamba_d_state": 13, "mamba_chunk_size": 16},
}
# These have rules of their own in the kernels.
ON_EVERY_BACK_END = ("deepseek_v2", "lfm2")


def tiny(family):
    model = random_checkpoint_model(tiny_config(**{"model_type": family} | FAMILIES[family]))
    for name, buffer in model.named_buffers():
        if name.endswith("expert_bias"):
            buffer[::2] = 0.1
    return model


@pytest.mark.parametrize(
    "family, backend",
    [(f, b) for f in FAMILIES for b in (BACKENDS if f in ON_EVERY_BACK_END else BACKENDS[:1])],
)
def test_logits_match_transformers(family, backend, tmp_path):
    model = tiny(family)
    assert_matches_transformers(save_model(tmp_path, model), backend, model, model_impl="native")
