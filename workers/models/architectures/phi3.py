"""Phi-3 and Phi-4: Mistral, with fused projections and partial rotary."""

from dataclasses import replace

from ..layers.layer import Layer
from ..layers.linear import Linear
from ..spec import ModelSpec
from . import parts
from .config import SLIDING, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    layer_types = config.layer_types(default=SLIDING)
    return parts.model(
        config, (_layer(config, index, layer_type) for index, layer_type in enumerate(layer_types))
    )


def _layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    qkv = Linear(f"layers.{index}.self_attn", config.text.hidden_size, qkv_proj=config.heads.width)
    attention = replace(parts.attention(config, index, layer_type, partial=True), qkv=qkv)
    mlp = parts.fused_mlp(config, f"layers.{index}.mlp", config.text.intermediate_size)
    return parts.layer(config, index, attention, mlp)
