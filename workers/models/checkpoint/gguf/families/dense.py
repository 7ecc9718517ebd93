"""Configs for the GGUF architectures whose layers are, as a rule, attention and one MLP."""

from .metadata import (
    FULL,
    ROTARY_DIVISORS,
    SLIDING,
    Config,
    Metadata,
    base_config,
    expert_fields,
    rope_parameters_of,
    window_fields,
)

_GEMMA3_SCALED_CONTEXT = 131072  # every size but 1B has this context, by a linear scaling of 8


def llama(metadata: Metadata) -> Config:
    """Return the config of a Llama, a Mistral or a Mixtral, which share one GGUF architecture."""
    fields = window_fields(metadata)
    if metadata.get("expert_count"):
        return base_config(metadata, "mixtral", **fields, **expert_fields(metadata))
    if ROTARY_DIVISORS in metadata.file.tensors:  # Llama 3's scaling
        fields["rope_divisors"] = metadata.floats(ROTARY_DIVISORS)
    return base_config(metadata, "llama", **fields)


def qwen(metadata: Metadata, model_type: str) -> Config:
    return base_config(metadata, model_type, **window_fields(metadata))


def mistral3(metadata: Metadata) -> Config:
    """Return the config of Ministral 3, or of Mistral Small, which is a Llama."""
    scale = metadata.present_fields("rope.scaling.", mscale_all_dim="yarn_log_multiplier")
    beta = metadata.present_fields("attention.", llama_4_scaling_beta="temperature_scale")
    if not (scale or beta):
        return llama(metadata)
    parameters = rope_parameters_of(metadata) | {"mscale": 1.0} | scale | beta
    return base_config(
        metadata, "ministral3", rope_parameters=parameters, **window_fields(metadata)
    )


def phi3(metadata: Metadata) -> Config:
    parameters = rope_parameters_of(metadata)
    original = metadata.get("rope.scaling.original_context_length")
    if "rope_factors_long.weight" in metadata.file.tensors:
        parameters |= {
            "rope_type": "longrope",
            "long_factor": metadata.floats("rope_factors_long.weight"),
            "short_factor": metadata.floats("rope_factors_short.weight"),
            "original_max_position_embeddings": original,
        }
    return base_config(
        metadata,
        "phi3",
        rope_parameters=parameters,
        original_max_position_embeddings=original or metadata["context_length"],
        sliding_window=metadata.get("attention.sliding_window") or None,
    )


def glm4(metadata: Metadata) -> Config:
    if metadata.get("rope.dimension_sections"):
        raise ValueError("rope.dimension_sections marks GLM-4V, which is not supported")
    return base_config(metadata, "glm4")


def smollm3(metadata: Metadata) -> Config:
    """Return SmolLM3's config. As in llama.cpp, every fourth layer has no rotary embedding."""
    return base_config(metadata, "smollm3", no_rope_layer_interval=4)


def gemma2(metadata: Metadata) -> Config:
    """Return Gemma 2's config, whose layers alternate between a sliding window and none."""
    return base_config(
        metadata,
        "gemma2",
        sliding_window=metadata.get("attention.sliding_window", 4096),
        query_pre_attn_scalar=_attention_scalar(metadata, is_27b=metadata.layers == 46),
        attn_logit_softcapping=metadata.get("attn_logit_softcapping", 50.0),
        final_logit_softcapping=metadata.get("final_logit_softcapping", 30.0),
    )


def _attention_scalar(metadata: Metadata, is_27b: bool) -> int:
    """Return Gemma's `query_pre_attn_scalar`, which no file stores."""
    if is_27b:
        return metadata["embedding_length"] // metadata["attention.head_count"]
    return metadata.head_size


def gemma3(metadata: Metadata) -> Config:
    """Return Gemma 3's config.

    The file stores neither the attention's scale nor which layers slide, so both are supplied here:
    the 27B scales by its own rule, and every sixth layer has full attention.
    """
    window = metadata.get("attention.sliding_window")
    global_rope = rope_parameters_of(metadata)
    soft_cap = metadata.get("final_logit_softcapping")
    if base := metadata.get("rope.global.freq_base"):
        # This key marks Ollama's early converter, which left out the scaling and wrote a soft cap
        # that Gemma 3 does not have. Ollama's own engine corrects both.
        global_rope["rope_theta"] = base
        soft_cap = None
        if metadata["context_length"] >= _GEMMA3_SCALED_CONTEXT and "factor" not in global_rope:
            global_rope |= {"rope_type": "linear", "factor": 8.0}
    return base_config(
        metadata,
        "gemma3_text",
        sliding_window=window,
        layer_types=[
            SLIDING if window and (layer + 1) % 6 else FULL for layer in range(metadata.layers)
        ],
        rope_parameters={FULL: global_rope, SLIDING: _local_rope(metadata)},
        query_pre_attn_scalar=_attention_scalar(metadata, is_27b=metadata.layers == 62),
        final_logit_softcapping=soft_cap,
    )


def gemma4(metadata: Metadata) -> Config:
    windowed = metadata.per_layer("attention.sliding_window_pattern")
    kv_heads = metadata.per_layer("attention.head_count_kv")
    mlp_sizes = metadata.per_layer("feed_forward_length")
    full_layers = [layer for layer in range(metadata.layers) if not windowed[layer]]
    divisors = metadata.floats(
        ROTARY_DIVISORS
    )  # 1 for each pair that rotates, and huge for the rest
    proportional = {
        "rope_type": "proportional",
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    config = base_config(
        metadata,
        "gemma4_text",
        layer_types=[SLIDING if slides else FULL for slides in windowed],
        sliding_window=metadata["attention.sliding_window"],
        rope_parameters={
            FULL: rope_parameters_of(metadata) | proportional,
            SLIDING: _local_rope(metadata),
        },
        head_dim=metadata["attention.key_length_swa"],
        num_key_value_heads=kv_heads[0],
        per_layer_config={
            layer: {"head_dim": metadata.head_size, "num_key_value_heads": kv_heads[layer]}
            for layer in full_layers
        },
        attention_k_eq_v=full_layers[0] in metadata.layers_with("attn_k.weight")
        and full_layers[0] not in metadata.layers_with("attn_v.weight"),
        num_kv_shared_layers=metadata.get("attention.shared_kv_layers", 0),
        intermediate_size=mlp_sizes[0],
        use_double_wide_mlp=mlp_sizes[-1] != mlp_sizes[0],
        hidden_size_per_layer_input=metadata.get("embedding_length_per_layer_input", 0),
        final_logit_softcapping=metadata.get("final_logit_softcapping"),
    )
    if metadata.layers_with("ffn_gate_inp.weight"):
        config |= expert_fields(metadata, "num_experts")
        config |= {"enable_moe_block": True, "top_k_experts": config.pop("num_experts_per_tok")}
    return config | {"vocab_size_per_layer_input": config["vocab_size"]}


def _local_rope(metadata: Metadata) -> Config:
    """Return the rotary parameters of Gemma's sliding-window layers."""
    base = metadata.get("rope.freq_base_swa") or metadata.get("rope.local.freq_base", 10000.0)
    return {"rope_type": "default", "rope_theta": base}
