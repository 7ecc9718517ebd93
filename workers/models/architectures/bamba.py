"""Bamba: Llama, with Mamba2 in place of most layers' attention."""

from ..layers.base import Sublayer
from ..layers.layer import Branch, Layer
from ..spec import ModelSpec
from . import granitemoehybrid, parts
from .config import FULL, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    layers = tuple(_layer(config, *layer) for layer in enumerate(config.text.layers_block_type))
    final_norm = parts.norm(config, "final_layernorm")
    return ModelSpec(parts.embeddings(config), layers, final_norm, config.context_tokens)


def _layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    mixer: Sublayer
    if layer_type == FULL:
        mixer = parts.attention(config, index, FULL, partial=True)
    else:
        mixer = granitemoehybrid.mamba2(config, index)
    feed_forward = parts.gated_mlp(config, index, "feed_forward")
    return Layer(
        Branch(parts.norm(config, f"layers.{index}.input_layernorm"), mixer),
        Branch(parts.norm(config, f"layers.{index}.pre_ff_layernorm"), feed_forward),
    )
