"""LFM2, dense or with experts, and LFM3: gated short convolutions, and attention in some layers."""

from dataclasses import replace

from ....kernels.experts import Routing
from ..layers.base import Sublayer
from ..layers.experts import Router
from ..layers.layer import Branch, Layer
from ..layers.linear import Linear
from ..layers.mixers.convolution import ShortConvolution
from ..layers.mixers.head_gates import HeadGatedAttention
from ..layers.mlp import GatedMlp
from ..layers.norm import RmsNorm
from ..spec import ModelSpec
from . import mixtures, parts
from .config import FULL, SLIDING, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    layers = tuple(_layer(config, *layer) for layer in enumerate(config.layer_types()))
    final_norm = _norm(config, "embedding_norm")
    return ModelSpec(parts.embeddings(config), layers, final_norm, config.context_tokens)


def _norm(config: ModelConfig, name: str, size: int | None = None) -> RmsNorm:
    return RmsNorm(name, size or config.text.hidden_size, config.text.norm_eps)


def _layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    prefix = f"layers.{index}"

    def branch(name: str, sublayer: Sublayer) -> Branch:
        sandwiched = config.text.model_type == "lfm3" and config.text.use_sandwich_norm
        output_norm = _norm(config, f"{prefix}.post_{name}_norm") if sandwiched else None
        return Branch(_norm(config, f"{prefix}.{name}_norm"), sublayer, output_norm)

    mixer = _mixer(config, index, layer_type)
    return Layer(branch("operator", mixer), branch("ffn", _feed_forward(config, index)))


def _mixer(config: ModelConfig, index: int, layer_type: str) -> Sublayer:
    text = config.text
    if text.model_type == "lfm3" and layer_type in (FULL, SLIDING):
        return _lfm3_attention(config, index, layer_type)
    config.require("the layer type", layer_type, ("conv", FULL))
    if layer_type == "conv":
        prefix = f"layers.{index}.conv"
        return ShortConvolution(index, prefix, text.hidden_size, text.conv_L_cache, text.conv_bias)
    prefix = f"layers.{index}.self_attn"
    heads = config.heads
    return replace(
        parts.attention(config, index, FULL),
        output=Linear(prefix, heads.queries * heads.size, out_proj=text.hidden_size),
        head_norms=tuple(_norm(config, f"{prefix}.{part}_layernorm", heads.size) for part in "qk"),
    )


def _lfm3_attention(config: ModelConfig, index: int, layer_type: str) -> Sublayer:
    attention = parts.attention(config, index, layer_type)
    attention = replace(attention, head_norms=parts.head_norms(config, index))
    if not config.text.use_attention_gate:
        return attention
    prefix = f"layers.{index}.self_attn"
    gate = Linear(prefix, config.text.hidden_size, gate_proj=config.heads.queries)
    return HeadGatedAttention.like(attention, gate=gate)


def _feed_forward(config: ModelConfig, index: int) -> Sublayer:
    prefix = f"layers.{index}.feed_forward"
    text = config.text
    if text.model_type == "lfm2_moe" and index >= text.num_dense_layers:
        scale = float(text.routed_scaling_factor)
        routing = Routing(*mixtures.counts(config), "sigmoid", text.norm_topk_prob, scale)
        bias = f"{prefix}.expert_bias" if text.use_expert_bias else None
        router = Router(f"{prefix}.gate", text.hidden_size, routing, bias)
        size = text.moe_intermediate_size
        return mixtures.experts(router, f"{prefix}.experts", size, "silu", ("w1", "w3"), "w2")
    size = _mlp_size(config)
    gate_up = Linear(prefix, text.hidden_size, w1=size, w3=size)
    return GatedMlp(gate_up, "silu", Linear(prefix, size, w2=text.hidden_size))


def _mlp_size(config: ModelConfig) -> int:
    """Return the MLP's intermediate size, which a dense model may derive from the stated one."""
    text = config.text
    if text.model_type != "lfm2" or not text.block_auto_adjust_ff_dim:
        return text.intermediate_size
    size = int(2 * text.intermediate_size / 3)
    if text.block_ffn_dim_multiplier is None:
        return size
    size = int(text.block_ffn_dim_multiplier * size)
    return size + -size % text.block_multiple_of
