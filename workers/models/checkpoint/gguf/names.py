"""Maps transformers' tensor names to those that llama.cpp's converter writes.

`gguf.TensorNameMap` is not used because it lags behind the converter, and gives some names another
family's meaning.
"""

import re
from collections.abc import Iterator

from .file import GgufFile

_NAME = re.compile(r"(?:(?:layers|blk)\.(\d+)\.)?(.*?)(\.weight|\.bias)?", re.DOTALL)

# Both tables map a GGUF name to the transformers names that it may stand for.
_OUTSIDE_LAYERS = {
    "token_embd": "embed_tokens embeddings",
    "output": "lm_head",
    "output_norm": "norm norm_f embedding_norm",
    "token_embd_norm": "embedding_norm",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    **dict.fromkeys(("rope_freqs", "rope_factors_long", "rope_factors_short"), ""),
}
# Most transformers names are listed without their first part, such as `self_attn.` or `mixer.`.
# GGUF names joined by + together hold the rows of one module. If a module has several entries, the
# one that the file has is used.
_IN_LAYERS = {
    "attn_norm": "input_layernorm norm operator_norm",
    "ffn_norm": "post_attention_layernorm pre_feedforward_layernorm",
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm post_mlp_layernorm",
    # Attention
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_qkv": "qkv_proj in_proj_qkv",
    "attn_output": "o_proj self_attn.out_proj",
    "attn_q_norm": "q_norm q_layernorm",
    "attn_k_norm": "k_norm k_layernorm",
    "attn_sinks.weight": "sinks",
    "attn_q_a": "q_a_proj",
    "attn_q_a_norm": "q_a_layernorm",
    "attn_q_b": "q_b_proj",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa",
    "attn_kv_a_norm": "kv_a_layernorm",
    "attn_k_b+attn_v_b": "kv_b_proj",
    "attn_kv_b": "kv_b_proj",
    # MLPs and experts
    "ffn_gate": "gate_proj w1",
    "ffn_up": "up_proj gate_up_proj w3",
    "ffn_gate+ffn_up": "shared_mlp.input_linear",
    "ffn_down": "down_proj shared_mlp.output_linear w2",
    "ffn_gate_inp": "gate router router.layer router.proj",
    "exp_probs_b.bias": "e_score_correction_bias gate.e_score_correction_bias expert_bias",
    "ffn_gate_exps+ffn_up_exps": "experts.gate_up_proj input_linear",
    "ffn_gate_up_exps": "experts.gate_up_proj input_linear",
    "ffn_up_exps": "experts.up_proj",
    "ffn_down_exps": "experts.down_proj output_linear",
    "ffn_gate_shexp": "shared_experts.gate_proj shared_expert.gate_proj",
    "ffn_up_shexp": "shared_experts.up_proj shared_expert.up_proj",
    "ffn_gate_shexp+ffn_up_shexp": "shared_mlp.input_linear",
    "ffn_down_shexp": "shared_experts.down_proj shared_expert.down_proj shared_mlp.output_linear",
    "ffn_gate_inp_shexp": "shared_expert_gate",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
    # Recurrent layers
    "ssm_in": "in_proj",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "linear_attn.norm mamba.norm mixer.norm",
    "ssm_out": "out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
    # Gemma 4
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
# These architectures store `post_attention_layernorm` as `post_attention_norm`, not `ffn_norm`.
_KEEP_POST_ATTENTION_NORM = (
    "gemma2",
    "gemma3",
    "gemma4",
    "gpt-oss",
    "glm4moe",
    "qwen35",
    "qwen35moe",
)
# The converter may fuse these tensors. Each maps to the fused tensor and to its section there: the
# first rows (0), the last rows (-1), or the rows before those (-2).
_FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
}
# These tensors may stay unread. Some files keep `attn_kv_b` beside its two halves.
HARMLESS = ("attn_rot_embd", "attn_k.k_scale", "attn_v.v_scale", "attn_kv_b")


def stored_names(file: GgufFile, name: str) -> list[str]:
    """Return the GGUF tensors that hold the rows of `name`, in order. The file may lack them."""
    layer, module, ending = _parse_name(name)
    table = _IN_LAYERS if layer else _OUTSIDE_LAYERS
    prefix = f"blk.{layer}." if layer else ""
    if module == "post_attention_layernorm" and file.architecture in _KEEP_POST_ATTENTION_NORM:
        return [f"{prefix}post_attention_norm{ending}"]
    entries = _entries(table, module) or _entries(table, module.partition(".")[2]) or [module]
    choices = [[prefix + part + ending for part in entry.split("+")] for entry in entries]
    return next((names for names in choices if names[0] in file.tensors), choices[0])


def fused_into(stored: str) -> tuple[str, int]:
    """Return the fused tensor that may hold `stored`, and its section there, as in `_FUSED`."""
    layer, module, ending = _parse_name(stored)
    fused, section = _FUSED.get(module, (module, 0))
    return f"blk.{layer}.{fused}{ending}", section


def layer_of(stored: str) -> int | None:
    """Return the number of the layer that a tensor belongs to, if any."""
    layer = _parse_name(stored)[0]
    return int(layer) if layer else None


def unknown_tensors(file: GgufFile, layers: int) -> Iterator[str]:
    """Yield the file's tensors that no supported layer reads.

    A model that ran without one would give wrong answers. Layers past the first `layers` only serve
    multi-token prediction, so they are skipped.
    """
    known = {_parse_name(part)[1] for entry in _IN_LAYERS for part in entry.split("+")}
    known |= {*(fused for fused, _ in _FUSED.values()), *HARMLESS}
    for name in file.tensors:
        layer, module, _ = _parse_name(name)
        if int(layer or 0) < layers and module not in (known if layer else _OUTSIDE_LAYERS):
            yield name


def _parse_name(name: str) -> tuple[str, ...]:
    """Split a name into its layer, module and ending. The layer and the ending may be empty."""
    match = _NAME.fullmatch(name)
    assert match
    return match.groups("")


def _entries(table: dict[str, str], module: str) -> list[str]:
    """Return the GGUF names in `table` that may stand for `module`."""
    return [stored for stored, modules in table.items() if module in modules.split()]
