"""Configs for the GGUF architectures with experts."""

from .metadata import (
    Config,
    Metadata,
    base_config,
    expert_fields,
    rope_parameters_of,
    sigmoid_expert_fields,
    window_fields,
)


def qwen3_moe(metadata: Metadata) -> Config:
    dense = metadata.layers_with("ffn_down.weight")
    fields = expert_fields(metadata, "num_experts") | window_fields(metadata)
    return base_config(metadata, "qwen3_moe", norm_topk_prob=True, mlp_only_layers=dense, **fields)


def gpt_oss(metadata: Metadata) -> Config:
    """Return gpt-oss's config. Early files lack the key for YaRN's `truncate`, which is off."""
    parameters = rope_parameters_of(metadata)
    window = metadata["attention.sliding_window"]
    if parameters["rope_type"] == "yarn":
        parameters.setdefault("truncate", False)
    fields = expert_fields(metadata) | {"intermediate_size": metadata["expert_feed_forward_length"]}
    return base_config(
        metadata, "gpt_oss", rope_parameters=parameters, sliding_window=window, **fields
    )


def glm4_moe(metadata: Metadata) -> Config:
    return base_config(
        metadata,
        "glm4_moe",
        first_k_dense_replace=metadata.get("leading_dense_block_count", 0),
        use_qk_norm=bool(metadata.layers_with("attn_q_norm.weight")),
        **sigmoid_expert_fields(metadata),
    )


def minimax_m2(metadata: Metadata) -> Config:
    return base_config(metadata, "minimax_m2", **expert_fields(metadata))


def deepseek2(metadata: Metadata) -> Config:
    """Return the config of DeepSeek-V3, Kimi or GLM-4.7-Flash.

    Early files give the heads' sizes under keys without `_mla`.
    """
    rope_size = metadata["rope.dimension_count"]
    parameters = rope_parameters_of(metadata, rope_size)
    # The file stores a tenth of `mscale_all_dim`, and leaves out `mscale`.
    if log_multiplier := metadata.get("rope.scaling.yarn_log_multiplier"):
        parameters |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * log_multiplier, 6))
    return base_config(
        metadata,
        "deepseek_v3",
        rope_parameters=parameters,
        head_dim=rope_size,
        num_key_value_heads=metadata["attention.head_count"],
        q_lora_rank=metadata.get("attention.q_lora_rank") or None,
        kv_lora_rank=metadata["attention.kv_lora_rank"],
        qk_rope_head_dim=rope_size,
        qk_nope_head_dim=metadata.get("attention.key_length_mla", metadata.head_size) - rope_size,
        v_head_dim=metadata.get("attention.value_length_mla") or metadata["attention.value_length"],
        first_k_dense_replace=metadata.get("leading_dense_block_count", 0),
        **sigmoid_expert_fields(metadata),
    )
