"""Shrinks the config of any of transformers' families, and keeps what sets the family apart."""

import torch
import transformers

from support.checkpoints import VOCABULARY, random_model

LAYERS = 4
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim adapter_in_dim",
    48: """intermediate_size ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads
        encoder_attention_heads swa_num_attention_heads""",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts",
    20: "sliding_window",
    16: "hidden_size_per_layer_input",
    1: "depth",
    512: "max_position_embeddings n_positions max_target_positions max_seq_len",
}
_FIELDS = {field: size for size, fields in _SIZES.items() for field in fields.split()}
_FIELDS |= dict.fromkeys(_DEPTHS.split(), LAYERS)
_FIELDS |= {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_kv_shared_layers": 0}
_FIELDS |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def shrunk(fields):
    """Return a config's fields with every size cut down, also in the configs that it nests."""
    layers = next((fields[name] for name in _DEPTHS.split() if fields.get(name)), None)
    small = {}
    for name, value in fields.items():
        if name == "per_layer_config" and value:  # the last layer takes the first that differs
            value = {LAYERS - 1: next(iter(value.values()))}
        elif isinstance(value, dict) and name.endswith("_config"):
            value = shrunk(value)
        elif isinstance(value, list) and len(value) == layers:
            value = [*value[: LAYERS - 1], _unlike(value[: LAYERS - 1], value)]
            value = [min(each, _FIELDS[name]) for each in value] if name in _FIELDS else value
        elif name in _FIELDS and value:
            value = _FIELDS[name]
        small[name] = value
    if fields.get("num_key_value_heads"):
        is_grouped = fields["num_key_value_heads"] != fields.get("num_attention_heads")
        small["num_key_value_heads"] = 2 if is_grouped else 4
    elif "num_key_value_heads" in fields:
        small["num_key_value_heads"] = 4
    if "head_dim" in fields and fields["head_dim"] in (None, _usual_head_size(fields)):
        small["head_dim"] = _usual_head_size(small)
    return small


def random_checkpoint_model(config, auto=transformers.AutoModelForCausalLM):
    """Return a model with transformers' plain attention, and weights that make attention matter."""
    config._attn_implementation = "eager"
    model = random_model(config, auto=auto).float().eval()
    noise = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            tensor.normal_(-1.5, 1.0, generator=noise)
        elif tensor.ndim > 1 and tensor.is_floating_point() and "embed_positions" not in name:
            tensor.normal_(std=0.1, generator=noise)
    return model


def _unlike(first, values):
    """Return a value for the last layer, which differs from the first layers' if any does."""
    return next((value for value in values if value not in first), values[len(first) % len(values)])


def _usual_head_size(fields):
    return (fields.get("hidden_size") or 0) // (fields.get("num_attention_heads") or 1)
