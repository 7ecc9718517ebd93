"""Qwen3-Next, Qwen3.5 and 3.6: gated delta nets, and gated attention in some layers."""

from dataclasses import replace

from ..layers.base import Sublayer
from ..layers.layer import Branch, Layer
from ..layers.linear import Linear
from ..layers.mixers.recurrent import DeltaNet, GroupedDeltaNet
from ..layers.norm import RmsNorm
from ..spec import ModelSpec
from . import hybrids, mixtures, parts
from .config import FULL, ModelConfig

_NORM_OFFSET = 1.0  # the checkpoint stores norms' weights minus one, except the delta net's
_RECURRENCE_FIELDS = (
    "num_key_heads",
    "num_value_heads",
    "key_head_dim",
    "value_head_dim",
    "conv_kernel_dim",
)


def describe(config: ModelConfig) -> ModelSpec:
    if config.text.model_type != "qwen3_next":
        config.refuse("mlp_only_layers")
        config.require("norm_topk_prob", config.get("norm_topk_prob", True), (True,))
    config.require("attn_output_gate", config.get("attn_output_gate", True), (True,))
    config.require("output_gate_type", config.get("output_gate_type", "silu"), hybrids.SILU)
    layers = (
        layer(config, index, layer_type)
        for index, layer_type in enumerate(hybrids.layer_types(config))
    )
    return replace(parts.model(config, layers), final_norm=parts.norm(config, "norm", _NORM_OFFSET))


def layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    def norm(name: str) -> RmsNorm:
        return parts.norm(config, f"layers.{index}.{name}_layernorm", _NORM_OFFSET)

    feed_forward = _experts if _has_experts(config, index) else parts.gated_mlp
    return Layer(
        Branch(norm("input"), _mixer(config, index, layer_type)),
        Branch(norm("post_attention"), feed_forward(config, index)),
    )


def _has_experts(config: ModelConfig, index: int) -> bool:
    text = config.text
    if text.model_type != "qwen3_next":
        return text.model_type == "qwen3_5_moe_text"
    is_sparse_step = (index + 1) % text.decoder_sparse_step == 0
    return text.num_experts > 0 and is_sparse_step and index not in text.mlp_only_layers


def _mixer(config: ModelConfig, index: int, layer_type: str) -> Sublayer:
    if layer_type == FULL:
        return parts.gated_attention(config, index, FULL, _NORM_OFFSET)
    fields = [f"linear_{name}" for name in _RECURRENCE_FIELDS]
    shape = hybrids.recurrence(config, "delta", "hidden_act", *fields)
    prefix = f"layers.{index}.linear_attn"
    delta_net = GroupedDeltaNet if config.text.model_type == "qwen3_next" else DeltaNet
    return delta_net(index, prefix, shape, config.text.hidden_size, config.text.rms_norm_eps)


def _experts(config: ModelConfig, index: int) -> Sublayer:
    prefix = f"layers.{index}.mlp"
    text = config.text
    router = mixtures.softmax_router(config, f"{prefix}.gate", config.get("norm_topk_prob", True))
    shared_size = text.shared_expert_intermediate_size
    return replace(
        mixtures.experts(
            router, f"{prefix}.experts", text.moe_intermediate_size, config.activation
        ),
        shared=parts.gated_mlp(config, index, "mlp.shared_expert", shared_size),
        shared_gate=Linear(prefix, text.hidden_size, shared_expert_gate=1),
    )
