"""The architectures whose layers are, as a rule, attention and one MLP."""

from .keys import FULL, ROTARY_DIVISORS, SLIDING, Config, Metadata, common, experts, rope, windows

_GEMMA3_SCALED_CONTEXT = 131072  # every size but 1B has it, by a linear scaling of 8


def llama(keys: Metadata) -> Config:
    """Mistral and Mixtral too."""
    own = windows(keys)
    if keys.get("expert_count"):
        return common(keys, "mixtral", **own, **experts(keys))
    if ROTARY_DIVISORS in keys.file.tensors:  # Llama 3's scaling
        own["rope_divisors"] = keys.floats(ROTARY_DIVISORS)
    return common(keys, "llama", **own)


def qwen(keys: Metadata, model_type: str) -> Config:
    return common(keys, model_type, **windows(keys))


def mistral3(keys: Metadata) -> Config:
    """Ministral 3, and Mistral Small, which is a Llama."""
    scale = keys.given("rope.scaling.", mscale_all_dim="yarn_log_multiplier")
    beta = keys.given("attention.", llama_4_scaling_beta="temperature_scale")
    if not (scale or beta):
        return llama(keys)
    parameters = rope(keys) | {"mscale": 1.0} | scale | beta
    return common(keys, "ministral3", rope_parameters=parameters, **windows(keys))


def phi3(keys: Metadata) -> Config:
    parameters = rope(keys)
    original = keys.get("rope.scaling.original_context_length")
    if "rope_factors_long.weight" in keys.file.tensors:
        parameters |= {
            "rope_type": "longrope",
            "long_factor": keys.floats("rope_factors_long.weight"),
            "short_factor": keys.floats("rope_factors_short.weight"),
            "original_max_position_embeddings": original,
        }
    return common(
        keys,
        "phi3",
        rope_parameters=parameters,
        original_max_position_embeddings=original or keys["context_length"],
        sliding_window=keys.get("attention.sliding_window") or None,
    )


def glm4(keys: Metadata) -> Config:
    if keys.get("rope.dimension_sections"):
        raise ValueError("rope.dimension_sections marks GLM-4V, which is not supported")
    return common(keys, "glm4")


def gemma3(keys: Metadata) -> Config:
    """The file keeps neither the attention's scale nor the layers' pattern."""
    window = keys.get("attention.sliding_window")
    is_27b = keys.layers == 62
    width = keys["embedding_length"] // keys["attention.head_count"] if is_27b else keys.head_size
    global_rope = rope(keys)
    soft_cap = keys.get("final_logit_softcapping")
    if base := keys.get("rope.global.freq_base"):
        # Ollama's early converter. It left out the scaling, and wrote a soft cap that Gemma 3 does
        # not have. Ollama's own engine corrects both.
        global_rope["rope_theta"] = base
        soft_cap = None
        if keys["context_length"] >= _GEMMA3_SCALED_CONTEXT and "factor" not in global_rope:
            global_rope |= {"rope_type": "linear", "factor": 8.0}
    return common(
        keys,
        "gemma3_text",
        sliding_window=window,
        layer_types=[SLIDING if window and (n + 1) % 6 else FULL for n in range(keys.layers)],
        rope_parameters={FULL: global_rope, SLIDING: _local_rope(keys)},
        query_pre_attn_scalar=width,
        final_logit_softcapping=soft_cap,
    )


def gemma4(keys: Metadata) -> Config:
    windowed = keys.by_layer("attention.sliding_window_pattern")
    kv_heads, sizes = map(keys.by_layer, ("attention.head_count_kv", "feed_forward_length"))
    full = [n for n in range(keys.layers) if not windowed[n]]
    divisors = keys.floats(ROTARY_DIVISORS)  # 1 for each pair that turns, and huge for the rest
    turning = {
        "rope_type": "proportional",
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    config = common(
        keys,
        "gemma4_text",
        layer_types=[SLIDING if each else FULL for each in windowed],
        sliding_window=keys["attention.sliding_window"],
        rope_parameters={FULL: rope(keys) | turning, SLIDING: _local_rope(keys)},
        head_dim=keys["attention.key_length_swa"],
        num_key_value_heads=kv_heads[0],
        per_layer_config={
            n: {"head_dim": keys.head_size, "num_key_value_heads": kv_heads[n]} for n in full
        },
        attention_k_eq_v=full[0] in keys.layers_with("attn_k.weight")
        and full[0] not in keys.layers_with("attn_v.weight"),
        num_kv_shared_layers=keys.get("attention.shared_kv_layers", 0),
        intermediate_size=sizes[0],
        use_double_wide_mlp=sizes[-1] != sizes[0],
        hidden_size_per_layer_input=keys.get("embedding_length_per_layer_input", 0),
        final_logit_softcapping=keys.get("final_logit_softcapping"),
    )
    if keys.layers_with("ffn_gate_inp.weight"):
        config |= experts(keys, "num_experts")
        config |= {"enable_moe_block": True, "top_k_experts": config.pop("num_experts_per_tok")}
    return config | {"vocab_size_per_layer_input": config["vocab_size"]}


def _local_rope(keys: Metadata) -> Config:
    base = keys.get("rope.freq_base_swa") or keys.get("rope.local.freq_base", 10000.0)
    return {"rope_type": "default", "rope_theta": base}
