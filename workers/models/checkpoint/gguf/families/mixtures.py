"""The architectures with experts."""

from .keys import Config, Metadata, common, experts, rope, sigmoid_experts, windows


def qwen3_moe(keys: Metadata) -> Config:
    dense = keys.layers_with("ffn_down.weight")
    own = experts(keys, "num_experts") | windows(keys)
    return common(keys, "qwen3_moe", norm_topk_prob=True, mlp_only_layers=dense, **own)


def gpt_oss(keys: Metadata) -> Config:
    """Early files lack the key for `truncate`."""
    parameters = rope(keys)
    window = keys["attention.sliding_window"]
    if parameters["rope_type"] == "yarn":
        parameters.setdefault("truncate", False)
    own = experts(keys) | {"intermediate_size": keys["expert_feed_forward_length"]}
    return common(keys, "gpt_oss", rope_parameters=parameters, sliding_window=window, **own)


def glm4_moe(keys: Metadata) -> Config:
    return common(
        keys,
        "glm4_moe",
        first_k_dense_replace=keys.get("leading_dense_block_count", 0),
        use_qk_norm=bool(keys.layers_with("attn_q_norm.weight")),
        **sigmoid_experts(keys),
    )


def minimax_m2(keys: Metadata) -> Config:
    return common(keys, "minimax_m2", **experts(keys))


def deepseek2(keys: Metadata) -> Config:
    """DeepSeek-V3, Kimi and GLM-4.7-Flash. Early files give the heads' sizes without `_mla`."""
    turned = keys["rope.dimension_count"]
    parameters = rope(keys, turned)
    if tenth := keys.get("rope.scaling.yarn_log_multiplier"):  # the file keeps one of the two
        parameters |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))
    return common(
        keys,
        "deepseek_v3",
        rope_parameters=parameters,
        head_dim=turned,
        num_key_value_heads=keys["attention.head_count"],
        q_lora_rank=keys.get("attention.q_lora_rank") or None,
        kv_lora_rank=keys["attention.kv_lora_rank"],
        qk_rope_head_dim=turned,
        qk_nope_head_dim=keys.get("attention.key_length_mla", keys.head_size) - turned,
        v_head_dim=keys.get("attention.value_length_mla") or keys["attention.value_length"],
        first_k_dense_replace=keys.get("leading_dense_block_count", 0),
        **sigmoid_experts(keys),
    )
