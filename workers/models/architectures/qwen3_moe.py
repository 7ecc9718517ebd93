"""Qwen3-MoE, and the text of Qwen3-VL-MoE: Qwen3, with experts in place of most MLPs."""

from dataclasses import replace

from ..layers.base import Sublayer
from ..layers.layer import Layer
from ..spec import ModelSpec
from . import mixtures, parts
from .config import SLIDING, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    layer_types = config.layer_types(default=SLIDING)
    return parts.model(
        config, (_layer(config, index, layer_type) for index, layer_type in enumerate(layer_types))
    )


def _layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    attention = parts.attention(config, index, layer_type)
    attention = replace(attention, head_norms=parts.head_norms(config, index))
    return parts.layer(config, index, attention, _feed_forward(config, index))


def _feed_forward(config: ModelConfig, index: int) -> Sublayer:
    text = config.text
    prefix = f"layers.{index}.mlp"
    is_sparse_step = (index + 1) % text.decoder_sparse_step == 0
    if index in config.get("mlp_only_layers", ()) or not is_sparse_step:
        return parts.gated_mlp(config, index)
    # The VL model always normalises, whatever its config says.
    normalise = text.model_type != "qwen3_moe" or text.norm_topk_prob
    router = mixtures.softmax_router(config, f"{prefix}.gate", normalise)
    return mixtures.experts(
        router, f"{prefix}.experts", text.moe_intermediate_size, config.activation
    )
