"""GLM-4.5 and its successors: partial rotary, and DeepSeek's experts after some dense layers."""

from dataclasses import replace

from ..layers.layer import Layer
from ..spec import ModelSpec
from . import mixtures, parts
from .config import FULL, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    return parts.model(
        config, (layer(config, index) for index in range(config.text.num_hidden_layers))
    )


def layer(config: ModelConfig, index: int) -> Layer:
    attention = parts.attention(config, index, FULL, partial=True)
    if config.text.use_qk_norm:
        attention = replace(attention, head_norms=parts.head_norms(config, index))
    dense = index < config.text.first_k_dense_replace
    feed_forward = parts.gated_mlp if dense else mixtures.deepseek_experts
    return parts.layer(config, index, attention, feed_forward(config, index))
