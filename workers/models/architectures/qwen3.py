"""Qwen3: Llama, with a norm on each query and key head."""

from dataclasses import replace

from ..layers.layer import Layer
from ..spec import ModelSpec
from . import parts
from .config import ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    return parts.model(
        config,
        (
            _layer(config, index, layer_type)
            for index, layer_type in enumerate(config.layer_types())
        ),
    )


def _layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    attention = parts.attention(config, index, layer_type)
    attention = replace(attention, head_norms=parts.head_norms(config, index))
    return parts.layer(config, index, attention, parts.gated_mlp(config, index))
