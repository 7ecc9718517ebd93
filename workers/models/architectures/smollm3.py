"""SmolLM3: Llama, with no rotary embedding in some layers."""

from ..layers.layer import Layer
from ..spec import ModelSpec
from . import parts
from .config import ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    return parts.model(
        config, (_layer(config, *layer) for layer in enumerate(config.layer_types()))
    )


def _layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    rotates = bool(config.text.no_rope_layers[index])  # despite its name, 1 means that it rotates
    attention = parts.attention(config, index, layer_type, rotary=rotates)
    return parts.layer(config, index, attention, parts.gated_mlp(config, index))
