"""Llama and SmolLM2. Qwen2 only adds biases and sliding windows, which its files declare."""

from ..layers.layer import Layer
from ..spec import ModelSpec
from . import parts
from .config import ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    return parts.model(
        config,
        (layer(config, index, layer_type) for index, layer_type in enumerate(config.layer_types())),
    )


def layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    attention = parts.attention(config, index, layer_type)
    return parts.layer(config, index, attention, parts.gated_mlp(config, index))
