"""Ministral 3: Mistral, with queries scaled up at each multiple of the original context."""

from dataclasses import asdict, replace

from ..layers.layer import Layer
from ..layers.rotary import QueryScalingRotary
from ..spec import ModelSpec
from . import parts
from .config import SLIDING, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    layer_types = config.layer_types(default=SLIDING)
    return parts.model(
        config, (_layer(config, index, layer_type) for index, layer_type in enumerate(layer_types))
    )


def _layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    attention = parts.attention(config, index, layer_type)
    rope_parameters = config.rope_parameters(layer_type)
    if attention.rotary and (beta := rope_parameters.get("llama_4_scaling_beta")):
        period = rope_parameters.get("original_max_position_embeddings") or config.context_tokens
        rotary = QueryScalingRotary(**asdict(attention.rotary), beta=beta, period=period)
        attention = replace(attention, rotary=rotary)
    return parts.layer(config, index, attention, parts.gated_mlp(config, index))
