"""Fields for `tiny_config`, of the families that several tests use. The sizes are awkward."""

SLIDING, FULL = "sliding_attention", "full_attention"

GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": 20,
    "head_dim": 24,
    "global_head_dim": 48,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
SMALL_GEMMA4 = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "intermediate_size": 56,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": 320,
}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 56,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_group": 3,
    "topk_group": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 32.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
    },
}
