"""The architectures with recurrent layers, and all Granites. A layer's tensors tell its kind."""

from .keys import FULL, RECURRENT, Config, Metadata, common, experts, sigmoid_experts

_RECURRENT_MARK = "ssm_conv1d.weight"


def qwen3_5(keys: Metadata) -> Config:
    names = (
        "num_key_heads",
        "num_value_heads",
        "key_head_dim",
        "value_head_dim",
        "conv_kernel_dim",
    )
    own = _recurrence(keys, *(f"linear_{name}" for name in names))
    own["layer_types"] = _layer_types(keys)
    if not keys.get("expert_count"):
        return common(keys, "qwen3_5_text", **own)
    own["shared_expert_intermediate_size"] = keys["expert_shared_feed_forward_length"]
    return common(keys, "qwen3_5_moe_text", **own, **experts(keys, "num_experts"))


def granite(keys: Metadata) -> Config:
    """A Granite 4 without Mamba2 layers is written as one of the older two architectures."""
    own = {
        "attention_multiplier": keys.get("attention.scale") or keys.head_size**-0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys.get("logit_scale") or 1.0,
    }
    sparse = keys.get("expert_count")
    recurrent = keys.layers_with(_RECURRENT_MARK)
    rotary = keys.get("rope.scaling.finetuned", True)
    own |= experts(keys) if sparse else {"num_local_experts": 0}
    if rotary and not recurrent and not keys.layers_with("ffn_down_shexp.weight"):
        return common(keys, "granitemoe" if sparse else "granite", **own)
    if recurrent:
        names = ("n_groups", "n_heads", "d_state", "d_head", "d_conv")
        own |= _recurrence(keys, *(f"mamba_{name}" for name in names))
        own["mamba_expand"] = keys["ssm.inner_size"] // keys["embedding_length"]
    shared = keys.get("expert_shared_feed_forward_length") or keys["feed_forward_length"]
    return common(
        keys,
        "granitemoehybrid",
        layer_types=_layer_types(keys),
        position_embedding_type="rope" if rotary else "nope",
        shared_intermediate_size=shared,
        mamba_conv_bias=bool(keys.layers_with("ssm_conv1d.bias")),
        **{"mamba_n_heads": 1} | own,
    )


def nemotron_h(keys: Metadata) -> Config:
    names = ("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel")
    own = _recurrence(keys, *names)
    if keys.layers_with("ffn_gate_inp.weight"):
        own |= sigmoid_experts(keys) | keys.given("", moe_latent_size="moe_latent_size")
        own["moe_shared_expert_intermediate_size"] = keys["expert_shared_feed_forward_length"]
    for layer in keys.layers_with("ffn_up.weight"):  # beside experts, no key has its size
        own["intermediate_size"] = keys.file.tensors[f"blk.{layer}.ffn_up.weight"].shape[0]
    config = common(
        keys,
        "nemotron_h",
        layers_block_type=_layer_types(keys, mlp="ffn_up.weight", moe="ffn_gate_inp.weight"),
        use_conv_bias=bool(keys.layers_with("ssm_conv1d.bias")),
        **own,
    )
    del config["rope_parameters"], config["num_hidden_layers"]
    return config | {"layer_norm_epsilon": config["rms_norm_eps"]}


def _layer_types(keys: Metadata, **marks: str) -> list[str]:
    marks[RECURRENT] = _RECURRENT_MARK
    kinds = {layer: kind for kind, mark in marks.items() for layer in keys.layers_with(mark)}
    return [kinds.get(layer, FULL) for layer in range(keys.layers)]


def _recurrence(keys: Metadata, *fields: str) -> Config:
    """The fields for its groups, heads, key size, value size and taps."""
    groups = keys["ssm.group_count"]
    heads = keys["ssm.time_step_rank"]
    taps = "ssm.conv_kernel"
    sizes = groups, heads, keys["ssm.state_size"], keys["ssm.inner_size"] // heads, keys[taps]
    return dict(zip(fields, sizes, strict=True))
