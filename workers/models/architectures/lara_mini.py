"""Lara Mini: gated delta nets, sliding and full attention, and experts in every layer."""

from dataclasses import replace

from ..layers.base import Sublayer
from ..layers.linear import Linear
from ..layers.mixers.recurrent import DeltaNet
from ..spec import ModelSpec
from . import hybrids, mixtures, parts
from .config import SLIDING, ModelConfig

_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


def describe(config: ModelConfig) -> ModelSpec:
    layers = (
        parts.layer(config, index, _mixer(config, index, layer_type), _experts(config, index))
        for index, layer_type in enumerate(hybrids.layer_types(config, SLIDING))
    )
    return parts.model(config, layers)


def _mixer(config: ModelConfig, index: int, layer_type: str) -> Sublayer:
    if layer_type != "linear_attention":
        attention = parts.attention(config, index, layer_type, rotary=layer_type == SLIDING)
        return replace(attention, head_norms=parts.head_norms(config, index))
    # This is Qwen3.5's delta net, stored with its four projections as one.
    text = config.text
    shape = hybrids.recurrence(config, "delta", "hidden_act", *(f"linear_{s}" for s in _SIZES))
    prefix = f"layers.{index}.linear_attn"
    mixer = DeltaNet(index, prefix, shape, text.hidden_size, text.rms_norm_eps)
    mixer.project = Linear(prefix, text.hidden_size, in_proj=mixer.project.width)
    mixer.norm = replace(mixer.norm, name=f"{prefix}.out_norm")
    return mixer


def _experts(config: ModelConfig, index: int) -> Sublayer:
    text = config.text
    prefix = f"layers.{index}.mlp"
    router = mixtures.softmax_router(config, f"{prefix}.gate", text.norm_topk_prob)
    size = text.moe_intermediate_size
    shared = parts.gated_mlp(
        config, index, "mlp.shared_expert", text.shared_expert_intermediate_size
    )
    return replace(
        mixtures.experts(router, f"{prefix}.experts", size, config.activation), shared=shared
    )
