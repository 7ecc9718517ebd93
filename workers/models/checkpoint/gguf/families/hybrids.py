"""Configs for the GGUF architectures with recurrent layers, and for all Granites.

The metadata does not list the layers' types, so each is told by the tensors that it has.
"""

from .metadata import (
    FULL,
    RECURRENT,
    Config,
    Metadata,
    base_config,
    expert_fields,
    sigmoid_expert_fields,
)

_RECURRENT_MARK = "ssm_conv1d.weight"


def qwen3_5(metadata: Metadata) -> Config:
    names = (
        "num_key_heads",
        "num_value_heads",
        "key_head_dim",
        "value_head_dim",
        "conv_kernel_dim",
    )
    fields = _recurrence(metadata, *(f"linear_{name}" for name in names))
    fields["layer_types"] = _layer_types(metadata)
    if not metadata.get("expert_count"):
        return base_config(metadata, "qwen3_5_text", **fields)
    fields["shared_expert_intermediate_size"] = metadata["expert_shared_feed_forward_length"]
    return base_config(
        metadata, "qwen3_5_moe_text", **fields, **expert_fields(metadata, "num_experts")
    )


def lfm2(metadata: Metadata) -> Config:
    """Return LFM2's config. Ollama's files misstate the MLP's size, so a tensor gives it."""
    config = base_config(
        metadata,
        "lfm2",
        layer_types=_layer_types(metadata, conv="shortconv.conv.weight"),
        conv_L_cache=metadata["shortconv.l_cache"],
        conv_bias=bool(metadata.layers_with("shortconv.conv.bias")),
        block_auto_adjust_ff_dim=False,
    )
    config["norm_eps"] = config.pop("rms_norm_eps")
    if gate := metadata.file.tensors.get("blk.0.ffn_gate.weight"):
        config["intermediate_size"] = gate.shape[0]
    if metadata.get("expert_count"):
        config |= expert_fields(metadata, "num_experts") | {
            "model_type": "lfm2_moe",
            "num_dense_layers": metadata.get("leading_dense_block_count", 0),
            "use_expert_bias": bool(metadata.layers_with("exp_probs_b.bias")),
            "routed_scaling_factor": metadata.get("expert_weights_scale") or 1.0,
        }
    return config


def granite(metadata: Metadata) -> Config:
    """Return the config of any Granite.

    The converter writes a Granite 4 without Mamba2 layers as one of the two older architectures, so
    the tensors decide, and not the architecture's name.
    """
    fields = {
        "attention_multiplier": metadata.get("attention.scale") or metadata.head_size**-0.5,
        "embedding_multiplier": metadata.get("embedding_scale") or 1.0,
        "residual_multiplier": metadata.get("residual_scale") or 1.0,
        "logits_scaling": metadata.get("logit_scale") or 1.0,
    }
    sparse = metadata.get("expert_count")
    recurrent = metadata.layers_with(_RECURRENT_MARK)
    rotary = metadata.get("rope.scaling.finetuned", True)
    fields |= expert_fields(metadata) if sparse else {"num_local_experts": 0}
    if rotary and not recurrent and not metadata.layers_with("ffn_down_shexp.weight"):
        return base_config(metadata, "granitemoe" if sparse else "granite", **fields)
    if recurrent:
        names = ("n_groups", "n_heads", "d_state", "d_head", "d_conv")
        fields |= _recurrence(metadata, *(f"mamba_{name}" for name in names))
        fields["mamba_expand"] = metadata["ssm.inner_size"] // metadata["embedding_length"]
    shared = metadata.get("expert_shared_feed_forward_length") or metadata["feed_forward_length"]
    return base_config(
        metadata,
        "granitemoehybrid",
        layer_types=_layer_types(metadata),
        position_embedding_type="rope" if rotary else "nope",
        shared_intermediate_size=shared,
        mamba_conv_bias=bool(metadata.layers_with("ssm_conv1d.bias")),
        **{"mamba_n_heads": 1} | fields,
    )


def nemotron_h(metadata: Metadata) -> Config:
    names = ("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel")
    fields = _recurrence(metadata, *names)
    if metadata.layers_with("ffn_gate_inp.weight"):
        fields |= sigmoid_expert_fields(metadata) | metadata.present_fields(
            "", moe_latent_size="moe_latent_size"
        )
        fields["moe_shared_expert_intermediate_size"] = metadata[
            "expert_shared_feed_forward_length"
        ]
    # In a model with experts, no key gives the size of the dense MLPs.
    for layer in metadata.layers_with("ffn_up.weight"):
        fields["intermediate_size"] = metadata.file.tensors[f"blk.{layer}.ffn_up.weight"].shape[0]
    config = base_config(
        metadata,
        "nemotron_h",
        layers_block_type=_layer_types(metadata, mlp="ffn_up.weight", moe="ffn_gate_inp.weight"),
        use_conv_bias=bool(metadata.layers_with("ssm_conv1d.bias")),
        **fields,
    )
    del config["rope_parameters"], config["num_hidden_layers"]
    return config | {"layer_norm_epsilon": config["rms_norm_eps"]}


def _layer_types(metadata: Metadata, **marks: str) -> list[str]:
    """Return each layer's type. `marks` maps further types to a tensor that only they have."""
    marks[RECURRENT] = _RECURRENT_MARK
    kinds = {layer: kind for kind, mark in marks.items() for layer in metadata.layers_with(mark)}
    return [kinds.get(layer, FULL) for layer in range(metadata.layers)]


def _recurrence(metadata: Metadata, *fields: str) -> Config:
    """Return the recurrent layers' sizes under the config's names for them.

    `fields` name the groups, heads, key size, value size and convolution taps, in that order.
    """
    groups = metadata["ssm.group_count"]
    heads = metadata["ssm.time_step_rank"]
    value_size = metadata["ssm.inner_size"] // heads
    sizes = groups, heads, metadata["ssm.state_size"], value_size, metadata["ssm.conv_kernel"]
    return dict(zip(fields, sizes, strict=True))
