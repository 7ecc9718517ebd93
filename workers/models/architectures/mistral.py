"""Mistral: Llama, but a `sliding_window` in the config applies to every layer."""

from ..spec import ModelSpec
from . import llama, parts
from .config import SLIDING, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    layer_types = config.layer_types(default=SLIDING)
    return parts.model(
        config,
        (llama.layer(config, index, layer_type) for index, layer_type in enumerate(layer_types)),
    )
